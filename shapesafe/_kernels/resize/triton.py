"""Turns a resize plan into a launch of a Triton kernel, as csrc/resize/cuda.cu does for CUDA."""

import math
from collections.abc import Callable

from torch import Tensor

from ..._runtime.triton_launch import Variant, prepare
from ..._runtime.triton_numbers import divisor
from . import triton_device
from .plan import MOST_AXES, MOST_BATCH_AXES, Axis, ResizePlan, fits_kernels

takes = fits_kernels

_GROUPS = 128  # Of one program: one for each thread.
# A group of planes is made smaller while there are fewer threads than this, and each reads more.
_ENOUGH_THREADS, _FEW_READS = 64 << 10, 256
_WIDE_FROM = 1 << 30  # From here up, indices take 64 bits.
_NO_AXIS = Axis(1, 1, 0, 0)


def run(plan: ResizePlan, out: Tensor, source: Tensor) -> None:
    address = source.data_ptr()
    key = __name__, address % 16 == 0
    if key not in plan.prepared:
        plan.prepared[key] = _prepare(plan, out, is_aligned=key[1])
    plan.prepared[key](out.data_ptr(), address)


def _prepare(plan: ResizePlan, out: Tensor, is_aligned: bool) -> Callable[..., None]:
    bits, lanes = 64 if _reach(plan) >= _WIDE_FROM else 32, 16 // plan.dtype.itemsize
    has_chunks = is_aligned and _has_chunks(plan, lanes)
    along = plan.lanes if has_chunks else max(plan.batch, default=_NO_AXIS)
    members = lanes if has_chunks else _planes_in_group(plan, along)

    def kept(axis: Axis) -> triton_device.Kept:
        step = members if axis is along else 1
        return triton_device.Kept(
            divisor(-(-axis.size // step), bits), *axis[2:], step, max(axis.size - step, 0)
        )

    resized = [*reversed(plan.resized), *[_NO_AXIS] * MOST_AXES][:MOST_AXES]
    batch = [*reversed(plan.batch), *[_NO_AXIS] * MOST_BATCH_AXES][:MOST_BATCH_AXES]
    total = math.prod(plan.shape) // along.size * -(-along.size // members)
    groups = triton_device.Groups(
        total,
        kept(plan.lanes),
        tuple(_resized(plan, axis, bits) for axis in resized),
        len(plan.resized),
        tuple(map(kept, batch)),
        len(plan.batch),
        0 if has_chunks else members,
        *along[2:],
    )
    constants = str(plan.dtype).removeprefix("torch."), plan.transposed, _GROUPS, lanes
    addresses = (f"*i{8 * plan.dtype.itemsize}",) * 2
    variant = Variant(triton_device.resize, addresses, f"i{bits}", constants)
    return prepare(variant, out.device, -(-total // _GROUPS), plan.offset, groups)


def _resized(plan: ResizePlan, axis: Axis, bits: int) -> triton_device.Resized:
    n, m = (axis.size, axis.source_size) if plan.transposed else (axis.source_size, axis.size)
    step, origin, unit = (2 * n, n - m, 2 * m)
    if plan.align_corners:
        step, origin, unit = max(n - 1, 1), 0, max(m - 1, 1)
    taps = min(n, 2)
    if plan.transposed:
        taps = min(m, -(-2 * unit // step)) if n > 1 else m
    stride = axis.source_stride if axis.source_size > 1 else 0  # It may be any number.
    size, step_by, unit_by = (divisor(x, bits) for x in (axis.size, step, unit))
    return triton_device.Resized(
        size, stride, axis.out_stride, step_by, unit_by, origin, (n - 1) * unit, m, taps
    )


def _axes(plan: ResizePlan) -> tuple[Axis, ...]:
    return *plan.batch, *plan.resized, plan.lanes


def _has_chunks(plan: ResizePlan, lanes: int) -> bool:
    strides = [stride for axis in _axes(plan)[:-1] for stride in axis[2:]]
    offsets = plan.offset, plan.lanes.size, *strides
    return plan.lanes.source_stride == 1 and all(n % lanes == 0 for n in offsets)


def _planes_in_group(plan: ResizePlan, along: Axis) -> int:
    reads = math.prod(axis.source_size for axis in _axes(plan))
    fewest_threads = min(_ENOUGH_THREADS, reads // _FEW_READS)
    for planes in triton_device.MANY_PLANES.value, triton_device.FEW_PLANES.value:
        if along.size >= planes and math.prod(plan.shape) // planes >= fewest_threads:
            return planes
    return 1


def _reach(plan: ResizePlan) -> int:
    """Return the largest offset, or position in a map, that the kernel will compute."""
    return max(
        sum((axis.source_size - 1) * axis.source_stride for axis in _axes(plan)),
        sum((axis.size - 1) * axis.out_stride for axis in _axes(plan)) + plan.offset,
        *(2 * (axis.size + 1) * (axis.source_size + 1) for axis in plan.resized),
    )
