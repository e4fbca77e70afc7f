"""What a checkpoint holds, as immutable data."""

import math
import os
import threading
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import MaterializeError
from .text import printable

EMPTY: Mapping[Any, Any] = MappingProxyType({})


class DataFile:
    """A file held open from its header to its last weight, so that both are of one file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = printable(path)
        self.stream = open(path, "rb", buffering=0)  # noqa: SIM115 (closed with the checkpoint)
        self._opened = os.fstat(self.fileno())
        self.size = self._opened.st_size
        self._position_lock = threading.Lock()

    def fileno(self) -> int:
        return self.stream.fileno()

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill `buffer` from `offset`. Returns the bytes read, which are fewer only at the end."""
        done = 0
        while done < len(buffer):
            if hasattr(os, "preadv"):
                count = os.preadv(self.fileno(), [buffer[done:]], offset + done)
            else:
                with self._position_lock:
                    self.stream.seek(offset + done)
                    count = self.stream.readinto(buffer[done:]) or 0
            if count == 0:
                break
            done += count
        return done

    def read(self, offset: int, count: int) -> bytearray:
        """Up to `count` bytes from `offset`."""
        data = bytearray(max(0, min(count, self.size - offset)))
        with memoryview(data) as view:
            done = self.read_into(view, offset)
        del data[done:]
        return data

    def check_unchanged(self) -> None:
        """Refuse a file written to since it was opened: its header may describe other bytes."""
        now = os.fstat(self.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.size, self._opened.st_mtime_ns):
            raise MaterializeError(
                f"{self.name} changed while it was being read. Wait until the program that "
                "writes it has finished, then load it again."
            )

    def is_at_path(self) -> bool:
        """Whether opening `path` again would give this same file."""
        try:
            return os.path.samestat(os.stat(self.path), self._opened)
        except OSError:
            return False


class Entry(NamedTuple):
    """One tensor: its contiguous bytes at `offset` in `file`, or else `tensor` in memory."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    file: DataFile | None = None
    offset: int = 0
    tensor: Tensor | None = None
    # For a scale: the (rows, columns) that one of its values covers, if a config says so.
    block: tuple[int, int] | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> "Entry":
        """The entry for a tensor that is in memory."""
        return cls(tuple(tensor.shape), tensor.dtype, tensor=tensor)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Packed(NamedTuple):
    """A tensor in a format that has no torch dtype."""

    format: str
    shape: tuple[int, ...]


class Checkpoint(NamedTuple):
    """Every key of a source, or of one file of it. Nested dicts are flattened to dotted keys."""

    name: str  # What errors call it.
    formats: tuple[str, ...]
    entries: Mapping[str, Entry]
    # Values that are not tensors, such as a module's `_extra_state`.
    extras: Mapping[str, Any] = EMPTY
    # Each state dict's `_metadata`, by the prefix of its keys: "" or, say, "state_dict.".
    metadata: Mapping[str, Mapping[str, Any]] = EMPTY
    notes: Mapping[str, str] = EMPTY  # The free text in headers.
    packed: Mapping[str, Packed] = EMPTY  # The entries of these keys are raw bytes.
    scales: Mapping[str, str] = EMPTY  # The key of each scaled fp8 weight -> its scale's key.
    files: tuple[DataFile, ...] = ()
