"""Runs one operator on tokens: by its rule if it has one that accepts the call, else padded."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.trees import map_nested, nested
from . import attention, products, views  # noqa: F401  They fill the table.
from .layout import RunPadded
from .rules import RULES, operators
from .tokens import Tokens
from .tokenwise import DROPOUTS

_WRITING = frozenset(
    operators("""__setitem__ __iadd__ __iand__ __idiv__ __ifloordiv__ __imod__ __imul__ __ior__
    __ipow__ __isub__ __itruediv__ __ixor__""")
)


def operate(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], operands: list[Tokens]
) -> Any:
    """`operands` are the tokens among the arguments."""
    batch = operands[0].batch
    batch.operations += 1
    unpackings = batch.unpackings
    result = _result(func, args, kwargs, operands)
    if batch.on_unpacking and batch.unpackings > unpackings:
        batch.on_unpacking(func, result)
    if not torch.is_grad_enabled() and not batch.returned:
        return result

    def with_origin(tokens: Tokens) -> Tokens:
        if tokens in operands:
            return tokens
        # A check runs with no dropout, so that must not count as an origin.
        features = tokens.shape[-1] if tokens.shape[-1] != batch.layout.width else None
        tokens.origin = (
            operands[0].origin if func in DROPOUTS else (func, len(tokens.shape), features)
        )
        return tokens.in_graph()

    return map_nested(with_origin, Tokens, result)


def _result(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], operands: list[Tokens]
) -> Any:
    rule = RULES.get(func) if args and kwargs.get("out") is None else None
    target = target_of(func, args, kwargs)
    if type(target) is Tokens:
        target.batch.layout.writes += 1
    elif _meets_trained_weights(rule, args, kwargs, operands):
        args, kwargs = map_nested(_guarded, Tokens, (args, kwargs))
    if rule is None or not (target is None or (type(target) is Tokens and not target.is_whole)):
        return _padded(func, args, kwargs, target)
    if rule.is_cheap and all(x.is_whole for x in operands):
        with torch.no_grad():
            twins = iter(nested(Tokens, rule.apply(func, args, kwargs)))

        def whole(x: Tensor) -> Any:
            twin = next(twins, None)
            return x if twin is None else Tokens(twin.batch, x, twin.places, is_whole=True)

        return map_nested(whole, Tensor, _padded(func, args, kwargs, None))
    result = rule.apply(func, args, kwargs)
    return _padded(func, args, kwargs, target) if result is None else result


def _meets_trained_weights(rule: Any, args: Any, kwargs: Any, operands: list[Tokens]) -> bool:
    """Whether frozen tokens do, other than in a projection, whose result is guarded."""
    if not (torch.is_grad_enabled() and operands[0].batch.is_guarded):
        return False
    if (rule and not rule.is_cheap) or any(x.data.requires_grad for x in operands):
        return False
    return any(x.requires_grad for x in nested(Tensor, (args, kwargs)))


def _guarded(x: Tokens) -> Tokens:
    """With a gradient for the guard to watch, unless the model has set their padding to zero."""
    layout, guard = x.batch.layout, x.batch.on_projection
    if guard is None or x.is_whole or not x.data.is_floating_point():
        return x
    if not layout.at_stand_ins(x.data, x.places, x.shape).any():
        return x
    guard(watched := x.with_data(x.data.detach().requires_grad_()))
    return watched


def target_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return what this call of an operator changes in place, or None."""
    name = getattr(func, "__name__", "")
    if (name[-1:] == "_" and name[-2:] != "__") or kwargs.get("inplace") or func in _WRITING:
        return args[0] if args else next(iter(kwargs.values()))
    return kwargs.get("out")


def _padded(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any) -> Any:
    if type(target) is not Tokens:
        args, kwargs = map_nested(Tokens.padded, Tokens, (args, kwargs))
        return func(*args, **kwargs)
    written = target.unpacked()
    args, kwargs = map_nested(
        lambda x: written if x is target else x.padded(), Tokens, (args, kwargs)
    )
    result = func(*args, **kwargs)
    if written.shape != target.shape:
        raise RunPadded(f"changes the shape of its tokens in place, with {func.__name__}")
    if not target.is_whole:
        target.data.copy_(target.batch.layout.pack(written, target.places))
    return target.with_data(target.data) if result is written else result
