"""Gathers jobs of one kind into a plan for the convert kernel."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# The formats that the compiled kernels cast among, numbered as in formats.h.
BYTES = 0
FORMATS = {
    torch.float32: 1,
    torch.float16: 2,
    torch.bfloat16: 3,
    torch.float8_e4m3fn: 4,
    torch.float8_e5m2: 5,
}
# The integer type that carries the bits of a value of each width.
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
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
# Jobs are cut, and placed in a buffer, at multiples of this, which keeps GPU accesses whole.
ALIGNMENT = 16

# What a job does. A rare cast is from or to a dtype outside FORMATS.
COPY, CAST, RARE_CAST = "copy", "cast", "rare cast"
# Where its source lies, seen from its output.
FILE, SAME_DEVICE, OTHER_DEVICE = "file", "same device", "other device"


class File(Protocol):
    def fileno(self) -> int: ...

    def read_into(self, buffer: memoryview, offset: int) -> int: ...


class ReadError(Exception):
    """Reports a failed read. Its `args` are the job's tag and the errno: 0 if the file ended."""


class BlockScale(NamedTuple):
    """Holds a contiguous float32 value for each block of a weight that is `columns` wide."""

    values: Tensor
    columns: int
    block_rows: int
    block_columns: int


class Job(NamedTuple):
    """Converts `length` values of `dtype`, at byte `offset` of `source`, into `out` at `start`.

    Tensors are contiguous and taken as flat. Only an `out` on the CPU may have a file as `source`.
    """

    source: Tensor | File
    offset: int
    dtype: torch.dtype
    out: Tensor
    start: int
    length: int
    tag: int  # The job's place among the flags.
    scale: BlockScale | None = None
    first: int = 0  # Where the first value lies in the whole weight, which decides its scale.

    @property
    def nbytes(self) -> int:
        """Return the size of the source's values, in bytes."""
        return self.length * self.dtype.itemsize

    def part(self, skip: int, length: int) -> "Job":
        """Return the job for `length` of the values, after the first `skip`."""
        offset, start = self.offset + skip * self.dtype.itemsize, self.start + skip
        return self._replace(offset=offset, start=start, length=length, first=self.first + skip)

    def source_values(self) -> Tensor:
        assert isinstance(self.source, Tensor)
        data = _flat(self.source).view(torch.uint8)
        return data[self.offset : self.offset + self.nbytes].view(self.dtype)

    def out_values(self) -> Tensor:
        return _flat(self.out)[self.start : self.start + self.length]


def _flat(tensor: Tensor) -> Tensor:
    # Not view(-1): a lone element keeps whatever stride it had, and then has no view as bytes.
    return tensor.as_strided((tensor.numel(),), (1,))


class ConvertPlan(NamedTuple):
    """Lists jobs that are alike in what decides which backend can do them."""

    work: str
    location: str
    jobs: list[Job]


def plans_for(jobs: Iterable[Job]) -> list[ConvertPlan]:
    """Return one plan for each kind of job, with its jobs in their order."""
    kinds = defaultdict(list)
    for job in jobs:
        source, dtype = job.source, job.out.dtype
        if job.scale is None and job.dtype == dtype:
            work = COPY
        else:
            work = CAST if job.dtype in FORMATS and dtype in FORMATS else RARE_CAST
        if isinstance(source, Tensor):
            location = SAME_DEVICE if source.device == job.out.device else OTHER_DEVICE
        else:
            location = FILE
        kinds[work, location].append(job)
    return [ConvertPlan(*kind, group) for kind, group in kinds.items()]


def batches(jobs: Iterable[Job], capacity: int) -> Iterator[tuple[list[Job], int]]:
    """Yield lists of jobs whose aligned sources fit in `capacity` bytes, and the bytes used."""
    batch: list[Job] = []
    used = 0
    for job in jobs:
        width = job.dtype.itemsize
        while used + job.length * width > capacity:
            length = (capacity - used) // (width * ALIGNMENT) * ALIGNMENT
            if length:
                batch.append(job.part(0, length))
                job = job.part(length, job.length - length)
            yield batch, used + length * width
            batch, used = [], 0
        batch.append(job)
        used += aligned(job.length * width)
    if batch:
        yield batch, used


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
