"""Lists what a model holds, so that a check can tell what each of its passes left there."""

import collections
import types
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.model_copy import has_storage
from ..._runtime.torch_private.tensor_objects import storage_identity
from .packed import Packed

_UNSEARCHED = (str, bool, type, types.ModuleType, types.FunctionType, types.MethodType)
_TABLES = ("_modules", "_buffers", "_parameters")


def state_of(model: nn.Module) -> dict[str, Any]:
    """Return each tensor and number in the model's modules and their attributes, by path."""
    found: dict[str, Any] = {}
    seen: set[int] = set()

    def search(value: Any, path: str, depth: int) -> None:
        if value is None or isinstance(value, _UNSEARCHED) or id(value) in seen:
            return
        if isinstance(value, (Tensor, int, float)):
            found[path] = value
            return
        seen.add(id(value))
        if isinstance(value, dict):
            for key, item in [*value.items()]:
                if key != "_shapesafe_layers":
                    search(item, path if key in _TABLES else f"{path}.{key}".lstrip("."), depth)
        elif isinstance(value, (list, tuple, collections.deque)):
            for key, item in enumerate(value):
                search(item, f"{path}.{key}", depth)
        elif isinstance(value, nn.Module):
            search(vars(value), path, depth)
        elif depth and isinstance(getattr(value, "__dict__", None), dict):
            search(vars(value), path, depth - 1)

    search(model, "", depth=1)
    return found


def changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Return the values of a copy's state that are not those of the model it was made from."""
    return {path: x for path, x in after.items() if not _is_same(before.get(path), x)}


def _is_same(old: Any, new: Any) -> bool:
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return type(old) is type(new) and (old is new or old == new)
    if type(new) is Packed or (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    if not (has_storage(old) and has_storage(new)):
        return has_storage(old) == has_storage(new)
    return storage_identity(old) == storage_identity(new) or torch.equal(old, new.to(old.device))
