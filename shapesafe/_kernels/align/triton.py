"""Turns an align plan into launches of Triton kernels."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from ..._runtime.tensors import FLOATS
from ..._runtime.triton_launch import Variant, prepare
from ..._runtime.triton_numbers import divisor
from . import triton_device
from .layout import Axis, OperandLayout, period_of, sources_of
from .plan import AlignPlan
from .remap import most_copies, nearest_scale

_MOST_AXES = 5
# Of one program of `gather`: for each of 128 threads, two chunks but at most 16 elements.
_MOST_CHUNKS, _MOST_ELEMENTS = 2 * 128, 16 * 128
_GROUPS = 128  # Of one program of `fold`: one for each thread.

# One thread sums all of an element's copies. Past this many, the reference is quicker.
_MOST_COPIES = 256

# From here up, indices take 64 bits. A reflection doubles a size, so it is half of int32's range.
_WIDE_FROM = 1 << 30

# A launch, and the tensors that it reads, by their places among the operands. -1 is the output.
_Launch = tuple[Callable[..., None], tuple[int, ...]]


def takes(plan: AlignPlan) -> bool:
    if __name__ not in plan.prepared:
        plan.prepared[__name__] = _can_run(plan)
    return plan.prepared[__name__]


def run(plan: AlignPlan, out: Tensor, tensors: Sequence[Tensor]) -> None:
    addresses = [*map(Tensor.data_ptr, tensors), out.data_ptr()]
    key = __name__, tuple([address % 16 == 0 for address in addresses])
    if key not in plan.prepared:
        plan.prepared[key] = list(_Launcher(plan, key[1]).launches())
    for launch, reads in plan.prepared[key]:
        launch(addresses[-1], *map(addresses.__getitem__, reads))


def _can_run(plan: AlignPlan) -> bool:
    sources = sources_of(plan)
    # Triton has no type as wide as complex128.
    if plan.dtype.itemsize > 8 or any(len(source.axes) > _MOST_AXES for source in sources):
        return False
    if plan.op != "fold" or not sources:
        return plan.op == "copy" or plan.dtype in FLOATS
    changed = [(a.size, a.source_size) for a in sources[0].axes if not a.is_unchanged()]
    return (
        plan.dtype in FLOATS
        and plan.rule.mode != "reflect"
        and len(changed) <= 3
        # Past 2^21, float32 rounds a nearest map by more than a fold looks around.
        and all(max(sizes) < 1 << 21 for sizes in changed)
        and math.prod(most_copies(*sizes, plan.rule) for sizes in changed) <= _MOST_COPIES
    )


class _Launcher:
    def __init__(self, plan: AlignPlan, is_aligned: Sequence[bool]) -> None:
        """Prepare the launches. `is_aligned` says of each operand whether it starts on 16 bytes."""
        self.plan, self.sources, self.is_aligned = plan, sources_of(plan), is_aligned
        reach = max([math.prod(plan.shape), *map(_reach, self.sources)])
        self.bits = 64 if reach >= _WIDE_FROM else 32
        self.lanes = 16 // plan.dtype.itemsize

    def launches(self) -> Iterator[_Launch]:
        sources = sorted(self.sources, key=self._is_dense)
        if self.plan.op == "fold":
            yield from ((self._fold(source), (0,)) for source in sources)
        elif self.plan.op == "copy":
            while sources:
                mapped = sources.pop(0)
                dense = sources.pop() if sources and self._is_dense(sources[-1]) else None
                yield self._gather(mapped, dense), (mapped.operand, (dense or mapped).operand)
        elif len(sources) == 2:  # With fewer, the whole sum is the resize kernel's.
            mapped, other = sources
            if not self._is_dense(other):  # It is aligned into the output first.
                yield self._gather(other), (other.operand, other.operand)
            dense_operand = other.operand if self._is_dense(other) else -1
            yield self._gather(mapped, sums=True), (mapped.operand, dense_operand)

    def _gather(
        self, mapped: OperandLayout, dense: OperandLayout | None = None, sums: bool = False
    ) -> Callable[..., None]:
        places = self._place(mapped), self._place(dense)
        chunks = min(_MOST_CHUNKS, _MOST_ELEMENTS // self.lanes)
        programs = sum(-(-place.elements // (chunks * self.lanes)) for place in places)
        fill = struct.unpack("2i", self.plan.fill_bytes().ljust(8, b"\0"))
        variant = self._variant(triton_device.gather, 3, sums, chunks)
        return prepare(variant, self.plan.device, programs, self._source(mapped), fill, *places)

    def _fold(self, source: OperandLayout) -> Callable[..., None]:
        described, total = self._source(source), math.prod(self.plan.shape)
        unchanged = filter(Axis.is_unchanged, source.axes)
        axis = max(unchanged, key=lambda axis: axis.size, default=Axis(1, 1, 0, 1, 0))
        members = triton_device.PLANE_GROUP.value
        along = axis.size if axis.size < members else -(-axis.size // members)
        count = total // self.lanes if described.has_chunks else total // axis.size * along
        divisors = divisor(axis.out_stride, self.bits), divisor(along, self.bits)
        groups = triton_device.Groups(count, *divisors, axis.size, axis.source_stride)
        variant = self._variant(triton_device.fold, 2, True, _GROUPS)
        return prepare(variant, self.plan.device, -(-count // _GROUPS), described, groups)

    def _variant(self, kernel: Any, addresses: int, sums: bool, block: int) -> Variant:
        dtype, mode = self.plan.dtype, self.plan.rule.mode
        number = str(dtype).removeprefix("torch.") if sums else ""
        # In linear mode no source changes, so another mode's kernel will do.
        constants = "replicate" if mode == "linear" else mode, number, block, self.lanes
        return Variant(kernel, (f"*i{8 * dtype.itemsize}",) * addresses, f"i{self.bits}", constants)

    def _source(self, source: OperandLayout) -> triton_device.DeviceOperand:
        *outer, row = source.axes
        has_chunks = (
            self.is_aligned[source.operand]
            and row.is_unchanged()
            and row.source_stride == 1
            and all(n % self.lanes == 0 for n in [row.size, *(a.source_stride for a in outer)])
        )
        inward = sorted(source.axes, key=lambda axis: axis.size != 1)
        axes = tuple(map(self._axis, reversed(inward)))
        return triton_device.DeviceOperand(
            (axes * _MOST_AXES)[:_MOST_AXES], len(axes), int(has_chunks)
        )

    def _axis(self, axis: Axis) -> triton_device.Axis:
        new, old = axis.size, axis.source_size
        how: Any = axis.shift
        if self.plan.rule.mode == "nearest":
            how = (new / old, old / new) if self.plan.op == "fold" else nearest_scale(old, new)
        stride = axis.source_stride if old > 1 else 0  # That of one element may be any number.
        return triton_device.Axis(divisor(new, self.bits), old, stride, how)

    def _place(self, source: OperandLayout | None) -> triton_device.Destination:
        period = period_of(self.plan)
        pieces = math.prod(self.plan.shape) // period
        begin, length = (source.begin, source.length) if source else (0, 0)
        if pieces == 1 or length in (0, period):  # With no gaps, any aligned pieces will do.
            return triton_device.Destination(pieces * length, begin, divisor(16, self.bits), 0)
        piece = divisor(length, self.bits)
        return triton_device.Destination(pieces * length, begin, piece, period - length)

    def _is_dense(self, source: OperandLayout) -> bool:
        """Return True if the operand is unchanged, aligned, and in the output's order."""
        stride = 1
        for axis in reversed(source.axes):
            if not axis.is_unchanged() or axis.source_stride != stride:
                return False
            stride *= axis.size
        return self.is_aligned[source.operand]


def _reach(source: OperandLayout) -> int:
    extent = 1 + sum((axis.source_size - 1) * axis.source_stride for axis in source.axes)
    return max(extent, *(axis.source_size for axis in source.axes))
