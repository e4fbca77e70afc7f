"""Runs an align plan in plain PyTorch, as the reference and the fallback.

It is all that an install with no compiler has, so it writes straight into the output where it can,
and works out its views once for each plan.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from ..._runtime.tensors import FLOATS, FRESH_BYTES, Shape
from ..._runtime.torch_private.shortcuts import torch_cat
from ..interpolation import interpolate, interpolate_transposed, write_in_pieces
from .plan import AlignPlan, AxisRule, front_of
from .remap import fold, remap

_SHORT_ROW = 64
_NARROW_ROW = 8  # Up to here, gathering each element is quicker than copying rows.
_SMALL_PLANE = 1024  # Up to here a plan keeps its index, which takes as long as the gather to make.


class _View:
    """Describes a box within any tensor that has these strides."""

    __slots__ = ("offset", "shape", "strides")

    def __init__(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> None:
        self.shape, self.strides, self.offset = list(shape), list(strides), offset

    def narrow(self, axis: int, start: int, length: int) -> "_View":
        view = _View(self.shape, self.strides, self.offset + start * self.strides[axis])
        view.shape[axis] = length
        return view

    def cropped(self, shape: Shape, anchor: str) -> "_View":
        """Return the view, cropped to no more than `shape` on any axis."""
        view = self
        for axis, (own, size) in enumerate(zip(self.shape, shape, strict=True)):
            if own > size:
                view = view.narrow(axis, front_of(anchor, own - size), size)
        return view

    def has_dense_planes(self) -> bool:
        """Return True if the axes from 2 on are one run of memory."""
        axes = range(2, len(self.shape))
        return all(self.strides[a] == math.prod(self.shape[a + 1 :]) for a in axes)

    def planes(self) -> "_View":
        """Return the view with its dense planes flattened."""
        shape = *self.shape[:2], math.prod(self.shape[2:])
        return _View(shape, (*self.strides[:2], 1), self.offset)

    def of(self, x: Tensor) -> Tensor:
        return x.as_strided(self.shape, self.strides, x.storage_offset() + self.offset)


# One step of a plan, given the output and the operands.
Step = Callable[[Tensor, Sequence[Tensor]], object]


def run(plan: AlignPlan, out: Tensor, tensors: Sequence[Tensor]) -> None:
    if __name__ not in plan.prepared:
        plan.prepared[__name__] = _steps(plan) if out.numel() else []
    for step in plan.prepared[__name__]:
        step(out, tensors)


def _steps(plan: AlignPlan) -> list[Step]:
    if plan.op == "fold":
        return [partial(_fold, plan.rule)]
    if plan.op == "add":
        return [partial(_add, plan.rule)]
    sources = [_View(*operand[:2]) for operand in plan.operands]
    crops = [
        None if tuple(x.shape) == shape else x.cropped(shape, plan.rule.anchor)
        for x, shape in zip(sources, plan.aligned, strict=True)
    ]
    only_crops = plan.rule.mode not in ("nearest", "linear") and all(
        x is None or tuple(x.shape) == shape for x, shape in zip(crops, plan.aligned, strict=True)
    )
    if only_crops and plan.dim is not None:
        return [partial(_concatenate, crops, plan.dim)]
    is_small = math.prod(plan.shape) * plan.dtype.itemsize < FRESH_BYTES
    if plan.rule.mode == "nearest" and plan.dim is not None and is_small and plan.strides[-1] > 1:
        return [partial(_concatenate_remapped, plan.aligned, plan.rule, plan.dim)]
    steps, place, begin = [], _View(plan.shape, plan.strides), 0
    for i, shape in enumerate(plan.aligned):
        if plan.dim is not None and 0 not in shape:
            place = _View(plan.shape, plan.strides).narrow(plan.dim, begin, shape[plan.dim])
            begin += shape[plan.dim]
        if plan.writes(i):
            steps += _steps_for(plan, i, sources[i], place)
    return steps


def _steps_for(plan: AlignPlan, operand: int, source: _View, place: _View) -> list[Step]:
    rule = plan.rule
    has_no_runs = rule.mode in ("nearest", "reflect")
    is_narrow = rule.mode == "replicate" and place.shape[-1] <= _NARROW_ROW
    if (has_no_runs or is_narrow) and source.shape != place.shape:
        if plan.device.type == "cpu" and plan.dtype in FLOATS and _gathers_well(source, place):
            find = partial(_plane_index, source.shape[2:], place.shape[2:], rule)
            index = cache(find) if math.prod(place.shape[2:]) <= _SMALL_PLANE else find
            return [partial(_gather, operand, source.planes(), place.planes(), index)]
        if has_no_runs:
            return [partial(_remap, operand, place, rule)]
    source = source.cropped(tuple(place.shape), rule.anchor)
    filled = place.cropped(tuple(source.shape), rule.anchor)
    steps: list[Step] = [partial(_copy, operand, source, filled)]
    if rule.mode == "constant" and filled.shape != place.shape and _has_short_rows(filled, place):
        return [partial(_fill, place, rule), *steps]
    # The pads grow from the inside out, so that each may repeat what the ones before it wrote.
    for axis in sorted(range(len(place.shape)), key=place.strides.__getitem__):
        size, gap = filled.shape[axis], place.shape[axis] - filled.shape[axis]
        front = front_of(rule.anchor, gap)
        for start, width, edge in (-front, front, 0), (size, gap - front, size - 1):
            margin = filled.narrow(axis, start, width)
            if width and rule.mode == "constant":
                steps.append(partial(_fill, margin, rule))
            elif width:
                steps.append(partial(_copy, None, filled.narrow(axis, edge, 1), margin))
        filled = filled.narrow(axis, -front, size + gap)
    return steps


def _has_short_rows(filled: _View, place: _View) -> bool:
    """Return True if one fill of the whole place is quicker than one for each margin."""
    rows = zip(place.strides, filled.shape, place.shape, strict=True)
    return any(stride == 1 and size < whole <= _SHORT_ROW for stride, size, whole in rows)


def _concatenate(
    crops: list[_View | None], dim: int, out: Tensor, tensors: Sequence[Tensor]
) -> None:
    torch_cat(
        [x if v is None else v.of(x) for v, x in zip(crops, tensors, strict=True)], dim, out=out
    )


def _concatenate_remapped(
    aligned: Sequence[Shape], rule: AxisRule, dim: int, out: Tensor, tensors: Sequence[Tensor]
) -> None:
    """Resize and then concatenate. In channels-last, `cat` copies faster than `copy_`."""
    pairs = zip(tensors, aligned, strict=True)
    parts = [x if x.shape == shape else _remapped(x, shape, rule) for x, shape in pairs]
    torch_cat(parts, dim, out=out)


def _copy(
    operand: int | None, source: _View, to: _View, out: Tensor, tensors: Sequence[Tensor]
) -> None:
    to.of(out).copy_(source.of(out if operand is None else tensors[operand]))


def _fill(to: _View, rule: AxisRule, out: Tensor, tensors: Sequence[Tensor]) -> None:
    to.of(out).fill_(rule.value)


def _remap(operand: int, to: _View, rule: AxisRule, out: Tensor, tensors: Sequence[Tensor]) -> None:
    write_in_pieces(to.of(out), tensors[operand].detach(), partial(_remapped, rule=rule))


def _gathers_well(source: _View, place: _View) -> bool:
    """Return True if many dense planes can share one index, which float32 holds exactly."""
    return (
        len(source.shape) > 2
        and source.shape[:2] == place.shape[:2]
        and math.prod(source.shape[:2]) >= 16
        and math.prod(source.shape[2:]) < 1 << 24
        and source.has_dense_planes()
        and place.has_dense_planes()
    )


def _plane_index(old: Sequence[int], new: Sequence[int], rule: AxisRule) -> Tensor:
    """Return the place in an old plane of each element of a new one."""
    order = torch.arange(math.prod(old), dtype=torch.float32, device="cpu")
    return _remapped(order.view(1, 1, *old), (1, 1, *new), rule).long().flatten()


def _gather(
    operand: int,
    source: _View,
    to: _View,
    index: Callable[[], Tensor],
    out: Tensor,
    tensors: Sequence[Tensor],
) -> None:
    x = tensors[operand].detach()
    if x.itemsize == 2:  # Torch would gather these through a buffer of float32.
        x, out = x.view(torch.int16), out.view(torch.int16)
    torch.gather(source.of(x), 2, index().expand(to.shape), out=to.of(out))


def _add(rule: AxisRule, out: Tensor, tensors: Sequence[Tensor]) -> None:
    a, b = (_remapped(x, out.shape, rule) for x in tensors)
    torch.add(a, b, out=out)


def _remapped(x: Tensor, shape: Shape, rule: AxisRule) -> Tensor:
    if _torch_interpolates(x, shape, rule):
        return interpolate(x, shape, "nearest", None)
    return remap(x.detach(), shape, rule)


def _torch_interpolates(x: Tensor, shape: Shape, rule: AxisRule) -> bool:
    """Return True if `F.interpolate`, which is quicker than indexing, gives the exact result."""
    changed = sum(old != new for old, new in zip(x.shape, shape, strict=True))
    is_exact = x.dtype in FLOATS[:3] and not torch.is_autocast_enabled(x.device.type)
    return rule.mode == "nearest" and 1 <= changed <= 3 and is_exact and x.is_cpu


def _fold(rule: AxisRule, out: Tensor, tensors: Sequence[Tensor]) -> None:
    (gradient,) = tensors
    gaps = [grown - size for grown, size in zip(gradient.shape, out.shape, strict=True)]
    has_long_rows = any(step == 1 and not gap for step, gap in zip(out.stride(), gaps, strict=True))
    if rule.mode == "replicate" and has_long_rows and min(gaps) == 0:
        _fold_edges(out, gradient, gaps, rule)
    else:
        write_in_pieces(out, gradient, partial(_folded, rule=rule))


def _fold_edges(out: Tensor, gradient: Tensor, gaps: list[int], rule: AxisRule) -> None:
    """Write the gradient of a replicating pad: a crop, but for the faces that were repeated."""
    whole = _View(gradient.shape, gradient.stride())
    out.copy_(whole.cropped(out.shape, rule.anchor).of(gradient))
    for axis, gap in enumerate(gaps):
        front, size = front_of(rule.anchor, gap), out.shape[axis]
        faces = [(0, 0, gap)] if size == 1 else [(0, 0, front), (-1, front + size - 1, gap - front)]
        for place, start, repeats in faces:
            if repeats:
                face = out.narrow(axis, place, 1)
                face.copy_(fold(gradient.narrow(axis, start, repeats + 1), face.shape, rule))


def _folded(gradient: Tensor, shape: Shape, rule: AxisRule) -> Tensor:
    if _torch_interpolates(gradient, shape, rule):
        return interpolate_transposed(gradient, shape, "nearest", None)
    gaps = [grown - size for grown, size in zip(gradient.shape, shape, strict=True)]
    is_pad = rule.mode == "replicate" and 3 <= len(gaps) <= 5 and min(gaps) == max(gaps[:2]) == 0
    if not (is_pad and gradient.is_cpu and gradient.dtype in FLOATS):  # On a GPU it takes atomics.
        return fold(gradient, shape, rule)
    fronts = [(front_of(rule.anchor, gap), gap) for gap in reversed(gaps[2:])]
    pads = [width for front, gap in fronts for width in (front, gap - front)]
    wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    backward = getattr(torch.ops.aten, f"replication_pad{len(fronts)}d_backward")
    return backward(wide, wide.new_zeros(()).expand(shape), pads)
