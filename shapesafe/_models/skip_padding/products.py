"""Rules for embeddings, linear layers and products, which are most of a model's work."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._runtime.trees import map_nested
from .places import Places, after_inserting, touches
from .rules import argument, rule
from .tokens import Tokens
from .tokenwise import alone, pointwise

Product = Callable[[Tensor, Tensor], Tensor]


def _projected(x: Tokens, packed: Tensor, places: Places | None = None) -> Tokens:
    result = x.like(packed, places)
    if x.data.is_floating_point():
        x.batch.products += x.shape[-1] * packed.numel() // x.batch.layout.count
    if x.batch.on_projection:
        x.batch.on_projection(result)
    return result


@rule("embedding", is_cheap=False)
def _embed(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = alone(args, kwargs)
    # With these options, the padding's ids change the weights or their gradients.
    if (
        x is None
        or func is torch.embedding
        or kwargs.get("max_norm")
        or kwargs.get("scale_grad_by_freq")
    ):
        return None
    return _projected(x, func(x.packed(), *args[1:], **kwargs), after_inserting(x.places, -1))


@rule("linear", is_cheap=False)
def _linear(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = alone(args, kwargs)
    if x is None or touches(x.places, [-1]) or argument(args, kwargs, 1, "weight").ndim != 2:
        return None
    return _projected(x, func(x.packed(), *args[1:], **kwargs))


@rule("addmm", is_cheap=False)
def _addmm(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) != 3 or (x := alone((args[1], args[0], args[2]), kwargs)) is None:
        return None
    if touches(x.places, [-1]) or args[0].ndim > 1:
        return None
    return _projected(x, func(args[0], x.packed(), args[2], **kwargs))


@rule("matmul mm bmm __matmul__", is_cheap=False)
def _matmul(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) != 2 or type(args[0]) is not Tokens or kwargs or len(args[1].shape) < 2:
        return None
    x, other = args
    # The axes of the tokens along which the other operand changes too.
    shared = [a for a, _, _ in x.places if -len(other.shape) <= a < -2 and other.shape[a] > 1]
    if touches(x.places, [-1]) or x.places[0].axis in shared:
        return None
    return _product(func, x, other, shared[0] if shared else None, x.places)


@rule("baddbmm", is_cheap=False)
def _baddbmm(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) != 3 or func.__name__ != "baddbmm" or kwargs.keys() - {"alpha", "beta"}:
        return None
    if (result := _matmul(torch.bmm, args[1:], {})) is None:
        return None
    if kwargs.get("alpha", 1) != 1:
        result = pointwise(torch.mul, (result, kwargs["alpha"]), {})
    beta = kwargs.get("beta", 1)
    return pointwise(torch.add, (result, args[0]), {"alpha": beta}) if beta else result


@rule("einsum", is_cheap=False)
def _einsum(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    equation, *operands = args
    operands = list(operands[0]) if isinstance(operands[0], (list, tuple)) else operands
    if not isinstance(equation, str) or len(operands) != 2 or "->" not in equation:
        return None
    *labels, output = equation.replace(" ", "").replace("->", ",").split(",")
    # An ellipsis becomes digits, which count from the right as broadcasting does.
    spans = [
        len(x.shape) - len(each) + 3 if "." in each else 0
        for x, each in zip(operands, labels, strict=True)
    ]
    labels = [
        each.replace("...", "9876543210"[10 - n :]) for each, n in zip(labels, spans, strict=True)
    ]
    output = output.replace("...", "9876543210"[10 - max(spans) :])
    for first, second in (0, 1), (1, 0):
        x, other = operands[first], labels[second]
        if type(x) is not Tokens:
            continue
        marks = [labels[first][place.axis] for place in x.places]
        if marks[0] in other or any(m not in output or labels[first].count(m) > 1 for m in marks):
            continue
        places = tuple(
            p._replace(axis=output.index(m) - len(output))
            for p, m in zip(x.places, marks, strict=True)
        )
        axis = other.index(marks[-1]) - len(other) if marks[-1] in other else None
        order = -1 if first else 1
        return _product(
            partial(_in_order, func, equation, order), x, operands[second], axis, places
        )
    return None


def _in_order(einsum: Any, equation: str, order: int, *pair: Tensor) -> Tensor:
    return einsum(equation, *pair[::order])


def _product(func: Product, x: Tokens, other: Any, axis: int | None, places: Places) -> Any:
    """`axis` is the other operand's batch axis, if it has one, as the keys of attention do.

    Such an operand is used padded, so scores have a column for every key and a row for each kept
    query. The model's own mask and softmax then apply to them as to any other features.
    """
    layout, time = x.batch.layout, x.places[0]
    if axis is None or other.shape[axis] == 1:
        return _projected(x, func(x.packed(), map_nested(Tokens.padded, Tokens, other)), places)
    batch = x.places[1]
    if (
        x.shape[time.axis] != time.size
        or not x.shape[batch.axis] == other.shape[axis] == batch.size * batch.inner
    ):
        return None
    other = map_nested(Tokens.padded, Tokens, other)
    if not layout.by_sequence:
        return Tokens(x.batch, func(x.padded(), other), places, is_whole=True)
    pairs = zip(
        x.packed().split(layout.counts, time.axis), other.chunk(batch.size, axis), strict=True
    )
    return _projected(x, torch.cat([func(*pair) for pair in pairs], places[0].axis), places)
