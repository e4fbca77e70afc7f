"""The convert kernel's plan: a list of jobs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# The casts that the compiled kernels do, numbered as in formats.h. Others take the reference.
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


class File(Protocol):
    def fileno(self) -> int: ...

    def read_into(self, buffer: memoryview, offset: int) -> int: ...


class Scale(NamedTuple):
    """Contiguous float32 `values`, one for each block of a weight that is `columns` wide."""

    values: Tensor
    columns: int
    block_rows: int
    block_columns: int


@dataclass(slots=True, eq=False)
class Job:
    """Convert `count` values of `dtype`, from byte `offset` of `source`, into `out` from `start`.

    Tensors are contiguous and taken as flat. Only the cpu backend takes a file as `source`.
    """

    source: Tensor | File
    offset: int
    dtype: torch.dtype
    out: Tensor
    start: int
    count: int
    slot: int
    scale: Scale | None = None
    # Where the first value lies in the whole weight, which decides its scale.
    first: int = 0

    @property
    def nbytes(self) -> int:
        """The size of the source's values."""
        return self.count * self.dtype.itemsize

    @property
    def is_copy(self) -> bool:
        return self.scale is None and self.dtype == self.out.dtype

    @property
    def is_compiled(self) -> bool:
        """Whether the C++, CUDA and Triton kernels do this job themselves."""
        return self.is_copy or (self.dtype in FORMATS and self.out.dtype in FORMATS)

    def part(self, skip: int, count: int) -> Job:
        """The job for `count` of the values, after the first `skip`."""
        offset, start = self.offset + skip * self.dtype.itemsize, self.start + skip
        first = self.first + skip
        return Job(
            self.source, offset, self.dtype, self.out, start, count, self.slot, self.scale, first
        )

    def source_values(self) -> Tensor:
        assert isinstance(self.source, Tensor)
        data = _flat(self.source).view(torch.uint8)
        return data[self.offset : self.offset + self.nbytes].view(self.dtype)

    def out_values(self) -> Tensor:
        return _flat(self.out)[self.start : self.start + self.count]


def _flat(tensor: Tensor) -> Tensor:
    # Not view(-1): a lone element keeps whatever stride it had, and then has no view as bytes.
    return tensor.as_strided((tensor.numel(),), (1,))


class ReadError(Exception):
    """A job's file ended early (`code` is 0), or reading it failed with the errno `code`."""

    def __init__(self, slot: int, code: int) -> None:
        super().__init__(slot, code)
        self.slot = slot
        self.code = code
