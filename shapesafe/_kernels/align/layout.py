"""Places each operand's axes within the output, for Triton, as csrc/align/layout.cpp does."""

import math
from typing import NamedTuple

from ..._runtime.tensors import Shape
from .plan import AlignPlan, front_of


class Axis(NamedTuple):
    size: int
    source_size: int
    source_stride: int
    out_stride: int
    shift: int  # Where the source's first element lands; negative for a crop.

    def is_unchanged(self) -> bool:
        return self.size == self.source_size


class OperandLayout(NamedTuple):
    """Says that an operand owns [begin, begin + length) of each period. Gaps may be left."""

    operand: int
    begin: int
    length: int
    axes: tuple[Axis, ...]  # In the output's memory order, merged where they can be.


def period_of(plan: AlignPlan) -> int:
    if plan.dim is None:
        return math.prod(plan.shape)
    return plan.shape[plan.dim] * plan.strides[plan.dim]


def sources_of(plan: AlignPlan) -> list[OperandLayout]:
    sources, begin = [], 0
    for i, shape in enumerate(plan.aligned):
        if 0 in shape:
            continue
        length = period_of(plan) if plan.dim is None else shape[plan.dim] * plan.strides[plan.dim]
        if plan.writes(i):
            sources.append(
                OperandLayout(i, begin, length, _merged_axes(plan, *plan.operands[i][:2], shape))
            )
        begin += 0 if plan.dim is None else length
    return sources


def _merged_axes(plan: AlignPlan, old: Shape, strides: Shape, new: Shape) -> tuple[Axis, ...]:
    axes: list[Axis] = []
    # Of two axes with one stride, the one of size 1 lies outside.
    for i in sorted(range(len(new)), key=lambda i: (-plan.strides[i], plan.shape[i])):
        size, gap = new[i], new[i] - old[i]
        if size == 1 and gap == 0:
            continue
        front = front_of(plan.rule.anchor, abs(gap))
        axis = Axis(size, old[i], strides[i], plan.strides[i], front if gap > 0 else -front)
        if axes and _continues(axes[-1], axis):
            size *= axes.pop().size
            axis = Axis(size, size, axis.source_stride, axis.out_stride, 0)
        axes.append(axis)
    return tuple(axes) or (Axis(1, 1, 1, 1, 0),)


def _continues(outer: Axis, inner: Axis) -> bool:
    return (
        outer.is_unchanged()
        and inner.is_unchanged()
        and outer.source_stride == inner.source_stride * inner.size
        and outer.out_stride == inner.out_stride * inner.size
    )
