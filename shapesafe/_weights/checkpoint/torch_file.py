"""Reads a file from `torch.save` as a checkpoint. Its weights stay on disk."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import MaterializeError
from .archives import Archive, Window, blamed_on_damage
from .contents import Checkpoint, DataFile, Unreadable
from .nested import flatten
from .pickled_tensors import Stored, dtype_of
from .unpickling import Inert

# Beside tensors of every layout, torch's safe loader builds these without being told to.
_TORCH_BUILDS = ("torch.", "collections.", "builtins.", "_codecs.encode")


def read_torch(file: DataFile, is_zip: bool) -> Checkpoint:
    with blamed_on_damage(file):
        archive = Archive(Window(file, 0, file.size), is_zip)
        reader = Contents(archive)
        found = _flattened(file, reader.adapt("", archive.value), reader.adapt)
        if reader.needs_torch() and (value := _load_by_torch(archive)) is not None:
            found = _flattened(file, value, lambda key, value: value)
    return found._replace(formats=("torch" if is_zip else "torch (legacy)",))


def _flattened(file: DataFile, value: Any, adapt: Any) -> Checkpoint:
    if type(value) in (list, tuple):
        value = dict(enumerate(value))
    if isinstance(value, Unreadable):
        value = {"": value}
    if not isinstance(value, Mapping):
        kind = "Tensor" if hasattr(value, "shape") else type(value).__name__
        raise MaterializeError(
            f"{file.name} holds one {kind}, not a state dict. Give it a name: "
            "pass {'its.key': torch.load(path)}."
        )
    return flatten(value, file.name, "torch", adapt)


class Contents:
    """Turns what a pickle held into what a checkpoint holds. No stand-in gets through."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._made: dict[int, Any] = {}
        self._room = 2 * archive.window.size + (64 << 20)  # For the tensors in extra state.
        self._unreadable: list[tuple[str, Inert]] = []

    def adapt(self, key: str, value: Any) -> Any:
        if type(value) is Stored:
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

    def _real(self, value: Any) -> Any:
        if id(value) not in self._made:
            self._made[id(value)] = self._new(value)
        return self._made[id(value)]

    def _new(self, value: Any) -> Any:
        kind = type(value)
        if kind is Stored:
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
        """Whether something of use was left out, and `torch.load` is allowed to build it all."""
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
    """Its argument is the stand-in that was met."""


def _named(allowed: Any) -> tuple[str, Any]:
    if isinstance(allowed, tuple):
        return allowed[1], allowed[0]
    return f"{allowed.__module__}.{allowed.__qualname__}", allowed


def _as_mapping(value: Inert) -> Mapping[Any, Any] | None:
    """The items of a kind of dict, or one level of a module's state dict."""
    state = value.state if type(value.state) is dict else {}
    tables = [state.get(name) for name in ("_parameters", "_buffers", "_modules")]
    if not all(isinstance(table, dict) for table in tables):
        return value.items
    unsaved = state.get("_non_persistent_buffers_set")
    unsaved = unsaved if type(unsaved) is set else ()
    pairs = (pair for table in tables for pair in table.items())  # type: ignore[union-attr]
    return {name: x for name, x in pairs if x is not None and name not in unsaved}


def _load_by_torch(archive: Archive) -> Any:
    """For sparse tensors and the like, and the classes that the user has allowed.

    None if refused.
    """
    archive.window.seek(0)
    stream = io.BufferedReader(archive.window)
    try:
        return torch.load(stream, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        return None
    finally:
        stream.detach()
