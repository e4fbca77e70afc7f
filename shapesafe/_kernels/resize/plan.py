"""Plans the resize kernel's work on one operand. A plan holds no tensor or pointer."""

from typing import Any, NamedTuple

import torch

from ..._runtime.tensors import Shape

MOST_AXES = 3
# As many as a tensor of five axes can have. A GPU kernel has room for these.
MOST_BATCH_AXES = 4
# Up to here, a position on an axis fits in 64 bits.
_LONGEST_AXIS = 1 << 30


class Axis(NamedTuple):
    size: int
    source_size: int
    source_stride: int
    out_stride: int


class ResizePlan(NamedTuple):
    """Describes one operand's resize. csrc/resize/bindings.cpp reads the fields by their places.

    The axes are in the output's memory order, and merged where they can be, so channels-last needs
    no code of its own.
    """

    transposed: bool  # Whether it is the gradient of resizing from `shape` to the source's.
    align_corners: bool
    offset: int  # Of the place that is filled, in the output's elements.
    batch: tuple[Axis, ...]  # The axes that do not change, but for `lanes`.
    resized: tuple[Axis, ...]
    lanes: Axis  # The innermost axis if that does not change, or else one element.
    dtype: torch.dtype
    shape: Shape  # Of the place.
    strides: Shape
    prepared: dict[Any, Any]  # Each backend's own form of this plan.


_ONE_LANE = Axis(1, 1, 1, 1)


def plan_resize(
    source_shape: Shape,
    source_strides: Shape,
    dtype: torch.dtype,
    shape: Shape,
    strides: Shape,
    offset: int,
    transposed: bool,
    align_corners: bool,
) -> ResizePlan:
    """Plan a resize between two shapes that are not empty, and differ on one to three axes."""
    batch: list[Axis] = []
    resized: list[Axis] = []
    is_in_batch = False  # Whether the last axis seen is the last of `batch`.
    axes = zip(strides, shape, source_shape, source_strides, strict=True)
    for out_stride, size, source_size, stride in sorted(axes, reverse=True):
        if size != source_size:
            resized.append(Axis(size, source_size, stride, out_stride))
            is_in_batch = False
        elif size > 1:
            if is_in_batch and batch[-1][2:] == (stride * size, out_stride * size):
                size *= batch.pop().size
            batch.append(Axis(size, size, stride, out_stride))
            is_in_batch = True
    lanes = batch.pop() if is_in_batch and batch[-1].out_stride == 1 else _ONE_LANE
    axes_of_plan = tuple(batch), tuple(resized), lanes
    return ResizePlan(transposed, align_corners, offset, *axes_of_plan, dtype, shape, strides, {})


def fits_kernels(plan: ResizePlan) -> bool:
    return len(plan.batch) <= MOST_BATCH_AXES and all(
        max(axis.size, axis.source_size) < _LONGEST_AXIS for axis in plan.resized
    )
