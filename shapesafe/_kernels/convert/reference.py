"""The convert kernel in plain PyTorch: what every backend must equal, and the fallback."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .plan import BITS, Job, Scale

# Values converted at once, which bounds the temporaries: on a CPU they then stay in the cache.
_CPU_STEP, _GPU_STEP = 1 << 18, 1 << 23

# Processors disagree on the sign and payload of a NaN, so each format has only one.
NAN_BITS = {
    torch.float64: 0x7FF8 << 48,
    torch.float32: 0x7FC00000,
    torch.float16: 0x7E00,
    torch.bfloat16: 0x7FC0,
    torch.float8_e4m3fn: 0x7F,
    torch.float8_e5m2: 0x7F,
    torch.float8_e4m3fnuz: 0x80,
    torch.float8_e5m2fnuz: 0x80,
}
_WITH_INFINITY = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2)


def run(jobs: Sequence[Job], flags: Tensor) -> None:
    step = _CPU_STEP if flags.is_cpu else _GPU_STEP
    for job in jobs:
        if job.is_copy:
            job.out_values().view(torch.uint8).copy_(job.source_values().view(torch.uint8))
            continue
        for skip in range(0, job.count, step):
            out_of_range = _convert(job.part(skip, min(step, job.count - skip)))
            if out_of_range is not None:
                flags[job.slot].bitwise_or_(out_of_range.any())


def _convert(job: Job) -> Tensor | None:
    """Fill the job's output. Returns which values it cannot hold, or None for none."""
    values, out = job.source_values(), job.out_values()
    if out.is_complex():
        parts = torch.view_as_real(values.to(torch.complex128))
        return _to_float(parts, parts, torch.view_as_real(out))
    exact = values.dtype == torch.float64 or not values.is_floating_point()
    wide = values.double() if exact else values.float()
    if job.scale is not None:
        return _to_float(wide, wide.float() * _scales(job, job.scale), out)
    if not out.is_floating_point():
        return _to_integer(values, wide, out)
    if values.is_floating_point():
        return _to_float(wide, wide, out)
    out.copy_(values)  # Directly: a large integer would be rounded twice by way of float64.
    return wide.abs() > torch.finfo(out.dtype).max


def _scales(job: Job, scale: Scale) -> Tensor:
    """The scale of each of the job's values."""
    if scale.values.numel() == 1:
        return scale.values.reshape(1)
    width = -(-scale.columns // scale.block_columns)
    device = scale.values.device
    row, column = divmod(job.first, scale.columns)
    rows = torch.arange(row, -(-(job.first + job.count) // scale.columns), device=device)
    # A run inside one row spreads only its own columns, since a row may be of any length.
    low, high = (column, column + job.count) if len(rows) == 1 else (0, scale.columns)
    columns = torch.arange(low, high, device=device)
    spread = scale.values.view(-1, width)[rows // scale.block_rows]
    spread = spread.index_select(1, columns // scale.block_columns)
    return spread.view(-1)[column - low : column - low + job.count]


def _to_float(original: Tensor, values: Tensor, out: Tensor) -> Tensor | None:
    largest = min(torch.finfo(out.dtype).max, torch.finfo(values.dtype).max)
    if values.is_cpu:  # On a GPU this shortcut would wait for the device.
        low, high = torch.aminmax(values)
        if -largest <= low.item() and high.item() <= largest:
            out.copy_(values)
            return None
    beyond = ~(values.abs() <= largest)
    values = torch.where(beyond, values * math.inf, values)
    out.copy_(values)
    # Where a format has no infinity NaN stands in, since its largest value would pass for a weight.
    is_nan = values.isnan() if out.dtype in _WITH_INFINITY else beyond
    if out.dtype in NAN_BITS:
        out.view(BITS[out.dtype.itemsize]).masked_fill_(is_nan, NAN_BITS[out.dtype])
    return beyond & original.isfinite()


def _to_integer(values: Tensor, wide: Tensor, out: Tensor) -> Tensor:
    """Anything that would wrap round or lose a fraction counts as out of range."""
    out.copy_(values)
    changed = out.double() != wide.double()
    if values.is_floating_point() and out.dtype != torch.bool:
        # 2**63 saturates to a number that compares equal to it as a float.
        changed |= wide.double() >= float(torch.iinfo(out.dtype).max + 1)
    return changed
