"""Turns a request into the convert kernel's jobs, and launches them."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..._kernels.convert import CONVERT
from ..._kernels.convert.plan import Job, Scale, batches, plans_for
from ..._runtime.launch import launch
from ..._runtime.torch_private.tracing import is_zero_tensor
from ..checkpoint.scales import scale_layout
from .request import Request

# Between batches Python sees Ctrl-C and moves the progress bar, and the threads wait for the
# slowest of them.
BATCH_BYTES = 256 << 20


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


def jobs_for(request: Request, out: Tensor, tag: int, scale: Scale | None) -> list[Job]:
    """The jobs that fill `out`."""
    entry, length = request.entry, out.numel()
    if not length:
        return []
    source = entry.file if entry.tensor is None else _contiguous_values(entry.tensor)
    assert source is not None
    if request.region is None:
        return [Job(source, entry.offset, entry.dtype, out, 0, length, tag, scale)]
    starts, length = request.runs()
    jobs = []
    for run, first in enumerate(starts):
        offset = entry.offset + first * entry.dtype.itemsize
        jobs.append(Job(source, offset, entry.dtype, out, run * length, length, tag, scale, first))
    return jobs


def _contiguous_values(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if is_zero_tensor(tensor):
        tensor = tensor.clone()
    return tensor.as_subclass(Tensor).resolve_conj().resolve_neg().contiguous()


def convert(jobs: Iterable[Job], flags: Tensor) -> None:
    """Launch each kind of job by itself, so that a rare one sends no others to the reference."""
    for plan in plans_for(jobs):
        launch(CONVERT, flags.device, plan, flags)


def run_on_host(jobs: Iterable[Job], flags: Tensor, advance: Callable[[int], None]) -> None:
    for batch, nbytes in batches(jobs, BATCH_BYTES):
        convert(batch, flags)
        advance(nbytes)
