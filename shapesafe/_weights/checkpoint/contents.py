"""Describes what a checkpoint holds as immutable data, and flattens nested state dicts."""

import bisect
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._runtime.text import printable
from ..errors import MaterializeError

EMPTY: Mapping[Any, Any] = MappingProxyType({})
# A load holds this many files open throughout, and as many again in turns. A Mac allows 256.
MOST_OPEN_FILES = 64

# A pickle can make a dict hold itself, or repeat one so that a small file flattens for ever.
MAX_DEPTH = 64
MAX_KEYS = 2_000_000
MAX_LETTERS = 256 << 20


class DataFile:
    """Holds a file open from its header to its last weight, so that both are of one file.

    One that `takes_turns` is closed between uses, and checked when it is opened again.
    """

    def __init__(self, path: str, takes_turns: bool = False) -> None:
        self.path, self._takes_turns = path, takes_turns
        self.name = printable(path)
        self.stream = open(path, "rb", buffering=0)  # noqa: SIM115 (closed with the checkpoint)
        self._opened = os.fstat(self.stream.fileno())
        self.size = self._opened.st_size
        self._lock = threading.RLock()
        self.close_until_needed()

    def __enter__(self) -> "DataFile":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._takes_turns = False
        self.stream.close()

    def close_until_needed(self) -> None:
        if self._takes_turns:
            self.stream.close()

    def fileno(self) -> int:
        if self._takes_turns:
            with self._lock:
                if self.stream.closed:
                    self.check_unchanged()
                    self.stream = open(self.path, "rb", buffering=0)  # noqa: SIM115
                    self.check_unchanged()
        return self.stream.fileno()

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill `buffer` from `offset`. Returns the bytes read, which are fewer only at the end."""
        with self._lock if self._takes_turns or not hasattr(os, "preadv") else nullcontext():
            was_resting, done = self.stream.closed, 0
            try:
                while done < len(buffer) and (count := self._read_at(buffer[done:], offset + done)):
                    done += count
                return done
            finally:
                if was_resting:
                    self.close_until_needed()

    def _read_at(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.fileno(), [buffer], offset)
        os.lseek(self.fileno(), offset, os.SEEK_SET)
        return self.stream.readinto(buffer) or 0

    def read(self, offset: int, count: int) -> bytearray:
        """Return up to `count` bytes from `offset`."""
        data = bytearray(max(0, min(count, self.size - offset)))
        with memoryview(data) as view:
            done = self.read_into(view, offset)
        del data[done:]
        return data

    def check_unchanged(self) -> None:
        """Refuse a file written to since it was opened: its header may describe other bytes."""
        try:
            now = os.stat(self.path if self.stream.closed else self.stream.fileno())
        except FileNotFoundError:
            now = None
        if now is None or _version(now) != _version(self._opened):
            raise MaterializeError(
                f"{self.name} changed while it was being read. Wait until the program that "
                "writes it has finished, then load it again."
            )

    def is_at_path(self) -> bool:
        """Return True if opening `path` again would give this same file."""
        try:
            return os.path.samestat(os.stat(self.path), self._opened)
        except OSError:
            return False


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class BlockSizes(NamedTuple):
    """Holds what the configs and the other scales say of the block that a scale's value covers."""

    stated: frozenset[tuple[int, int]] = frozenset()  # The (rows, columns) that its configs give.
    evident: frozenset[int] = frozenset()  # The sides that the shapes of other scales show.
    problem: str = ""  # Why a config cannot be read.


class Entry(NamedTuple):
    """Describes one tensor: contiguous bytes at `offset` in `file`, unless another field is set."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    file: DataFile | None = None
    offset: int = 0
    tensor: Tensor | None = None
    block: "BlockSizes | None" = None  # For a scale.
    fetch: Callable[[], Tensor] | None = None  # Reads one that has strides, or is compressed.
    assembly: "Assembly | None" = None

    @classmethod
    def of(cls, tensor: Tensor) -> "Entry":
        """Return the entry for a tensor that is in memory."""
        return cls(tuple(tensor.shape), tensor.dtype, tensor=tensor)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_in_file(self) -> bool:
        """Return True if the tensor's bytes lie in its file, contiguous and uncompressed."""
        return self.file is not None and self.fetch is None

    @property
    def files(self) -> tuple[DataFile, ...]:
        return self.assembly.files if self.assembly else (self.file,) if self.file else ()


class ByteRun(NamedTuple):
    """Says that `length` values of a tensor from `start` are those of `entry` from `first`."""

    start: int
    length: int
    entry: Entry
    first: int
    scale: Entry | None = None


class Assembly(NamedTuple):
    """Describes a tensor made of ranges of others, as stacked experts and saved shards are."""

    runs: Callable[[], list[ByteRun]]  # In order.
    files: tuple[DataFile, ...]
    parts: tuple[tuple[Entry, Entry | None], ...] = ()  # With their scales, if known beforehand.


def runs_of_box(shape: Sequence[int], box: Sequence[tuple[int, int]]) -> tuple[list[int], int]:
    """Return where each run of a box starts, and their length.

    `box` has an (offset, length) for each axis.
    """
    starts, length, stride = [0], 1, 1
    for size, (offset, count) in zip(reversed(shape), reversed(box), strict=True):
        if length == stride:  # Every later axis is whole, so this one extends the run.
            starts, length = [offset * stride], count * stride
        else:
            starts = [i * stride + s for i in range(offset, offset + count) for s in starts]
        stride *= size
    return starts, length


def overlaps(runs: Sequence[ByteRun], starts: Iterable[int], length: int) -> Iterator[ByteRun]:
    """Yield the runs of the tensor that is made of these stretches of another tensor.

    `runs` tile that one, in order.
    """
    edges = [run.start for run in runs]
    for index, start in enumerate(starts):
        at, done = bisect.bisect_right(edges, start) - 1, 0
        while done < length:
            run, skipped = runs[at], start + done - edges[at]
            count = min(run.length - skipped, length - done)
            yield ByteRun(index * length + done, count, run.entry, run.first + skipped, run.scale)
            at, done = at + 1, done + count


class Unreadable:
    """Stands in for a pickled object that only its own class could build."""

    def __init__(self, name: str) -> None:
        self.name = printable(name)


class PackedFormat(NamedTuple):
    """Describes a tensor in a format that has no torch dtype."""

    format: str
    shape: tuple[int, ...]


class Checkpoint(NamedTuple):
    """Lists every key of a source, or of one file of it, with nested dicts as dotted keys."""

    name: str  # What errors call it.
    formats: tuple[str, ...]
    entries: Mapping[str, Entry]
    # Values that are not tensors, such as a module's `_extra_state`.
    extras: Mapping[str, object] = EMPTY
    # Each state dict's `_metadata`, by the prefix of its keys: "" or, say, "state_dict.".
    metadata: Mapping[str, Mapping[str, object]] = EMPTY
    notes: Mapping[str, str] = EMPTY  # The free text in headers.
    packed: Mapping[str, PackedFormat] = EMPTY  # The entries of these keys are raw bytes.
    scales: Mapping[str, str] = EMPTY  # The key of each scaled fp8 weight -> its scale's key.
    files: tuple[DataFile, ...] = ()  # All but the indexes.
    beside: tuple[str, ...] = ()  # The adapters and other models in its folder.
    folders: tuple[str, ...] = ()  # Where its configs would be.


NO_SOURCE = Checkpoint("", (), EMPTY)  # Stands for the checkpoint of a load that has none.


def flatten(
    root: Mapping[Any, object],
    origin: str,
    kind: str,
    adapt: Callable[[str, object], object] = lambda key, value: value,
) -> Checkpoint:
    """Return the values under `root` by dotted key, each after `adapt`. Errors name `origin`."""
    entries: dict[str, Entry] = {}
    extras: dict[str, object] = {}
    versions: dict[str, Mapping[str, object]] = {}
    visited = letters = 0

    def walk(mapping: Mapping[Any, object], prefix: str, depth: int) -> None:
        nonlocal visited, letters
        visited += len(mapping)
        texts = (name for name in mapping if isinstance(name, (str, bytes)))
        letters += len(prefix) * len(mapping) + sum(map(len, texts))
        if depth > MAX_DEPTH or visited > MAX_KEYS or letters > MAX_LETTERS:
            raise MaterializeError(
                f"{origin} nests more than {MAX_DEPTH} dicts or holds more than {MAX_KEYS:,} "
                "keys, or very long ones; a dict may contain itself. Pass the state dict alone."
            )
        metadata = adapt(f"{prefix}._metadata", getattr(mapping, "_metadata", None))
        if isinstance(metadata, Mapping):
            versions[prefix] = metadata
        for name, value in mapping.items():
            key = f"{prefix}{name}"
            if key in entries or key in extras:
                raise MaterializeError(
                    f"{origin} holds '{printable(key)}' twice, once in a nested dict. "
                    "Pass only the dict that you mean."
                )
            if isinstance(value := adapt(key, value), Entry):
                entries[key] = value
            elif isinstance(value, Tensor):
                if value.is_nested or torch.nn.parameter.is_lazy(value):
                    raise MaterializeError(
                        f"'{printable(key)}' in {origin} is a nested or lazy tensor, which has no "
                        "shape. Leave it out, or run a lazy module once before taking its state "
                        "dict."
                    )
                entries[key] = Entry.of(value)
            elif key.endswith("_extra_state"):
                extras[key] = value
            elif isinstance(value, Mapping):
                walk(value, f"{key}.", depth + 1)
            elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
                # torch takes no negative strides, foreign byte order or read-only memory.
                array = np.require(value, value.dtype.newbyteorder("="), ["C", "W", "A"])
                entries[key] = Entry.of(torch.from_numpy(array))
            else:
                extras[key] = value

    walk(root, "", 0)
    return Checkpoint(origin, (kind,), entries, extras, versions)
