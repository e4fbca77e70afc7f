"""Reads a file from `torch.save`: a zip archive, or before torch 1.6 a plain stream.

Its weights stay on disk.
"""

import io
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._runtime.text import printable
from ..errors import MaterializeError
from .contents import Checkpoint, DataFile, Entry, Unreadable, flatten
from .pickles import (
    BUILDERS,
    MAX_BYTES,
    Inert,
    Storage,
    StoredTensor,
    Unpickler,
    dtype_of,
    storage_for,
)

_LOCAL_HEADER = struct.Struct("<26xHH")  # A zip record's lengths of name and of padding.
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_USUAL_LEGACY_HEAD = 1 << 20

# Beside tensors of every layout, torch's safe loader builds these without being told to.
_TORCH_BUILDS = ("torch.", "collections.", "builtins.", "_codecs.encode")


class Window(io.RawIOBase):
    """Presents a stretch of a file as a whole file."""

    def __init__(self, file: DataFile, start: int, size: int) -> None:
        self.file, self.start, self.size, self._at = file, start, size, 0

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(offset + (0, self._at, self.size)[whence], 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(self.size - self._at, 0)
        data = self.file.read(self.start + self._at, left if size < 0 else min(size, left))
        self._at += len(data)
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer).cast("B")[: max(self.size - self._at, 0)]
        self._at += (done := self.file.read_into(wanted, self.start + self._at))
        return done


@contextmanager
def blamed_on_damage(file: DataFile, kind: str = "torch file") -> Iterator[None]:
    """Turn any of the dozen errors that a damaged archive or pickle raises into one of ours."""
    try:
        yield
    except MaterializeError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or "allocate memory" in str(error)[:300]:
            raise MemoryError(f"Memory ran out while {file.name} was being read.") from error
        file.check_unchanged()
        raise MaterializeError(
            f"{file.name} is a truncated or damaged {kind}, or a pickle of something else "
            f"({printable(error, 120) or type(error).__name__}). Download or save it again."
        ) from error


class Archive:
    """Opens one saved value, whose tensors are `StoredTensor`. Make it under `blamed_on_damage`."""

    def __init__(self, window: Window, is_zip: bool) -> None:
        self.window, self.file = window, window.file
        self._storages: dict[str, Storage] = {}
        self._unpickler = Unpickler(BUILDERS, self._note)
        self._offsets: dict[str, int] = {}  # In the file, of each storage that is not compressed.
        self._is_swapped = sys.byteorder != "little"
        self.value = self._open_zip() if is_zip else self._open_legacy()
        self.names = self._unpickler.names

    def entry(self, tensor: StoredTensor) -> Entry:
        start = self._offsets.get(tensor.storage.key)
        if start is None or self._is_swapped or not tensor.is_contiguous():
            return Entry(tensor.shape, tensor.dtype, self.file, fetch=lambda: self.read(tensor))
        offset = start + tensor.first * tensor.dtype.itemsize
        return Entry(tensor.shape, tensor.dtype, self.file, offset)

    def read(self, tensor: StoredTensor) -> Tensor:
        key, width = tensor.storage.key, tensor.dtype.itemsize
        data = torch.empty(tensor.span * width, dtype=torch.uint8, device="cpu")
        with blamed_on_damage(self.file), memoryview(data.numpy()) as memory:  # type: ignore[arg-type]
            if key in self._offsets:
                done = self.file.read_into(memory, self._offsets[key] + tensor.first * width)
            else:
                with self._zip.open(self._members[f"data/{key}"]) as member:
                    member.seek(tensor.first * width)
                    done = member.readinto(memory)  # type: ignore[attr-defined]
            if done < len(data):
                raise ValueError("it ends inside a tensor")
        if self._is_swapped:
            data.untyped_storage().byteswap(tensor.dtype)
        values = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return values.set_(data.untyped_storage(), 0, tensor.shape, tensor.stride)

    def _note(self, identity: object) -> Any:
        found = storage_for(identity)
        is_storage = type(found) is Storage
        if is_storage and self._storages.setdefault(found.key, found).nbytes != found.nbytes:
            raise ValueError("a storage has two sizes")
        return found

    def _open_zip(self) -> object:
        self._zip = zipfile.ZipFile(self.window)
        self._members = members = {x.filename.partition("/")[2]: x for x in self._zip.infolist()}
        for member in members.values():
            # Torch can be told to write no checksums.
            member.CRC = member.CRC or None  # type: ignore[assignment]
        if "constants.pkl" in members:
            raise MaterializeError(
                f"{self.file.name} is a TorchScript program, which holds code. If you trust it, "
                "pass torch.jit.load(path).state_dict() instead."
            )
        if "data.pkl" not in members:
            raise MaterializeError(
                f"{self.file.name} is a zip archive, but not one from torch.save (NumPy's .npz and "
                "Keras files are zips too). Unpack or convert it first."
            )
        if "byteorder" in members:
            self._is_swapped = self._member("byteorder", 6) != sys.byteorder.encode()
        value = self._unpickler.load(io.BytesIO(self._member("data.pkl", MAX_BYTES)))
        for key, storage in self._storages.items():
            member = members[f"data/{key}"]
            if member.file_size != storage.nbytes:
                raise ValueError(f"no record holds a storage's {storage.nbytes} bytes")
            if member.compress_type == zipfile.ZIP_STORED:
                self.window.seek(member.header_offset)
                lengths = _LOCAL_HEADER.unpack(self.window.read(_LOCAL_HEADER.size))
                self._place(storage, self.window.tell() + sum(lengths))
        return value

    def _member(self, name: str, limit: int) -> bytes:
        if (size := self._members[name].file_size) > limit:
            raise ValueError(f"its {name} is over {limit:,} bytes")
        with self._zip.open(self._members[name]) as member:
            return member.read(size)

    def _open_legacy(self) -> object:
        """Read the format before torch 1.6: five pickles, then each storage after its length."""
        try:
            value, keys, at = self._legacy_head(_USUAL_LEGACY_HEAD)
        except ValueError:
            value, keys, at = self._legacy_head(MAX_BYTES)
        if type(keys) is not list or sorted(map(str.__str__, keys)) != sorted(self._storages):
            raise ValueError("its list of storages is not that of its tensors")
        for storage in map(self._storages.__getitem__, keys):
            count = int.from_bytes(self.file.read(self.window.start + at, 8), "little")
            if count * storage.dtype.itemsize != storage.nbytes:
                raise ValueError(f"no record holds a storage's {storage.nbytes} bytes")
            self._place(storage, at + 8)
            at += 8 + storage.nbytes
        return value

    def _legacy_head(self, limit: int) -> tuple[object, object, int]:
        stream = io.BytesIO(self.file.read(self.window.start, limit))
        if self._unpickler.load(stream) != _LEGACY_MAGIC:
            raise LookupError("it was not written by torch.save")
        _, _, value, keys = (self._unpickler.load(stream) for _ in range(4))
        return value, keys, stream.tell()

    def _place(self, storage: Storage, at: int) -> None:
        if at + storage.nbytes > self.window.size:
            raise ValueError("it ends inside a tensor")
        self._offsets[storage.key] = self.window.start + at


def read_torch(file: DataFile, is_zip: bool) -> Checkpoint:
    """Return the entries of a file from `torch.save`, without reading its weights."""
    kind = "torch" if is_zip else "torch (legacy)"
    with blamed_on_damage(file):
        archive = Archive(Window(file, 0, file.size), is_zip)
        reader = PickleAdapter(archive)
        root = _by_name(file, reader.adapt("", archive.value))
        found = flatten(root, file.name, kind, reader.adapt)
        if reader.needs_torch() and (value := _load_by_torch(archive)) is not None:
            return flatten(_by_name(file, value), file.name, kind)
        return found


def _by_name(file: DataFile, value: Any) -> Mapping[Any, object]:
    if type(value) in (list, tuple):
        return dict(enumerate(value))
    if isinstance(value, Unreadable):
        return {"": value}
    if isinstance(value, Mapping):
        return value
    kind = "Tensor" if hasattr(value, "shape") else type(value).__name__
    raise MaterializeError(
        f"{file.name} holds one {kind}, not a state dict. Give it a name: "
        "pass {'its.key': torch.load(path)}."
    )


class PickleAdapter:
    """Turns what a pickle held into what a checkpoint holds. No stand-in gets through."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._made: dict[int, object] = {}
        self._room = 2 * archive.window.size + (64 << 20)  # For the tensors in extra state.
        self._unreadable: list[tuple[str, Inert]] = []

    def adapt(self, key: str, value: object) -> object:
        if type(value) is StoredTensor:
            return self._archive.entry(value)
        if key.endswith(("_extra_state", "._metadata")):
            try:
                return self._real(value)
            except _NotData as error:
                value = error.args[0]
        elif type(value) is not Inert:
            return value
        elif (mapping := _as_mapping(value)) is not None:
            return mapping
        self._unreadable.append((key, value))
        return Unreadable(value.name)

    def _real(self, value: object) -> object:
        if id(value) not in self._made:
            self._made[id(value)] = self._new(value)
        return self._made[id(value)]

    def _new(self, value: Any) -> object:
        kind = type(value)
        if kind is StoredTensor:
            self._room -= value.span * value.dtype.itemsize
            if self._room < 0:
                raise ValueError("its extra state is much larger than the file")
            return self._archive.read(value)
        if kind in (dict, OrderedDict):
            return kind((self._real(k), self._real(v)) for k, v in value.items())
        if kind in (list, tuple, set):
            return kind(map(self._real, value))
        if kind in (str, bytes, bytearray, int, float, bool, type(None), torch.Size):
            return value
        if (dtype := dtype_of(value)) is None:
            raise _NotData(value if kind is Inert else Inert("a bare storage"))
        return dtype

    def needs_torch(self) -> bool:
        """Return True if something of use was left out, and `torch.load` may build it all."""
        allowed = dict(map(_named, torch.serialization.get_safe_globals()))

        def is_of_use(key: str, value: Inert) -> bool:
            kind = allowed.get(value.name)
            is_mapping = isinstance(kind, type) and issubclass(kind, Mapping)
            is_array = "._rebuild" in value.name or value.name.endswith("._reconstruct")
            return is_array or is_mapping or key.endswith("_extra_state")

        return any(is_of_use(*each) for each in self._unreadable) and all(
            name in allowed or name.startswith(_TORCH_BUILDS) for name in self._archive.names
        )


class _NotData(Exception):
    """Signals a value that is not plain data. Its argument is the stand-in that was met."""


def _named(allowed: Any) -> tuple[str, object]:
    if isinstance(allowed, tuple):
        return allowed[1], allowed[0]
    return f"{allowed.__module__}.{allowed.__qualname__}", allowed


def _as_mapping(value: Inert) -> Mapping[object, object] | None:
    """Return the items of a pickled kind of dict, or one level of a module's state dict."""
    state = value.state if type(value.state) is dict else {}
    tables = [state.get(name) for name in ("_parameters", "_buffers", "_modules")]
    if not all(isinstance(table, dict) for table in tables):
        return value.items
    unsaved = state.get("_non_persistent_buffers_set")
    unsaved = unsaved if type(unsaved) is set else ()
    pairs = (pair for table in tables for pair in table.items())  # type: ignore[union-attr]
    return {name: x for name, x in pairs if x is not None and name not in unsaved}


def _load_by_torch(archive: Archive) -> object:
    """Load the file with torch's safe loader, or return None if that refuses.

    It builds sparse tensors and the like, and the classes that the user has allowed.
    """
    archive.window.seek(0)
    stream = io.BufferedReader(archive.window)
    try:
        return torch.load(stream, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        return None
    finally:
        stream.detach()
