"""Turns a request into the convert kernel's jobs, and launches them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._kernels.convert import CONVERT
from ..._kernels.convert.plan import Job, Scale, batches, plans_for
from ..._runtime.launch import launch
from ..._runtime.torch_private.tracing import is_zero_tensor
from ..checkpoint.contents import MOST_OPEN_FILES, DataFile, Entry, overlaps
from ..checkpoint.scales import scale_layout
from .request import Request

# Between batches Python sees Ctrl-C and moves the progress bar, and the threads wait for the
# slowest of them.
BATCH_BYTES = 256 << 20

Scales = Mapping[tuple[int, int], Scale]  # By the ids of a weight's entry and of its scale's.


def make_scale(request: Request, values: Tensor) -> Scale:
    """The kernel's form of a request's scale, from its float32 `values`."""
    assert request.scale is not None
    rows, columns, block_rows, block_columns = scale_layout(
        request.name, request.entry, request.scale
    )
    if rows % block_rows and len(request.entry.shape) > 2:
        # The kernel sees one tall matrix, where a short block may only come last.
        values = values.view(-1, -(-rows // block_rows), -(-columns // block_columns))
        values = values.repeat_interleave(block_rows, -2)[..., :rows, :].contiguous()
        block_rows = 1
    return Scale(values, columns, block_rows, block_columns)


def jobs_for(request: Request, out: Tensor, tag: int, scales: Scales) -> list[Job]:
    """The jobs that fill `out`."""
    entry, length = request.entry, out.numel()
    if not length:
        return []
    scale = scales.get((id(entry), id(request.scale)))
    if entry.assembly is not None:
        return list(_assembling(request, out, tag, scale, scales))
    source = _source_of(entry)
    if request.region is None:
        return [Job(source, entry.offset, entry.dtype, out, 0, length, tag, scale)]
    starts, length = request.runs()
    jobs = []
    for run, first in enumerate(starts):
        offset = entry.offset + first * entry.dtype.itemsize
        jobs.append(Job(source, offset, entry.dtype, out, run * length, length, tag, scale, first))
    return jobs


def _assembling(
    request: Request, out: Tensor, tag: int, whole_scale: Scale | None, scales: Scales
) -> Iterator[Job]:
    assert request.entry.assembly is not None
    starts, stretch = request.runs()
    runs = sorted(request.entry.assembly.runs(), key=lambda run: run.start)
    sources: dict[int, Any] = {}
    for start, length, entry, first, scale in overlaps(runs, starts, stretch):
        if id(entry) not in sources:
            sources[id(entry)] = _source_of(entry)
        offset = entry.offset + first * entry.dtype.itemsize
        if whole_scale is not None:
            first = starts[start // stretch] + start % stretch
        own = whole_scale or scales.get((id(entry), id(scale)))
        yield Job(sources[id(entry)], offset, entry.dtype, out, start, length, tag, own, first)


def _source_of(entry: Entry) -> Any:
    tensor = entry.tensor if entry.fetch is None else entry.fetch()
    return entry.file if tensor is None else _contiguous_values(tensor)


def _contiguous_values(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if is_zero_tensor(tensor):
        tensor = tensor.clone()
    return tensor.as_subclass(Tensor).resolve_conj().resolve_neg().contiguous()


def by_few_files(jobs: Iterable[Job]) -> Iterator[Iterator[Job]]:
    """The jobs in groups, after each of which the files that are open only at need are closed."""
    opened: set[DataFile] = set()
    groups = [0]

    def group_of(job: Job) -> int:
        if isinstance(job.source, DataFile) and job.source not in opened:
            opened.add(job.source)
            groups[0] += len(opened) % MOST_OPEN_FILES == 0
        return groups[0]

    for _, group in itertools.groupby(jobs, group_of):
        yield group
        done = list(opened) if len(opened) >= MOST_OPEN_FILES else []
        opened.difference_update(done)
        for file in done:
            file.rest()


def convert(jobs: Iterable[Job], flags: Tensor) -> None:
    """Launch each kind of job by itself, so that a rare one sends no others to the reference."""
    for plan in plans_for(jobs):
        launch(CONVERT, flags.device, plan, flags)


def run_on_host(jobs: Iterable[Job], flags: Tensor, advance: Callable[[int], None]) -> None:
    for batch, nbytes in batches(jobs, BATCH_BYTES):
        convert(batch, flags)
        advance(nbytes)
