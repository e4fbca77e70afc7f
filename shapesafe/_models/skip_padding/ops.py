"""Lists the operators that can work on packed tokens, and runs one. Any other gets padded tensors.

So a missing rule costs only time. To add an operator, put its name in `_BY_NAME`.
"""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FrameType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._runtime.trees import Args, Function, Kwargs, map_nested, nested
from . import attention, rules
from .layout import RunPadded
from .tokens import Tokens, Unpacking, as_padded

_POINTWISE = """
    abs add addcdiv addcmul atan bitwise_and bitwise_not bitwise_or ceil celu clamp clamp_max
    clamp_min clip copy cos div elu eq erf exp expm1 fill floor ge gelu gt hardsigmoid hardswish
    hardtanh isfinite isinf isnan le leaky_relu lerp log log1p logical_and logical_not logical_or
    logsigmoid lt masked_fill maximum minimum mish mul multiply nan_to_num ne neg pow reciprocal
    relu relu6 round rsqrt rsub selu sigmoid sign silu sin softplus softsign sqrt square sub tanh
    true_divide where zero __and__ __eq__ __iand__ __idiv__ __invert__ __ior__ __ipow__
    __or__ __pow__ __rdiv__ __rpow__ __rsub__ __rtruediv__
"""
_ALONG_DIM = """
    all amax amin any argmax argmin cumsum log_softmax logsumexp max mean min narrow prod select
    softmax std sum var var_mean
"""
_CONVERSIONS = (
    "to type_as type float double half bfloat16 long int bool contiguous clone detach data"
)


def operators(names: str) -> Iterator[Function]:
    """Yield torch's functions, methods and properties of these names, with their in-place forms."""
    for name in names.split():
        for space in torch, Tensor, F, torch.special, torch.linalg:
            for found in getattr(space, name, None), getattr(space, f"{name}_", None):
                if callable(found):
                    yield found
                elif hasattr(found, "__get__"):
                    yield found.__get__  # type: ignore[union-attr]


_BY_NAME: dict[str, Callable[[Function, Args, Kwargs], object]] = {
    _POINTWISE: rules.pointwise,
    "dropout alpha_dropout": rules.dropout,
    _CONVERSIONS: rules.convert,
    "cpu": rules.to_host,
    "new new_empty new_full new_ones new_tensor new_zeros": rules.new,
    "empty_like full_like ones_like rand_like randn_like zeros_like": rules.new_like,
    # These name where `dim` stands among the arguments, and its default.
    _ALONG_DIM: partial(rules.along_axes, 1, None),
    "glu sort argsort": partial(rules.along_axes, 1, -1),
    "unbind": partial(rules.along_axes, 1, 0),
    "norm vector_norm repeat_interleave": partial(rules.along_axes, 2, None),
    "normalize": partial(rules.along_axes, 2, 1),
    "chunk split split_with_sizes": partial(rules.along_axes, 2, 0),
    "topk": partial(rules.along_axes, 2, -1),
    "layer_norm rms_norm": rules.normalise,
    "cat concat concatenate stack": rules.concatenate,
    "cross_entropy nll_loss": rules.class_loss,
    "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze": rules.reshape,
    "expand expand_as broadcast_to": rules.expand,
    "permute transpose swapaxes swapdims movedim moveaxis t T mT": rules.permute,
    "__getitem__": rules.getitem,
    "embedding": rules.embedding,
    "linear": rules.linear,
    "addmm": rules.addmm,
    "matmul mm bmm __matmul__": rules.matmul,
    "baddbmm": rules.baddbmm,
    "einsum": rules.einsum,
    "scaled_dot_product_attention": attention.attend,
}
RULES = {func: rule for names, rule in _BY_NAME.items() for func in operators(names)}

# The results of these are watched in backward already.
_PROJECTIONS = rules.embedding, rules.linear, rules.addmm, rules.matmul, rules.baddbmm, rules.einsum
# The others read no stand-in with a trained weight.
_GUARDED = frozenset(
    {*_PROJECTIONS, attention.attend, rules.convert, rules.new, rules.new_like, rules.class_loss}
)
_WRITING = frozenset(
    operators("""__setitem__ __iadd__ __iand__ __idiv__ __ifloordiv__ __imod__ __imul__ __ior__
    __ipow__ __isub__ __itruediv__ __ixor__""")
)


def run_operator(func: Function, args: Args, kwargs: Kwargs, operands: list[Tokens]) -> object:
    """Run an operator by its rule, or else padded. `operands` are the tokens in its arguments."""
    batch = operands[0].batch
    batch.operations += 1
    unpackings = batch.unpackings
    rule = RULES.get(func) if args and kwargs.get("out") is None else None
    target = target_of(func, args, kwargs)
    if type(target) is Tokens:
        target.batch.layout.writes += 1
    elif batch.guard and rule not in _GUARDED and _meets_trained_weights(args, kwargs, operands):
        args, kwargs = map_nested(_guarded, Tokens, (args, kwargs))
    stays_packed = target is None or (type(target) is Tokens and not target.is_still_padded)
    result = rule(func, args, kwargs) if rule is not None and stays_packed else None
    if result is None:
        result = _run_padded(func, args, kwargs, target)
    if batch.log is not None and batch.unpackings > unpackings:
        batch.log.append(_unpacking(func, result))
    if torch.is_grad_enabled() or batch.returned:
        return map_nested(partial(_with_origin, func, operands), Tokens, result)
    return result


def target_of(func: Function, args: Args, kwargs: Kwargs) -> object:
    """Return what this call of an operator changes in place, or None."""
    name = getattr(func, "__name__", "")
    if (name[-1:] == "_" and name[-2:] != "__") or kwargs.get("inplace") or func in _WRITING:
        return args[0] if args else next(iter(kwargs.values()))
    return kwargs.get("out")


def _run_padded(func: Function, args: Args, kwargs: Kwargs, target: object) -> object:
    if type(target) is not Tokens:
        args, kwargs = as_padded((args, kwargs))
        return func(*args, **kwargs)
    written = target.padded_fresh()
    args, kwargs = map_nested(
        lambda x: written if x is target else x.padded(), Tokens, (args, kwargs)
    )
    result = func(*args, **kwargs)
    if written.shape != target.shape:
        raise RunPadded(f"changes the shape of its tokens in place, with {func.__name__}")
    if not target.is_still_padded:
        target.data.copy_(target.batch.layout.pack(written, target.places))
    return target.with_data(target.data) if result is written else result


def _with_origin(func: Function, operands: list[Tokens], tokens: Tokens) -> Tokens:
    """Note what made these tokens, and put their padded form in the graph if it may be returned."""
    if tokens in operands:
        return tokens
    if RULES.get(func) is rules.dropout:  # A check runs with no dropout.
        tokens.origin = operands[0].origin
    else:
        features = tokens.shape[-1] if tokens.shape[-1] != tokens.batch.layout.width else None
        tokens.origin = func, len(tokens.shape), features
    return tokens.in_graph()


def _meets_trained_weights(args: Args, kwargs: Kwargs, operands: list[Tokens]) -> bool:
    """Return True if the tokens are frozen, and another argument needs a gradient."""
    if not torch.is_grad_enabled() or any(x.data.requires_grad for x in operands):
        return False
    return any(x.requires_grad for x in nested(Tensor, (args, kwargs)))


def _guarded(x: Tokens) -> Tokens:
    """Give frozen tokens a gradient for the guard to watch, unless their padding is zero."""
    if x.is_still_padded or not x.data.is_floating_point():
        return x
    if not x.batch.layout.at_stand_ins(x.data, x.places, x.shape).any():
        return x
    watched = x.with_data(x.data.detach().requires_grad_())
    watched.guard_or_add_noise()
    return watched


def _unpacking(func: Function, result: object) -> Unpacking:
    results = nested(Tensor, map_nested(Tokens.padded_fresh, Tokens, result))
    module = first_module(frame for frame, _ in traceback.walk_stack(sys._getframe()))
    name = getattr(func, "__name__", "an operator")
    return Unpacking(module, name, [x.detach().clone() for x in results])


def first_module(frames: Iterable[FrameType]) -> nn.Module | None:
    """Return the first module that is `self` in these frames."""
    for frame in frames:
        if isinstance(owner := frame.f_locals.get("self"), nn.Module):
            return owner
    return None
