"""Decides the shape that each operand is brought to, or raises.

The same code serves plain sizes and a tracer's. It never branches on a symbolic size: what cannot
be decided while tracing becomes arithmetic, or a check in the graph.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.symbolic import known, larger, smaller
from .._runtime.torch_private.tracing import assert_in_graph
from . import errors
from .options import OLD_TOLERANCE, AlignCall, Sizes


def aligned_shapes(call: AlignCall) -> tuple[list[Sizes], Tensor | None]:
    """Return each operand's new shape, and a graph's check of what tracing could not decide.

    Axes that an add broadcasts keep their size of one.
    """
    aligned = _aligned_shapes(call)
    if not call.margins:
        return aligned, None
    zero = torch.zeros((), dtype=torch.int64, device="cpu")
    check = zero + call.margins[0] >= 0
    for margin in call.margins[1:]:
        check = check & (zero + margin >= 0)
    assert_in_graph(check, errors.IN_GRAPH)
    return aligned, check


def _aligned_shapes(call: AlignCall) -> list[Sizes]:
    rank = len(call.shapes[0])
    if call.function == "add" and len(call.shapes[1]) != rank:
        _check_broadcast(call)
        return list(call.shapes)
    ranks = [len(shape) for shape in (*call.shapes, call.like) if shape is not None]
    given = call.options.dims
    counts_from_end = given and all(-min(ranks) <= axis < 0 for axis in given)
    if min(ranks) < max(ranks) and counts_from_end and call.function in ("align", "fit"):
        return _aligned_at_end(call, max(ranks))
    for shape in (*call.shapes, call.like):
        if shape is not None and len(shape) != rank:
            raise errors.different_rank(call, shape)
    dims = _changing_axes(call, rank)
    _check_fixed_axes(call, dims)
    aligned = [list(shape) for shape in call.shapes]
    for place, axis in enumerate(dims or ()):
        operands = _operands_on(call, axis)
        target = _target_size(call, operands, axis, place)
        for i in operands:
            aligned[i][axis] = target
    for shape, new in zip(call.shapes, aligned, strict=True):
        if dims and call.has_target():
            _check_tolerance(call, shape, new, dims)
        if _is_empty(shape) and not _is_empty(new):
            raise errors.empty_operand(call, shape)
    return [tuple(shape) for shape in aligned]


def _aligned_at_end(call: AlignCall, rank: int) -> list[Sizes]:
    """Align tensors of different rank, such as logits and labels, on their last axes."""
    shapes = tuple([(1,) * (rank - len(shape)) + shape for shape in call.shapes])
    like = None if call.like is None else (1,) * (rank - len(call.like)) + call.like
    aligned = _aligned_shapes(
        AlignCall(call.function, shapes, None, like, call.options, call.margins)
    )
    return [new[rank - len(old) :] for old, new in zip(call.shapes, aligned, strict=True)]


def _changing_axes(call: AlignCall, rank: int) -> tuple[int, ...] | None:
    """Return the axes that may change, or None if neither the layout nor the caller says."""
    options = call.options
    name, given = (
        ("size", options.size) if options.multiple is None else ("multiple", options.multiple)
    )
    evident = call.dim == 1 if call.function == "cat" else rank >= 4
    if options.dims is not None:
        dims = _normalize_dims(options.dims, rank, call.dim)
    elif call.function == "fit" and isinstance(options.size, tuple):
        if len(options.size) > rank:
            raise ValueError(
                f"size has {len(options.size)} entries, but the tensor has {rank} axes."
            )
        dims = tuple(range(rank - len(options.size), rank))
    elif evident:
        dims = tuple(range(2, rank))
    elif given is None or isinstance(given, str):
        return None
    elif call.function == "fit" and name == "size" and rank > 0:
        dims = (rank - 1,)
    else:
        raise errors.unclear_axes(call, name)
    if isinstance(given, tuple) and len(given) != len(dims):
        raise ValueError(
            f"{name} has {len(given)} entries, but the axes that may change are {dims}. "
            "Give one for each of them, or name the axes with dims=."
        )
    return dims


def _normalize_dims(given: tuple[int, ...], rank: int, joined: int | None) -> tuple[int, ...]:
    for axis in given:
        if not -rank <= axis < rank:
            raise ValueError(f"dims names axis {axis}, but the tensors have {rank} axes.")
    dims = tuple([axis % rank for axis in given])
    if len(set(dims)) < len(dims):
        raise ValueError(f"dims={given} names an axis twice.")
    if joined is not None and joined in dims:
        raise ValueError(f"dims names axis {joined}, which is being concatenated. Leave it out.")
    return dims


def _check_fixed_axes(call: AlignCall, dims: tuple[int, ...] | None) -> None:
    """Raise if the sizes differ on an axis that may not change."""
    shapes = list(call.shapes)
    axes = [a for a in range(len(shapes[0])) if a != call.dim and a not in (dims or ())]
    if dims is not None and call.function in ("align", "fit"):
        # They join nothing, so channels may differ. Only an evident batch axis must agree.
        axes = [0] if call.options.dims is None and 0 in axes else []
    broadcasts = call.function == "add" or (call.function == "align" and dims is not None)
    for axis in axes:
        compared = [shape for shape in shapes if not (broadcasts and is_one(shape[axis]))]
        if dims is None and call.like is not None:
            compared = [*(compared or shapes), call.like]
        for shape in compared[1:]:
            if not _within(call, compared[0][axis], shape[axis], 0):
                raise errors.fixed_axis(call, compared[0], shape, axis, dims)


def _operands_on(call: AlignCall, axis: int) -> list[int]:
    """Return the operands that take the target's size on this axis."""
    everyone = list(range(len(call.shapes)))
    if call.function != "add" or call.has_target():
        return everyone
    return [i for i in everyone if not is_one(call.shapes[i][axis])] or everyone


def _target_size(call: AlignCall, operands: list[int], axis: int, place: int) -> Any:
    shapes, options = [call.shapes[i] for i in operands], call.options
    if not call.has_target():
        return _odd_size(call, shapes, axis)
    target = shapes[0][axis]
    if call.like is not None:
        target = call.like[axis]
    elif options.multiple is not None:
        multiple = _entry(options.multiple, place)
        target = (target + multiple - 1) // multiple * multiple
    elif isinstance(options.size, str):
        for shape in shapes[1:]:
            target = (larger if options.size == "max" else smaller)(target, shape[axis])
    else:
        target = _entry(options.size, place)
    return target


def _check_tolerance(call: AlignCall, shape: Sizes, new: list[Any], dims: tuple[int, ...]) -> None:
    tolerance = call.options.tolerance
    unlimited = call.function == "fit" or call.options.rule.mode in ("nearest", "linear")
    if tolerance == math.inf or (unlimited and (tolerance is None or tolerance is OLD_TOLERANCE)):
        return
    if all(shape[axis] is new[axis] for axis in dims):
        return
    if tolerance is None:
        return _check_is_border(call, shape, new, dims)
    for axis in dims:
        limit = _third(larger(shape[axis], new[axis])) if tolerance is OLD_TOLERANCE else tolerance
        if not _within(call, shape[axis], new[axis], limit):
            raise errors.past_tolerance(call, shape, new, axis, f"may change by {limit} at most")


def _check_is_border(call: AlignCall, shape: Sizes, new: list[Any], dims: tuple[int, ...]) -> None:
    """Allow a gap of one, or the crop that valid convolutions need. It is alike on every axis."""
    for axis in dims:
        crop, most = shape[axis] - new[axis], _third(shape[axis])
        if not _holds(call, crop + 1):
            raise errors.past_tolerance(call, shape, new, axis, "may be padded by 1 at most")
        if not (known(crop <= 1) or _holds(call, most - crop)):
            raise errors.past_tolerance(call, shape, new, axis, f"may be cropped by {most} at most")
    for axis in dims:
        crop = shape[axis] - new[axis]
        for other in () if known(crop <= 2) else dims:
            if other == axis or is_one(shape[other]):
                continue
            others_crop = larger(shape[other], new[other]) - new[other]
            if not _holds(call, 2 * others_crop + 2 - crop):
                raise errors.uneven_crop(call, shape, new, axis, other)


def _third(size: Any) -> Any:
    return larger(size // 3, 1)


def _odd_size(call: AlignCall, shapes: list[Sizes], axis: int) -> Any:
    """Return the odd one of two neighbouring sizes, since upsampling by two gives an even one."""
    limit = 1 if call.options.tolerance is None else call.options.tolerance
    distinct = [shapes[0]]
    for shape in shapes[1:]:
        if any(known(shape[axis] == other[axis]) for other in distinct):
            continue
        for other in distinct:
            if not _within(call, other[axis], shape[axis], limit):
                raise errors.past_rounding(call, other, shape, axis)
            if call.function == "add" and isinstance(shape[axis], Tensor):
                # A later size of one would broadcast, which this trace cannot.
                least = smaller(other[axis], shape[axis])
                _within(call, other[axis], shape[axis], larger(least - 1, 0))
        distinct.append(shape)
    target = distinct[0][axis]
    for shape in distinct[1:]:
        size = shape[axis]
        # Where an upsampling is known to be even, deep nets export in seconds, not minutes.
        if known(target % 2 == 0):
            target = size
        elif not known(size % 2 == 0):
            target = target + (size - target) * (size % 2)
    if len(distinct) > 1:
        # An empty operand has no data to say which size is right, nor any to bring to it.
        full = [shape for shape in shapes if not _is_empty(shape)]
        for shape in shapes if full else ():
            agrees = known(shape[axis] == target) and any(known(s[axis] == target) for s in full)
            if _is_empty(shape) and not agrees:
                raise errors.empty_operand(call, shape)
    return target


def _within(call: AlignCall, a: Any, b: Any, limit: Any) -> bool:
    return known(a == b) or (_holds(call, limit - (a - b)) and _holds(call, limit - (b - a)))


def _holds(call: AlignCall, margin: Any) -> bool:
    """Return False if `margin` is known to be negative. If that is unknown, the graph checks."""
    if known(margin < 0):
        return False
    if not known(margin >= 0):
        call.margins.append(margin)
    return True


def _entry(given: Any, place: int) -> Any:
    return given[place] if isinstance(given, tuple) else given


def is_one(size: Any) -> bool:
    # Other tracers treat a size of one as a constant. For jit.trace, the example decides.
    return int(size) == 1 if isinstance(size, Tensor) else known(size == 1)


def is_zero(size: Any) -> bool:
    return int(size) == 0 if isinstance(size, Tensor) else known(size == 0)


def _is_empty(shape: Sequence[Any]) -> bool:
    return any(known(size == 0) for size in shape)


def broadcast_shape(a: Sizes, b: Sizes) -> Sizes:
    """Return the shape of the sum of two aligned operands."""
    return tuple([m if is_one(n) else n for n, m in zip(a, b, strict=True)])


def _check_broadcast(call: AlignCall) -> None:
    """Raise unless two operands of different rank broadcast to the target as they are."""
    shapes = call.shapes
    rank = max(len(shapes[0]), len(shapes[1]))
    first, second = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    for n, m in zip(first, second, strict=True):
        if known(n != m) and not (is_one(n) or is_one(m)):
            raise errors.different_rank(call, shapes[1])
    if call.has_target():
        full = broadcast_shape(first, second)
        both = AlignCall("add", (full, full), None, call.like, call.options, call.margins)
        wanted = _aligned_shapes(both)[0]
        for axis in range(rank):
            if not _within(call, full[axis], wanted[axis], 0):
                raise errors.different_rank(call, shapes[1])
