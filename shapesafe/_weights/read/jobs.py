"""Checks the request for one tensor, and turns it into jobs for the convert kernel."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._kernels.convert import CONVERT
from ..._kernels.convert.plan import BlockScale, Job, batches, plans_for
from ..._runtime.launch import launch
from ..._runtime.tensors import describe
from ..._runtime.text import printable
from ..._runtime.torch_private.tensor_objects import is_wrapper
from ..._runtime.torch_private.tracing import is_zero_tensor
from ..checkpoint.contents import MOST_OPEN_FILES, DataFile, Entry, overlaps, runs_of_box
from ..checkpoint.quantisation import scale_layout
from ..errors import MaterializeError

# (offset, length) on every axis. It may be empty.
Region = tuple[tuple[int, int], ...]

# Between batches Python sees Ctrl-C and moves the progress bar, and the threads wait for the
# slowest of them.
BATCH_BYTES = 256 << 20
# Jobs that are freed this soon never reach the garbage collector's oldest generation.
BATCH_JOBS = 2048

Scales = Mapping[tuple[int, int], BlockScale]  # By the ids of a weight's entry and of its scale's.


class Request(NamedTuple):
    """Asks for a tensor made from `entry`, or from one region of it. Errors call it `name`."""

    name: str
    entry: Entry
    dtype: torch.dtype
    # Multiplied in, in float32. It is the whole tensor's scale, even with a region.
    scale: Entry | None = None
    region: Region | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape if self.region is None else tuple(n for _, n in self.region)

    def runs(self) -> tuple[list[int], int]:
        """Return the flat index in the entry at which each run starts, and a run's length."""
        shape = self.entry.shape
        return runs_of_box(shape, self.region or [(0, size) for size in shape])


def with_parts(requests: Sequence[Request]) -> Iterator[Request]:
    """Yield each request, and one for each of its parts that is known before it is read."""
    for request in requests:
        yield request
        if (assembly := request.entry.assembly) is not None:
            for entry, scale in assembly.parts:
                yield Request(request.name, entry, request.dtype, scale)


def check_request(request: Request) -> None:
    """Refuse a request that no amount of reading could satisfy."""
    _, entry, dtype, scale, region = request
    if entry.dtype.is_complex and not dtype.is_complex:
        problem = f"is complex, and {dtype} would drop its imaginary part"
    elif scale is not None and not dtype.is_floating_point:
        problem = f"has a scale, so it cannot become {dtype}. Load it as a float"
    else:
        problem = "" if entry.tensor is None else _why_no_values(entry.tensor)
    if problem:
        raise MaterializeError(f"'{printable(request.name)}' {problem}.")
    if region is not None and not _lies_in(entry.shape, region):
        raise ValueError(
            f"The region {region} is not an (offset, length) inside each axis of "
            f"'{printable(request.name)}', whose shape is {entry.shape}."
        )


def _why_no_values(tensor: Tensor) -> str:
    if tensor.is_meta:
        return "is a meta tensor in the source, so it has no values. Save a model that has some"
    if tensor.is_quantized:
        return "is a quantised tensor. Call dequantize() on it first"
    if is_wrapper(tensor):
        return (
            f"is a {type(tensor).__name__}, which holds no values of its own. Make it an ordinary "
            "tensor first, as full_tensor() or dequantize() does"
        )
    try:
        if tensor.layout is torch.strided:
            describe([tensor.as_subclass(Tensor)])
    except RuntimeError:
        return (
            "has no values: its storage has been freed or shrunk, as FSDP does between passes. "
            "Use it while it is whole, or clone it first"
        )
    return ""


def _lies_in(shape: tuple[int, ...], region: Region) -> bool:
    # An empty shard may start anywhere: the last rank's often starts past the end.
    return len(region) == len(shape) and all(
        length == 0 or 0 <= offset < offset + length <= size
        for (offset, length), size in zip(region, shape, strict=True)
    )


def make_scale(request: Request, values: Tensor) -> BlockScale:
    """Return the kernel's form of a request's scale, from its float32 `values`."""
    name, entry, _, scale, _ = request
    assert scale is not None
    rows, columns, block_rows, block_columns = scale_layout(name, entry, scale)
    if rows % block_rows and len(entry.shape) > 2:
        # The kernel sees one tall matrix, where a short block may only come last.
        values = values.view(-1, -(-rows // block_rows), -(-columns // block_columns))
        values = values.repeat_interleave(block_rows, -2)[..., :rows, :].contiguous()
        block_rows = 1
    return BlockScale(values, columns, block_rows, block_columns)


def jobs_for(request: Request, out: Tensor, tag: int, scales: Scales) -> list[Job]:
    """Return the jobs that fill `out`."""
    entry, length = request.entry, out.numel()
    if not length:
        return []
    scale = scales.get((id(entry), id(request.scale))) if scales else None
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
    request: Request, out: Tensor, tag: int, whole_scale: BlockScale | None, scales: Scales
) -> Iterator[Job]:
    assert request.entry.assembly is not None
    starts, stretch = request.runs()
    sources: dict[int, Tensor | DataFile] = {}
    for start, length, entry, first, scale in overlaps(
        request.entry.assembly.runs(), starts, stretch
    ):
        if id(entry) not in sources:
            sources[id(entry)] = _source_of(entry)
        offset = entry.offset + first * entry.dtype.itemsize
        if whole_scale is not None:
            first = starts[start // stretch] + start % stretch
        own = whole_scale or scales.get((id(entry), id(scale)))
        yield Job(sources[id(entry)], offset, entry.dtype, out, start, length, tag, own, first)


def _source_of(entry: Entry) -> Tensor | DataFile:
    """Return the file that has the entry's bytes, or else its values in contiguous memory."""
    tensor = entry.tensor if entry.fetch is None else entry.fetch()
    if tensor is None:
        assert entry.file is not None
        return entry.file
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if is_zero_tensor(tensor):
        tensor = tensor.clone()
    return tensor.as_subclass(Tensor).resolve_conj().resolve_neg().contiguous()


def by_few_files(jobs: Iterable[Job]) -> Iterator[Iterator[Job]]:
    """Yield the jobs in groups. After each, close the files that are open only at need."""
    opened: set[DataFile] = set()
    number = 0

    def group_of(job: Job) -> int:
        nonlocal number
        if isinstance(job.source, DataFile) and job.source not in opened:
            opened.add(job.source)
            number += len(opened) % MOST_OPEN_FILES == 0
        return number

    for _, group in itertools.groupby(jobs, group_of):
        yield group
        if len(opened) >= MOST_OPEN_FILES:
            while opened:
                opened.pop().close_until_needed()


def convert(jobs: Iterable[Job], flags: Tensor) -> None:
    """Launch each kind of job by itself, so that a rare one sends no others to the reference."""
    for plan in plans_for(jobs):
        launch(CONVERT, flags.device, plan, flags)


def run_on_host(jobs: Iterable[Job], flags: Tensor, advance: Callable[[int], None]) -> None:
    """Run jobs whose outputs are on the CPU, in batches, and report each batch's bytes."""
    jobs = iter(jobs)
    for first in jobs:
        some_jobs = itertools.chain([first], itertools.islice(jobs, BATCH_JOBS - 1))
        for batch, nbytes in batches(some_jobs, BATCH_BYTES):
            convert(batch, flags)
            advance(nbytes)
