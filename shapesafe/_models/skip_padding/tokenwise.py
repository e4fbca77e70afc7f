"""Rules for operators that treat each token by itself."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..._runtime.trees import map_nested
from .layout import RunPadded
from .places import Places, after_inserting, after_removing, negative, touches
from .rules import argument, operators, rule
from .tokens import Tokens

DROPOUTS = frozenset(operators("dropout alpha_dropout"))

_POINTWISE = """
    abs add addcdiv addcmul atan bitwise_and bitwise_not bitwise_or ceil celu clamp clamp_max
    clamp_min clip copy cos div elu eq erf exp expm1 fill floor ge gelu gt hardsigmoid hardswish
    hardtanh isfinite isinf isnan le leaky_relu lerp log log1p logical_and logical_not logical_or
    logsigmoid lt masked_fill maximum minimum mish mul multiply nan_to_num ne neg pow reciprocal
    relu relu6 round rsqrt rsub selu sigmoid sign silu sin softplus softsign sqrt square sub tanh
    true_divide where zero __and__ __eq__ __iand__ __idiv__ __invert__ __ior__ __ipow__
    __or__ __pow__ __rdiv__ __rpow__ __rsub__ __rtruediv__
"""
_CONVERSIONS = (
    "to type_as type float double half bfloat16 long int bool contiguous clone detach data"
)
# By where their `dim` stands among the arguments, and its default.
_ALONG_AXES = {
    (1, None): """all amax amin any argmax argmin cumsum log_softmax logsumexp max mean min narrow
        prod select softmax std sum var var_mean""",
    (1, -1): "glu sort argsort",
    (1, 0): "unbind",
    (2, None): "norm vector_norm repeat_interleave",
    (2, 1): "normalize",
    (2, 0): "chunk split split_with_sizes",
    (2, -1): "topk",
}


def aligned(operands: Sequence[Any], broadcasts: bool = True) -> tuple[Tokens, list[Any]] | None:
    """The first tokens among the operands, and all of them packed as those are."""
    lead = next((x for x in operands if type(x) is Tokens), None)
    if lead is None:
        return None
    shape, places = lead.shape, lead.places
    packed = []
    for x in operands:
        if type(x) is Tokens:
            if x is not lead and (x.batch is not lead.batch or x.places != places):
                return None
            if any(x.shape[axis] != shape[axis] for axis, _, _ in places):
                return None
            x = x.packed()
        elif isinstance(x, Tensor):
            sizes = [x.shape[axis] if x.ndim >= -axis else 1 for axis, _, _ in places]
            for size, (axis, _, _) in zip(sizes, places, strict=True):
                if size != shape[axis] and (size != 1 or not broadcasts):
                    return None
            if max(sizes) > 1:
                x = lead.batch.layout.pack(x, places)
        packed.append(x)
    return lead, packed


def _as_tokens(lead: Tokens, result: Any, places: Places | None = None) -> Any:
    return map_nested(partial(lead.like, places=places), Tensor, result)


@rule(_POINTWISE)
def pointwise(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    found = aligned([*args, *kwargs.values()])
    if found is None or (len(args) + len(kwargs) == 1 and func.__name__ == "where"):
        return None
    lead, packed = found
    result = func(*packed[: len(args)], **dict(zip(kwargs, packed[len(args) :], strict=True)))
    return lead.like(result) if isinstance(result, Tensor) else None


@rule("dropout alpha_dropout")
def _drop(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = pointwise(func, args, kwargs)
    if result is not None and argument(args, kwargs, 1, "p") and kwargs.get("training", True):
        result.batch.has_drawn = True
    return result


@rule(_CONVERSIONS, is_cheap=False)
def _convert(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A second tensor gives only its dtype and device."""
    x, others = args[0], map_nested(lambda other: other.data, Tokens, args[1:])
    if type(x) is not Tokens:
        return func(x, *others, **kwargs)
    result = func(x.data, *others, **kwargs)
    if result is x.data or not isinstance(result, Tensor):
        return x if result is x.data else result
    x.was_read = x.was_read or result.requires_grad
    return x.with_data(result)


@rule("cpu", is_cheap=False)
def _to_host(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Tokens that `save_on_cpu` keeps for backward stay packed. Any others leave the model."""
    return _convert(func, args, kwargs) if args[0].batch.may_be_saving() else None


@rule("new new_empty new_full new_ones new_tensor new_zeros", is_cheap=False)
def _new(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, *others = args
    if type(x) is not Tokens or any(type(other) is Tokens for other in others):
        return None
    return func(x.data, *others, **kwargs)


@rule("empty_like full_like ones_like rand_like randn_like zeros_like", is_cheap=False)
def _new_like(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = args[0]
    if type(x) is not Tokens or x.is_whole:
        return None
    return func(x.data.new_empty(x.shape), *args[1:], **kwargs)


def alone(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tokens | None:
    """The first argument, if it alone is tokens."""
    others = (*args[1:], *kwargs.values())
    return args[0] if type(args[0]) is Tokens and Tokens not in map(type, others) else None


def _along_axes(
    index: int, default: int | None, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    x = alone(args, kwargs)
    dims = argument(args, kwargs, index, "dim", kwargs.get("axis", default))
    dims = dims if isinstance(dims, (list, tuple)) else [dims]
    if x is None or not dims or any(type(dim) is not int for dim in dims):
        return None
    axes = [negative(dim, len(x.shape)) for dim in dims]
    if touches(x.places, axes):
        return None
    result = func(x.packed(), *args[1:], **kwargs)
    first = result if isinstance(result, Tensor) else result[0]
    return _as_tokens(x, result, after_removing(x.places, axes * (first.ndim < len(x.shape))))


for (_index, _default), _names in _ALONG_AXES.items():
    rule(_names)(partial(_along_axes, _index, _default))


@rule("layer_norm rms_norm")
def _normalise(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, features = alone(args, kwargs), argument(args, kwargs, 1, "normalized_shape")
    count = 1 if isinstance(features, int) else len(features)
    if x is None or touches(x.places, range(-count, 0)):
        return None
    return x.like(func(x.packed(), *args[1:], **kwargs))


@rule("cat concat concatenate stack")
def _join(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    dim = argument(args, kwargs, 1, "dim", kwargs.get("axis", 0))
    ranks = {len(x.shape) for x in args[0]}
    if len(ranks) > 1 or type(dim) is not int:
        return None
    stacks = func.__name__ == "stack"
    axis = negative(dim, ranks.pop() + stacks)
    lead = next(x for x in args[0] if type(x) is Tokens)
    if not stacks and touches(lead.places, [axis]):
        return None
    if (found := aligned(args[0], broadcasts=False)) is None:
        return None
    return lead.like(func(found[1], dim), after_inserting(lead.places, axis) if stacks else None)


@rule("cross_entropy nll_loss", is_cheap=False)
def _class_loss(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, labels = args[0], map_nested(Tokens.padded, Tokens, argument(args, kwargs, 1, "target"))
    if type(x) is not Tokens or x.is_whole or len(args) != 2 or len(x.shape) < 2:
        return None
    classes = 1 - len(x.shape)
    if touches(x.places, [classes]) or labels.shape != (x.shape[0], *x.shape[2:]):
        return None
    layout, places = x.batch.layout, after_removing(x.places, [classes])
    kept = layout.pack(labels, places)
    if kwargs.get("reduction") == "none":
        return x.like(func(x.packed(), kept, **kwargs), places)
    ignored = kwargs.get("ignore_index", -100)
    counted = layout.by_token(kept, places, labels.shape) != ignored
    if counted.sum() - counted[layout.stand_ins].sum() != (labels != ignored).sum():
        raise RunPadded(f"has labels on its padding. Set those to {ignored}")
    return func(x.packed(), kept, **kwargs)
