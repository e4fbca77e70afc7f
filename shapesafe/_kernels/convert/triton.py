"""Runs a convert plan in Triton.

Values move as integers and are rounded in integer arithmetic: Triton's own cast to e4m3 rounds
twice on sm_89, and its interpreter's casts to bfloat16 and fp8 are wrong.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .plan import BITS, CAST, NAN_BITS, SAME_DEVICE, ConvertPlan, Job

# With four warps, every thread stores at least 16 bytes of the narrowest format.
BLOCK = 2048
# Positions inside a block are 32-bit, and start from a column or from a row within a block.
_WIDEST_GRID = 1 << 30

# (exponent bits, mantissa bits, the largest finite value as the bits of a float32)
_FLOATS = {
    torch.float32: (8, 23, 0x7F7FFFFF),
    torch.float16: (5, 10, 0x477FE000),
    torch.bfloat16: (8, 7, 0x7F7F0000),
    torch.float8_e4m3fn: (4, 3, 0x43E00000),
    torch.float8_e5m2: (5, 2, 0x47600000),
}
_UNSCALED, _ONE_SCALE, _GRID = 0, 1, 2


@triton.jit
def _decode(raw: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """Return the bits of the float32 that equals `raw`."""
    bits = raw.to(tl.int32)
    if EXPONENT == 8:
        wide = bits << (23 - MANTISSA)
    else:
        BIAS: tl.constexpr = (1 << (EXPONENT - 1)) - 1
        ONES: tl.constexpr = (1 << (EXPONENT + MANTISSA)) - 1
        # e4m3 spends only its last code on NaN; the others their whole top exponent.
        SPECIAL: tl.constexpr = ONES if EXPONENT == 4 else ONES >> MANTISSA << MANTISSA
        magnitude = bits & ONES
        wide = (magnitude << (23 - MANTISSA)) + ((127 - BIAS) << 23)
        subnormal = magnitude.to(tl.float32) * (1.0 / (1 << (BIAS - 1 + MANTISSA)))
        wide = tl.where(magnitude < (1 << MANTISSA), subnormal.to(tl.int32, bitcast=True), wide)
        wide = tl.where(magnitude >= SPECIAL, wide | 0x7F800000, wide)
        wide |= bits >> (EXPONENT + MANTISSA) << 31
    return wide


@triton.jit
def _round(magnitude: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """Return the code nearest to a float32 magnitude that is in range, with ties to even."""
    if MANTISSA == 23:
        code = magnitude
    else:
        kept = magnitude
        shift = tl.full(magnitude.shape, 23 - MANTISSA, tl.int32)
        if EXPONENT != 8:
            BIAS: tl.constexpr = (1 << (EXPONENT - 1)) - 1
            too_small_by = (128 - BIAS) - (magnitude >> 23)
            normal = magnitude - ((127 - BIAS) << 23)
            kept = tl.where(too_small_by > 0, magnitude & 0x7FFFFF | 0x800000, normal)
            shift = tl.minimum(shift + tl.maximum(too_small_by, 0), 25)
        code = (kept + (1 << (shift - 1)) - 1 + (kept >> shift & 1)) >> shift
    return code


@triton.jit
def _scale_index(
    first: tl.int64,
    within: tl.tensor,
    columns: tl.int32,
    block_rows: tl.int32,
    block_columns: tl.int32,
) -> tl.tensor:
    """Return where value `first + within` finds its scale. Only `first` needs 64-bit division."""
    first_row = first // columns
    position = (first - first_row * columns).to(tl.int32) + within
    first_block = first_row // block_rows
    row = (first_row - first_block * block_rows).to(tl.int32) + position // columns
    width = (columns + block_columns - 1) // block_columns
    return (first_block + row // block_rows) * width + position % columns // block_columns


@triton.jit(
    do_not_specialize=["count", "first", "columns", "block_rows", "block_columns"],
    do_not_specialize_on_alignment=["flag", "scales"],
)
def _convert(
    source: tl.tensor,
    out: tl.tensor,
    flag: tl.tensor,
    scales: tl.tensor,
    count: tl.int64,
    first: tl.int64,
    columns: tl.int32,
    block_rows: tl.int32,
    block_columns: tl.int32,
    SCALING: tl.constexpr,
    FROM_EXPONENT: tl.constexpr,
    FROM_MANTISSA: tl.constexpr,
    EXPONENT: tl.constexpr,
    MANTISSA: tl.constexpr,
    LARGEST: tl.constexpr,
    NAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    base = tl.program_id(0).to(tl.int64) * BLOCK
    within = tl.arange(0, BLOCK)
    inside = within < count - base
    # A mask of unknown length would make every access scalar, so only the last block has one.
    is_whole = base + BLOCK <= count
    if is_whole:
        raw = tl.load(source + base + within)
    else:
        raw = tl.load(source + base + within, mask=inside, other=0)
    original = _decode(raw, FROM_EXPONENT, FROM_MANTISSA)
    bits = original
    if SCALING != 0:
        if SCALING == 1:
            scale = tl.load(scales)
        else:
            index = _scale_index(first + base, within, columns, block_rows, block_columns)
            scale = tl.load(scales + index, mask=inside, other=1.0)
        bits = (original.to(tl.float32, bitcast=True) * scale).to(tl.int32, bitcast=True)

    magnitude = bits & 0x7FFFFFFF
    beyond = magnitude > LARGEST
    infinity = ((1 << EXPONENT) - 1) << MANTISSA
    code = tl.where(beyond, infinity, _round(tl.minimum(magnitude, LARGEST), EXPONENT, MANTISSA))
    code |= (bits >> 31 & 1) << (EXPONENT + MANTISSA)
    # e4m3 has no infinity: NaN stands in.
    code = tl.where(magnitude > (LARGEST if EXPONENT == 4 else 0x7F800000), NAN, code)
    if is_whole:
        tl.store(out + base + within, code.to(out.dtype.element_ty))
    else:
        tl.store(out + base + within, code.to(out.dtype.element_ty), mask=inside)
    out_of_range = inside & beyond & (original & 0x7FFFFFFF < 0x7F800000)
    tl.store(flag, 1, mask=tl.max(out_of_range.to(tl.int32)) > 0)


def _scaling(job: Job) -> tuple[int, tuple[int, ...]]:
    """Return the kind of scale, and its `columns`, `block_rows` and `block_columns`."""
    if job.scale is not None and job.scale.values.numel() > 1:
        return _GRID, job.scale[1:]
    return _UNSCALED if job.scale is None else _ONE_SCALE, (1, 1, 1)


def takes(plan: ConvertPlan) -> bool:
    """Return False for a plain copy, which the device already does at its memory's speed."""
    is_cast = plan.work == CAST and plan.location == SAME_DEVICE
    return is_cast and all(max(_scaling(job)[1]) <= _WIDEST_GRID for job in plan.jobs)


def run(plan: ConvertPlan, flags: Tensor) -> None:
    for job in plan.jobs:
        scaling, blocks = _scaling(job)
        dtype = job.out.dtype
        _convert[(triton.cdiv(job.length, BLOCK),)](
            job.source_values().view(BITS[job.dtype.itemsize]),
            job.out_values().view(BITS[dtype.itemsize]),
            flags[job.tag :],
            flags if job.scale is None else job.scale.values,
            job.length,
            job.first,
            *blocks,
            scaling,
            *_FLOATS[job.dtype][:2],
            *_FLOATS[dtype],
            NAN_BITS[dtype],
            BLOCK,
        )
