"""Runs operators on packed tokens. `ops.RULES` says which rule here serves each operator.

A rule gets the operator and its arguments, with `Tokens` among them. It returns what the operator
would give with each row's stand-in on its pads, or None to have the operator run padded.
"""

import types
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._runtime.trees import Args, Function, Kwargs, argument, map_nested
from .layout import (
    Place,
    Places,
    RunPadded,
    after_inserting,
    after_removing,
    after_reshape,
    negative,
    packed_shape,
    touches,
)
from .tokens import Tokens, as_padded

_BASIC_INDICES = int, slice, types.NoneType, types.EllipsisType


def _alone(args: Args, kwargs: Kwargs) -> Tokens | None:
    """Return the first argument if it is tokens, and no other argument is."""
    others = (*args[1:], *kwargs.values())
    return args[0] if type(args[0]) is Tokens and Tokens not in map(type, others) else None


def _aligned(operands: Sequence[Any], broadcasts: bool = True) -> tuple[Tokens, list[Any]] | None:
    """Return the leading tokens among the operands, and each operand's values in the same form.

    The lead is packed if any operand is. It returns None if the operands do not line up.
    """
    tokens = [x for x in operands if type(x) is Tokens]
    if not tokens:
        return None
    lead = tokens[0] if len(tokens) == 1 else min(tokens, key=lambda x: x.is_still_padded)
    shape, places = lead.shape, lead.places
    packed = []
    for x in operands:
        if type(x) is Tokens:
            if x is not lead and (x.batch is not lead.batch or x.places != places):
                return None
            if any(x.shape[axis] != shape[axis] for axis, _, _ in places):
                return None
            x = x.values() if lead.is_still_padded else x.packed()
        elif isinstance(x, Tensor):
            sizes = [x.shape[axis] if x.ndim >= -axis else 1 for axis, _, _ in places]
            for size, (axis, _, _) in zip(sizes, places, strict=True):
                if size != shape[axis] and (size != 1 or not broadcasts):
                    return None
            if max(sizes) > 1 and not lead.is_still_padded:
                x = lead.batch.layout.pack(x, places)
        packed.append(x)
    return lead, packed


# Operators that treat each token by itself.


def pointwise(func: Function, args: Args, kwargs: Kwargs) -> Tokens | None:
    found = _aligned([*args, *kwargs.values()])
    if found is None or (len(args) + len(kwargs) == 1 and func.__name__ == "where"):
        return None
    lead, packed = found
    result = func(*packed[: len(args)], **dict(zip(kwargs, packed[len(args) :], strict=True)))
    return lead.like(result) if isinstance(result, Tensor) else None


def dropout(func: Function, args: Args, kwargs: Kwargs) -> Tokens | None:
    result = pointwise(func, args, kwargs)
    if result is not None and argument(args, kwargs, 1, "p") and kwargs.get("training", True):
        result.batch.has_drawn = True
    return result


def convert(func: Function, args: Args, kwargs: Kwargs) -> object:
    """Convert or copy the data. A second tensor gives only its dtype and device."""
    x, others = args[0], map_nested(lambda other: other.data, Tokens, args[1:])
    if type(x) is not Tokens:
        return func(x, *others, **kwargs)
    result = func(x.data, *others, **kwargs)
    if result is x.data or not isinstance(result, Tensor):
        return x if result is x.data else result
    x.was_read = x.was_read or result.requires_grad
    return x.with_data(result)


def to_host(func: Function, args: Args, kwargs: Kwargs) -> object:
    """Keep tokens packed if `save_on_cpu` holds them for backward. Others leave the model."""
    return convert(func, args, kwargs) if args[0].batch.may_be_saving() else None


def new(func: Function, args: Args, kwargs: Kwargs) -> object:
    x, *others = args
    if type(x) is not Tokens or any(type(other) is Tokens for other in others):
        return None
    return func(x.data, *others, **kwargs)


def new_like(func: Function, args: Args, kwargs: Kwargs) -> object:
    x = args[0]
    if type(x) is not Tokens or x.is_still_padded:
        return None
    return func(x.data.new_empty(x.shape), *args[1:], **kwargs)


def along_axes(
    index: int, default: int | None, func: Function, args: Args, kwargs: Kwargs
) -> object:
    """Run an operator along its `dim`, which is argument number `index`, if that is no place."""
    x = _alone(args, kwargs)
    dims = argument(args, kwargs, index, "dim", kwargs.get("axis", default))
    dims = dims if isinstance(dims, (list, tuple)) else [dims]
    if x is None or not dims or any(type(dim) is not int for dim in dims):
        return None
    axes = [negative(dim, len(x.shape)) for dim in dims]
    if touches(x.places, axes):
        return None
    result = func(x.values(), *args[1:], **kwargs)
    first = result if isinstance(result, Tensor) else result[0]
    places = after_removing(x.places, axes) if first.ndim < len(x.shape) else x.places
    return map_nested(partial(x.like, places=places), Tensor, result)


def normalise(func: Function, args: Args, kwargs: Kwargs) -> Tokens | None:
    x, features = _alone(args, kwargs), argument(args, kwargs, 1, "normalized_shape")
    count = 1 if isinstance(features, int) else len(features)
    if x is None or touches(x.places, range(-count, 0)):
        return None
    return x.like(func(x.values(), *args[1:], **kwargs))


def concatenate(func: Function, args: Args, kwargs: Kwargs) -> Tokens | None:
    dim = argument(args, kwargs, 1, "dim", kwargs.get("axis", 0))
    ranks = {len(x.shape) for x in args[0]}
    if len(ranks) > 1 or type(dim) is not int:
        return None
    stacks = func.__name__ == "stack"
    axis = negative(dim, ranks.pop() + stacks)
    lead = next(x for x in args[0] if type(x) is Tokens)
    if not stacks and touches(lead.places, [axis]):
        return None
    if (found := _aligned(args[0], broadcasts=False)) is None:
        return None
    lead, parts = found
    return lead.like(func(parts, dim), after_inserting(lead.places, axis) if stacks else None)


def class_loss(func: Function, args: Args, kwargs: Kwargs) -> object:
    x, labels = args[0], as_padded(argument(args, kwargs, 1, "target"))
    if type(x) is not Tokens or x.is_still_padded or len(args) != 2 or len(x.shape) < 2:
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


# Views. They follow the batch and the time by what the view does, never by size.


def _new_shape(func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    """Run a view on tensors of the padded shape, in no memory, of which every view is possible."""
    outlines = map_nested(lambda x: torch.empty((), device="cpu").expand(x.shape), Tokens, args)
    return func(*outlines, **kwargs)


def reshape(func: Function, args: Args, kwargs: Kwargs) -> object:
    x = args[0]
    if func.__name__.endswith("_") or isinstance(args[-1], torch.dtype) or "dtype" in kwargs:
        return None
    outline = _new_shape(func, args, kwargs)
    if type(x) is not Tokens:
        return outline
    if (places := after_reshape(x.places, x.shape, outline.shape)) is None:
        return None
    if x.is_still_padded:
        return x.like(func(*as_padded(args), **kwargs), places)
    shape = packed_shape(outline.shape, places, x.batch.layout.count)
    return x.like(x.packed().reshape(shape), places)


def expand(func: Function, args: Args, kwargs: Kwargs) -> object:
    x, outline = args[0], _new_shape(func, args, kwargs)
    if type(x) is not Tokens:
        return outline
    if x.is_still_padded:
        return x.like(x.data.expand(outline.shape))
    return x.like(x.packed().expand(packed_shape(outline.shape, x.places, x.batch.layout.count)))


def permute(func: Function, args: Args, kwargs: Kwargs) -> Tokens | None:
    x = _alone(args, kwargs)
    if x is None or (func.__name__.endswith("_") and func.__name__ != "__get__"):
        return None
    rank = len(x.shape)
    numbered = torch.empty_strided([0] * rank, list(range(rank)), device="cpu")
    order = func(numbered, *args[1:], **kwargs).stride()
    places = tuple(Place(order.index(axis + rank) - rank, *rest) for axis, *rest in x.places)
    return x.like(x.values().permute(order), places)


def getitem(func: Function, args: Args, kwargs: Kwargs) -> Tokens | Tensor | None:
    """Index with ints, slices and new axes that leave the batch and the time complete."""
    x, index = args[0], list(args[1]) if type(args[1]) is tuple else [args[1]]
    if type(x) is not Tokens or not all(type(i) in _BASIC_INDICES for i in index):
        return None
    rest = len(x.shape) - sum(type(i) in (int, slice) for i in index)
    if rest < 0 or index.count(...) > 1:
        return None
    at = index.index(...) if ... in index else len(index)
    index[at : at + 1] = [slice(None)] * rest
    reading = [at for at, i in enumerate(index) if i is not None]  # For each axis, its entry.
    places = []
    for place in x.places:
        at, size = reading[place.axis], x.shape[place.axis]
        if place is x.places[0] and index[at] == 0 and size == place.size:
            return _first_column(x, args[1])
        if type(index[at]) is not slice or index[at].indices(size) != (0, size, 1):
            return None
        index[at] = slice(None)
        places.append(place._replace(axis=-sum(type(i) is not int for i in index[at:])))
    return x.like(x.values()[tuple(index)], tuple(places))


def _first_column(x: Tokens, index: Any) -> Tensor:
    """Take column 0, as a pooler does. It is always computed, so this exposes no stand-in."""
    column = x.padded_cached()[index]
    if x.batch.alive is not None and not x.is_still_padded:  # A write through it would be lost.
        x.batch.first_columns.append((column, column.detach().clone(), x.batch.layout.writes))
    return column


# Embeddings, linear layers and products, which are most of a model's work.


def projected(x: Tokens, packed: Tensor, places: Places | None = None) -> Tokens:
    """Return a product of `x` as packed tokens. It counts the work, and has them watched."""
    result = Tokens(x.batch, packed, places or x.places)
    if x.data.is_floating_point():
        x.batch.products += x.shape[-1] * packed.numel() // x.batch.layout.count
    result.guard_or_add_noise()
    return result


def embedding(func: Function, args: Args, kwargs: Kwargs) -> Tokens | None:
    x = _alone(args, kwargs)
    # With these options, the padding's ids change the weights or their gradients.
    reads_padding = kwargs.get("max_norm") or kwargs.get("scale_grad_by_freq")
    if x is None or func is torch.embedding or reads_padding:
        return None
    return projected(x, func(x.packed(), *args[1:], **kwargs), after_inserting(x.places, -1))


def linear(func: Function, args: Args, kwargs: Kwargs) -> Tokens | None:
    x = _alone(args, kwargs)
    if x is None or touches(x.places, [-1]) or argument(args, kwargs, 1, "weight").ndim != 2:
        return None
    return projected(x, func(x.packed(), *args[1:], **kwargs))


def addmm(func: Function, args: Args, kwargs: Kwargs) -> Tokens | None:
    if len(args) != 3 or (x := _alone((args[1], args[0], args[2]), kwargs)) is None:
        return None
    if touches(x.places, [-1]) or args[0].ndim > 1:
        return None
    return projected(x, func(args[0], x.packed(), args[2], **kwargs))


def matmul(func: Function, args: Args, kwargs: Kwargs) -> Tokens | None:
    if len(args) != 2 or type(args[0]) is not Tokens or kwargs or len(args[1].shape) < 2:
        return None
    x, other = args
    # The axes of the tokens along which the other operand changes too.
    shared = [a for a, _, _ in x.places if -len(other.shape) <= a < -2 and other.shape[a] > 1]
    if touches(x.places, [-1]) or x.places[0].axis in shared:
        return None
    return _product(func, x, other, shared[0] if shared else None, x.places)


def baddbmm(func: Function, args: Args, kwargs: Kwargs) -> Tokens | None:
    if len(args) != 3 or func.__name__ != "baddbmm" or kwargs.keys() - {"alpha", "beta"}:
        return None
    if (result := matmul(torch.bmm, args[1:], {})) is None:
        return None
    if kwargs.get("alpha", 1) != 1:
        result = pointwise(torch.mul, (result, kwargs["alpha"]), {})
    beta = kwargs.get("beta", 1)
    return pointwise(torch.add, (result, args[0]), {"alpha": beta}) if beta else result


def einsum(func: Function, args: Args, kwargs: Kwargs) -> Tokens | None:
    equation, *operands = args
    operands = list(operands[0]) if isinstance(operands[0], (list, tuple)) else operands
    if not isinstance(equation, str) or len(operands) != 2 or "->" not in equation:
        return None
    *labels, output = equation.replace(" ", "").replace("->", ",").split(",")
    # An ellipsis becomes digits, which count from the right as broadcasting does.
    ellipses = [
        "9876543210"[10 - (len(x.shape) - len(each) + 3) :] if "." in each else ""
        for x, each in zip(operands, labels, strict=True)
    ]
    labels = [each.replace("...", digits) for each, digits in zip(labels, ellipses, strict=True)]
    output = output.replace("...", max(ellipses, key=len))
    for step in 1, -1:  # Either operand may be the tokens.
        (x, other), (own, others) = operands[::step], labels[::step]
        if type(x) is not Tokens:
            continue
        marks = [own[place.axis] for place in x.places]
        if marks[0] in others or any(m not in output or own.count(m) > 1 for m in marks):
            continue
        places = tuple(p._replace(axis=output.index(own[p.axis]) - len(output)) for p in x.places)
        axis = others.index(marks[-1]) - len(others) if marks[-1] in others else None
        return _product(lambda *pair, by=step: func(equation, *pair[::by]), x, other, axis, places)
    return None


def _product(
    func: Function, x: Tokens, other: Any, axis: int | None, places: Places
) -> Tokens | None:
    """Multiply tokens by `other`, whose batch axis is `axis` if it has one, as keys do.

    Such an operand is used padded, so scores have a column for every key and a row for each kept
    query. The model's own mask and softmax then apply to them as to any other features.
    """
    layout, time = x.batch.layout, x.places[0]
    if axis is None or other.shape[axis] == 1:
        return projected(x, func(x.packed(), as_padded(other)), places)
    batch = x.places[1]
    is_one_batch = x.shape[batch.axis] == other.shape[axis] == batch.size * batch.inner
    if x.shape[time.axis] != time.size or not is_one_batch:
        return None
    other = as_padded(other)
    if not layout.by_sequence:
        return Tokens(x.batch, func(x.padded(), other), places, is_still_padded=True)
    sequences = x.packed().split(layout.counts, time.axis)
    pairs = zip(sequences, other.chunk(batch.size, axis), strict=True)
    return projected(x, torch.cat([func(*pair) for pair in pairs], places[0].axis), places)
