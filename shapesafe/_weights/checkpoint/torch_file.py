"""Reads a file from `torch.save`, always with `weights_only=True`."""

import copy
import io
import pickle
import re
import struct
import sys
import zipfile
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import MaterializeError
from .contents import Checkpoint, DataFile, Entry
from .nested import flatten
from .text import printable

_LOCAL_HEADER = struct.Struct("<26xHH")  # a zip record's lengths of name and of padding


def read_torch_zip(file: DataFile) -> Checkpoint:
    """The entries of a zip-format file. Its weights stay on disk where their place is certain."""
    records = _storage_records(file)
    # torch.load maps by path alone, and hands a path with this ending to another library.
    mappable = file.is_at_path() and not file.path.endswith(".safetensors")
    found = _locate(file, records) if records is not None and mappable else None
    return found or _load_whole(file)


def read_torch_legacy(file: DataFile) -> Checkpoint:
    """The entries of a file from before torch 1.6, which has no header and is read whole."""
    return _load(file, map_location="cpu")._replace(formats=("torch (legacy)",))


def _load_whole(file: DataFile) -> Checkpoint:
    """Torch 2.6 trusts the pickle's sizes, and would read past the end of a shorter record."""
    with zipfile.ZipFile(file.stream) as archive:
        sizes = Counter(
            info.file_size
            for info in archive.infolist()
            if info.filename.partition("/")[2].startswith("data/")
        )

    def check(storage: Any, location: str) -> Any:
        size = storage.nbytes()
        sizes[size] -= 1
        if size and sizes[size] < 0:
            raise ValueError(f"no record holds a storage's {size} bytes")
        return storage

    return _load(file, map_location=check)


def _storage_records(file: DataFile) -> list[tuple[int, int]] | None:
    """The (offset, size) of each storage, or None if its bytes are not the tensor's as they are."""
    try:
        with zipfile.ZipFile(file.stream) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            _check_is_state_archive(file, members)
            if "byteorder" in members:
                with archive.open(members["byteorder"]) as order:
                    if order.read(16) != sys.byteorder.encode():
                        return None
        records = []
        for name, info in members.items():
            if name.startswith("data/") and info.file_size:
                if info.compress_type != zipfile.ZIP_STORED:
                    return None
                lengths = _LOCAL_HEADER.unpack(file.read(info.header_offset, _LOCAL_HEADER.size))
                start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
                records.append((start, info.file_size))
        return sorted(records)
    except (MaterializeError, MemoryError):
        raise
    except Exception as error:  # zipfile answers damage with half a dozen unrelated classes
        raise MaterializeError(
            f"{file.name} is a truncated or damaged torch file ({printable(error)}). "
            "Download or copy it again."
        ) from error


def _check_is_state_archive(file: DataFile, members: Mapping[str, object]) -> None:
    if "constants.pkl" in members:
        raise MaterializeError(
            f"{file.name} is a TorchScript program, which holds code. If you trust it, pass "
            "torch.jit.load(path).state_dict() instead."
        )
    if "data.pkl" not in members:
        raise MaterializeError(
            f"{file.name} is a zip archive, but not one from torch.save (NumPy's .npz and Keras "
            "files are zips too). Unpack or convert it first."
        )


def _locate(file: DataFile, records: list[tuple[int, int]]) -> Checkpoint | None:
    """Map the file, touching no weight, and turn each tensor's address into a file offset."""
    mapped: set[tuple[int, int]] = set()

    def note(storage: Any, location: str) -> Any:
        if storage.nbytes():
            mapped.add((storage.data_ptr(), storage.nbytes()))
        return storage

    found = _load(file, map_location=note, mmap=True)
    base = min(mapped)[0] - records[0][0] if mapped and records else 0
    # A mapped load trusts the pickle's sizes. Any that the archive disputes get a checked load.
    if sorted((address - base, size) for address, size in mapped) != records:
        return None
    entries, extras = dict(found.entries), dict(found.extras)
    for key, entry in entries.items():
        tensor = entry.tensor
        if tensor is not None and _is_stored_as_is(tensor):
            storage = tensor.untyped_storage()
            if (storage.data_ptr(), storage.nbytes()) in mapped:
                entries[key] = Entry(entry.shape, entry.dtype, file, tensor.data_ptr() - base)
    for key, value in extras.items():
        if key.endswith("_extra_state"):  # A module keeps it, so it may not stay mapped.
            extras[key] = copy.deepcopy(value)
    return found._replace(entries=entries, extras=extras)


def _is_stored_as_is(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.is_cpu
        and tensor.numel() > 0
        and tensor.is_contiguous()
        and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def _load(file: DataFile, map_location: Any, mmap: bool = False) -> Checkpoint:
    file.stream.seek(0)
    buffered = io.BufferedReader(file.stream)
    try:
        value = torch.load(
            file.path if mmap else buffered, map_location, weights_only=True, mmap=mmap
        )
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a damaged pickle raises whatever its next opcode trips over
        raise MaterializeError(_explain(file, error, buffered.tell())) from error
    finally:
        buffered.detach()
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        raise MaterializeError(
            f"{file.name} holds one {type(value).__name__}, not a state dict. Give it a name: "
            "pass {'its.key': torch.load(path)}."
        )
    return flatten(value, file.name, "torch")


def _explain(file: DataFile, error: Exception, stopped_at: int) -> str:
    needed = re.search(r"GLOBAL (\S+)", str(error))
    # A legacy file that is cut inside a name seems to ask for an unknown one.
    is_cut = stopped_at >= file.size and file.read(0, 2) != b"PK"
    if isinstance(error, pickle.UnpicklingError) and needed and not is_cut:
        return (
            f"{file.name} is a pickle that would run {printable(needed[1])}, and nothing in a "
            "checkpoint is executed. If you trust the file, allow that name with "
            "torch.serialization.add_safe_globals, or load it yourself and pass its state dict."
        )
    # Torch wraps the unpickler's reason in advice to turn weights_only off.
    reason = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    if reason == f"Unsupported operand {pickle.FRAME[0]}":
        return (
            f"{file.name} is a pickle of protocol 4 or later, which torch cannot read without "
            "running its code. If you trust the file, load it yourself and pass its state dict."
        )
    reason = printable(reason, 120) or type(error).__name__
    return (
        f"{file.name} is a truncated or damaged torch file, or a pickle of something else "
        f"({reason}). Download or save it again."
    )
