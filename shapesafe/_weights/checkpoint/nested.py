"""Flattens a state dict, or the dict that a trainer wrapped round it, to dotted keys."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._runtime.text import printable
from ..errors import MaterializeError
from .contents import Checkpoint, Entry

# A pickle can make a dict hold itself, or repeat one so that a small file flattens for ever.
MAX_DEPTH = 64
MAX_KEYS = 2_000_000
MAX_LETTERS = 256 << 20


def flatten(
    root: Mapping[Any, Any],
    origin: str,
    kind: str,
    adapt: Callable[[str, Any], Any] = lambda key, value: value,
) -> Checkpoint:
    """The tensors and other values under `root`, each after `adapt`. `origin` is for errors."""
    entries: dict[str, Entry] = {}
    extras: dict[str, Any] = {}
    versions: dict[str, Mapping[str, Any]] = {}
    visited = letters = 0

    def walk(mapping: Mapping[Any, Any], prefix: str, depth: int) -> None:
        nonlocal visited, letters
        visited += len(mapping)
        letters += sum(
            len(prefix) + len(name) for name in mapping if isinstance(name, (str, bytes))
        )
        if (
            depth > MAX_DEPTH
            or visited > MAX_KEYS
            or letters + len(prefix) * len(mapping) > MAX_LETTERS
        ):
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
                entries[key] = _entry(value, key, origin)
            elif key.endswith("_extra_state"):
                extras[key] = value
            elif isinstance(value, Mapping):
                walk(value, f"{key}.", depth + 1)
            elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
                entries[key] = Entry.of(_from_array(value))
            else:
                extras[key] = value

    walk(root, "", 0)
    return Checkpoint(origin, (kind,), entries, extras, versions)


def _entry(tensor: Tensor, key: str, origin: str) -> Entry:
    if tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
        raise MaterializeError(
            f"'{printable(key)}' in {origin} is a nested or lazy tensor, which has no shape. "
            "Leave it out, or run a lazy module once before taking its state dict."
        )
    return Entry.of(tensor)


def _from_array(array: np.ndarray[Any, Any]) -> Tensor:
    # torch takes no negative strides, foreign byte order or read-only memory.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W", "A"]))
