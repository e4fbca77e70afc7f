"""Runs a convert plan in plain PyTorch, as the reference and the fallback."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .copying import copy, gather, reader_threads
from .plan import BITS, COPY, FILE, NAN_BITS, BlockScale, ConvertPlan, Job, batches

# What is read from a file before it is cast.
BUFFER_BYTES = 8 << 20
# Values converted at once, which bounds the temporaries: on a CPU they then stay in the cache.
_CPU_STEP, _GPU_STEP = 1 << 18, 1 << 23
_WITH_INFINITY = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2)


def run(plan: ConvertPlan, flags: Tensor) -> None:
    with reader_threads() as threads:
        if plan.work == COPY:
            copy(plan.jobs, threads)
        elif plan.location == FILE:
            buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu")
            for batch, _ in batches(plan.jobs, BUFFER_BYTES):
                _cast(gather(batch, buffer, buffer, threads), flags)
        else:
            _cast(plan.jobs, flags)


def _cast(jobs: Sequence[Job], flags: Tensor) -> None:
    step = _CPU_STEP if flags.is_cpu else _GPU_STEP
    for job in jobs:
        for skip in range(0, job.length, step):
            out_of_range = _convert(job.part(skip, min(step, job.length - skip)))
            if out_of_range is not None:
                flags[job.tag].bitwise_or_(out_of_range.any())


def _convert(job: Job) -> Tensor | None:
    """Fill the job's output. Returns which values it cannot hold, or None for none."""
    values, out = job.source_values().to(job.out.device), job.out_values()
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


def _scales(job: Job, scale: BlockScale) -> Tensor:
    """Return the scale of each of the job's values."""
    if scale.values.numel() == 1:
        return scale.values.reshape(1)
    width = -(-scale.columns // scale.block_columns)
    device = scale.values.device
    row, column = divmod(job.first, scale.columns)
    rows = torch.arange(row, -(-(job.first + job.length) // scale.columns), device=device)
    # A run inside one row spreads only its own columns, since a row may be of any length.
    low, high = (column, column + job.length) if len(rows) == 1 else (0, scale.columns)
    columns = torch.arange(low, high, device=device)
    spread = scale.values.view(-1, width)[rows // scale.block_rows]
    spread = spread.index_select(1, columns // scale.block_columns)
    return spread.view(-1)[column - low : column - low + job.length]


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
    """Cast to integers, and return True for each value that wraps round or loses a fraction."""
    out.copy_(values)
    changed = out.double() != wide.double()
    if values.is_floating_point() and out.dtype != torch.bool:
        # 2**63 saturates to a number that compares equal to it as a float.
        changed |= wide.double() >= float(torch.iinfo(out.dtype).max + 1)
    return changed
