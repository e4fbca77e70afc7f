"""The containers that `torch.save` writes: a zip archive, or before torch 1.6 a plain stream."""

import io
import struct
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._runtime.text import printable
from ..errors import MaterializeError
from .contents import DataFile, Entry
from .pickled_tensors import BUILDERS, Storage, Stored, storage_for
from .unpickling import MAX_BYTES, Unpickler

_LOCAL_HEADER = struct.Struct("<26xHH")  # A zip record's lengths of name and of padding.
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_USUAL_LEGACY_HEAD = 1 << 20


class Window(io.RawIOBase):
    """A stretch of a file, as a file."""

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
    """A damaged archive or pickle raises any of a dozen classes."""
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
    """One saved value, whose tensors are `Stored`. Make it under `blamed_on_damage`."""

    def __init__(self, window: Window, is_zip: bool) -> None:
        self.window, self.file = window, window.file
        self._storages: dict[str, Storage] = {}
        self._unpickler = Unpickler(BUILDERS, self._note)
        self._offsets: dict[str, int] = {}  # In the file, of each storage that is not compressed.
        self._is_swapped = sys.byteorder != "little"
        self.value = self._open_zip() if is_zip else self._open_legacy()
        self.names = self._unpickler.names

    def entry(self, tensor: Stored) -> Entry:
        start = self._offsets.get(tensor.storage.key)
        if start is None or self._is_swapped or not tensor.is_contiguous():
            return Entry(tensor.shape, tensor.dtype, self.file, fetch=lambda: self.read(tensor))
        return Entry(
            tensor.shape, tensor.dtype, self.file, start + tensor.first * tensor.dtype.itemsize
        )

    def read(self, tensor: Stored) -> Tensor:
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

    def _note(self, identity: Any) -> Any:
        found = storage_for(identity)
        is_storage = type(found) is Storage
        if is_storage and self._storages.setdefault(found.key, found).nbytes != found.nbytes:
            raise ValueError("a storage has two sizes")
        return found

    def _open_zip(self) -> Any:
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

    def _open_legacy(self) -> Any:
        """Five pickles, and then each storage after its length."""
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

    def _legacy_head(self, limit: int) -> tuple[Any, Any, int]:
        stream = io.BytesIO(self.file.read(self.window.start, limit))
        if self._unpickler.load(stream) != _LEGACY_MAGIC:
            raise LookupError("it was not written by torch.save")
        _, _, value, keys = (self._unpickler.load(stream) for _ in range(4))
        return value, keys, stream.tell()

    def _place(self, storage: Storage, at: int) -> None:
        if at + storage.nbytes > self.window.size:
            raise ValueError("it ends inside a tensor")
        self._offsets[storage.key] = self.window.start + at
