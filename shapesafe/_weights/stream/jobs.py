"""Turns a request into the kernel's jobs, and jobs into batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..._kernels.convert import Job, Scale
from ..._runtime.torch_private.tensor_objects import is_wrapper
from ..._runtime.torch_private.tracing import is_zero_tensor
from ..checkpoint import printable, scale_layout
from ..errors import MaterializeError
from .regions import runs
from .request import Request

# Jobs are cut, and placed in a buffer, at multiples of this, which keeps GPU accesses whole.
ALIGNMENT = 16


def check_convertible(request: Request) -> None:
    """Refuse a request that no amount of reading could satisfy."""
    entry, tensor = request.entry, request.entry.tensor
    problem = None
    if entry.dtype.is_complex and not request.dtype.is_complex:
        problem = f"is complex, and {request.dtype} would drop its imaginary part"
    elif request.scale is not None and not request.dtype.is_floating_point:
        problem = f"has a scale, so it cannot become {request.dtype}. Load it as a float"
    elif tensor is None:
        return
    elif tensor.is_meta:
        problem = "is a meta tensor in the source, so it has no values. Save a model that has some"
    elif tensor.is_quantized:
        problem = "is a quantised tensor. Call dequantize() on it first"
    elif is_wrapper(tensor):
        problem = (
            f"is a {type(tensor).__name__}, which holds no plain values. Make it a plain tensor "
            "first, as full_tensor() or dequantize() does"
        )
    if problem:
        raise MaterializeError(f"'{printable(request.name)}' {problem}.")


def make_scale(request: Request, values: Tensor) -> Scale:
    """The kernel's form of a request's scale, from its float32 `values`."""
    assert request.scale is not None
    rows, columns, block_rows, block_columns = scale_layout(
        request.name, request.entry, request.scale
    )
    if rows % block_rows and len(request.entry.shape) > 2:
        # The kernel sees one tall matrix, where a short block may only come last.
        values = values.repeat_interleave(block_rows, -2)[..., :rows, :].contiguous()
        block_rows = 1
    return Scale(values, columns, block_rows, block_columns)


def jobs_for(request: Request, out: Tensor, slot: int, scale: Scale | None) -> Iterator[Job]:
    """The jobs that fill `out`, which is not empty."""
    entry = request.entry
    source = entry.file if entry.tensor is None else _plain(entry.tensor)
    assert source is not None
    if request.region is None:
        yield Job(source, entry.offset, entry.dtype, out, 0, out.numel(), slot, scale)
        return
    starts, length = runs(entry.shape, request.region)
    for run, first in enumerate(starts):
        offset = entry.offset + first * entry.dtype.itemsize
        yield Job(source, offset, entry.dtype, out, run * length, length, slot, scale, first)


def _plain(tensor: Tensor) -> Tensor:
    """The values of `tensor`, contiguous and behind a pointer."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if is_zero_tensor(tensor):
        tensor = tensor.clone()
    return tensor.as_subclass(Tensor).resolve_conj().resolve_neg().contiguous()


def batches(jobs: Iterable[Job], capacity: int) -> Iterator[tuple[list[Job], int]]:
    """Lists of jobs whose sources, each aligned, fit in `capacity` bytes; and the bytes used."""
    batch: list[Job] = []
    used = 0
    for job in jobs:
        width = job.dtype.itemsize
        while used + job.count * width > capacity:
            count = (capacity - used) // (width * ALIGNMENT) * ALIGNMENT
            if count:
                batch.append(job.part(0, count))
                job = job.part(count, job.count - count)
            yield batch, used + count * width
            batch, used = [], 0
        batch.append(job)
        used += aligned(job.count * width)
    if batch:
        yield batch, used


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
