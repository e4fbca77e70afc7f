"""Lays out one pass of the align kernel: the output, and each source's axes within it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .options import Rule
from .plain import front_of

Shape = tuple[int, ...]

MAX_RANK = 6  # As kMaxRank in csrc/align/geometry.h.
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Operand(NamedTuple):
    shape: Shape
    strides: Shape


class Axis(NamedTuple):
    size: int
    source_size: int
    source_stride: int
    out_stride: int
    shift: int  # Where the source's first element lands; negative for a crop.


class Source(NamedTuple):
    """In each period of the dense output, an operand owns [begin, begin + length)."""

    operand: int
    begin: int
    length: int
    axes: tuple[Axis, ...]  # In the output's memory order, merged where they can be.


class Plan:
    """Plain data: it holds no tensor and no pointer.

    `op` is "copy" (the operands side by side on `dim`, or one alone), "add", or "fold" (the
    gradient of a copy). `aligned` is the shape that each operand is brought to.
    """

    def __init__(
        self,
        op: str,
        operands: Sequence[Operand],
        aligned: Sequence[Shape],
        dim: int | None,
        rule: Rule,
        dtype: torch.dtype,
        channels_last: bool,
    ) -> None:
        self.op, self.dim, self.rule, self.dtype = op, dim, rule, dtype
        self.operands, self.aligned = tuple(operands), tuple(aligned)
        shape = list(next(shape for shape in aligned if dim is None or shape != (0,)))
        if dim is not None:
            shape[dim] = sum(part[dim] for part in aligned if part != (0,))
        self.shape = tuple(shape)
        self.order = memory_order(len(shape), channels_last)
        self.strides = dense_strides(self.shape, self.order)
        self.total = math.prod(shape)
        self.period = self.total if dim is None else shape[dim] * self.strides[dim]
        self.sources = self._lay_out_sources() if self.total else ()
        self.fits_kernel = self._fits_kernel()
        self.prepared: dict[Any, Any] = {}  # Each backend's own form of this plan.

    def _lay_out_sources(self) -> tuple[Source, ...]:
        sources, begin = [], 0
        for i, (operand, shape) in enumerate(zip(self.operands, self.aligned, strict=True)):
            if 0 in shape:
                continue
            length = self.total if self.dim is None else shape[self.dim] * self.strides[self.dim]
            sources.append(Source(i, begin, length, self._merged_axes(operand, shape)))
            begin += 0 if self.dim is None else length
        return tuple(sources)

    def _merged_axes(self, operand: Operand, shape: Shape) -> tuple[Axis, ...]:
        axes: list[Axis] = []
        for i in self.order:
            size, gap = shape[i], shape[i] - operand.shape[i]
            if size == 1 and gap == 0:
                continue
            front = front_of(self.rule.anchor, abs(gap))
            shift = front if gap > 0 else -front
            axis = Axis(size, operand.shape[i], operand.strides[i], self.strides[i], shift)
            if axes and _continues(axes[-1], axis):
                size *= axes.pop().size
                axis = Axis(size, size, axis.source_stride, axis.out_stride, 0)
            axes.append(axis)
        if not axes or axes[-1].out_stride != 1:  # A row is always contiguous in the output.
            axes.append(Axis(1, 1, 1, 1, 0))
        return tuple(axes)

    def _fits_kernel(self) -> bool:
        """False for the rare cases that the kernels leave to the reference."""
        if not self.sources or any(len(source.axes) > MAX_RANK for source in self.sources):
            return False
        if self.op == "fold":
            changed = [axis for axis in self.sources[0].axes if axis.size != axis.source_size]
            # Past 2^21, float32 rounds a nearest map by more than a fold looks around.
            small = all(max(axis.size, axis.source_size) < 1 << 21 for axis in changed)
            if self.rule.mode == "reflect" or len(changed) > 3 or not small:
                return False
        return self.op == "copy" or self.dtype in FLOATS

    def fill_bytes(self) -> bytes:
        if self.rule.mode != "constant":
            return bytes(self.dtype.itemsize)
        one = torch.full((1,), self.rule.value, dtype=self.dtype, device="cpu")
        return bytes(one.view(torch.uint8).tolist())


def _continues(outer: Axis, inner: Axis) -> bool:
    return (
        outer.size == outer.source_size
        and inner.size == inner.source_size
        and outer.source_stride == inner.source_stride * inner.size
        and outer.out_stride == inner.out_stride * inner.size
    )


def memory_order(rank: int, channels_last: bool) -> Shape:
    """The axes, from the outermost in memory to the innermost."""
    return (0, *range(2, rank), 1) if channels_last else tuple(range(rank))


def dense_strides(shape: Shape, order: Shape) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def is_channels_last(operand: Operand) -> bool:
    """Whether torch takes these strides for channels-last. It settles doubt for contiguous."""
    shape, strides = operand
    if len(shape) not in (4, 5) or 0 in shape or strides[1] == 0:
        return False
    floor = strides[1]
    for axis in reversed(memory_order(len(shape), True)):
        if strides[axis] < floor or (axis == 0 and floor == strides[1]):
            return False
        floor = strides[axis] * shape[axis]
    return True
