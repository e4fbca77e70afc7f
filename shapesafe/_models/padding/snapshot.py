"""Remembers the state of a model and its arguments, tells what a pass changed, and restores it."""

import collections
import random
import types
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ..._runtime.torch_private.tensor_objects import storage_identity

# Batch norm's kernels change their statistics without saying so, so small tensors are copied at
# once.
_SMALL = 1 << 16
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


def has_storage(x: Any) -> bool:
    return (
        type(x) in (Tensor, nn.Parameter)
        and x.layout == torch.strided
        and not (x.is_nested or x.is_meta)
    )


class Snapshot:
    """It follows modules and containers, and other objects to a depth: they may lead anywhere."""

    def __init__(self, root: Any, depth: int) -> None:
        self._containers: list[tuple[str, Any, Any]] = []  # Each with its path and its copy.
        self._tensors: list[tuple[str, Tensor, Tensor]] = []  # Each with its path and an alias.
        self._aliases: dict[int, list[Tensor]] = {}  # By storage: those not yet copied.
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._seen: set[int] = set()
        self._add(root, "", depth)

    def before_writing(self, x: Tensor) -> None:
        for alias in self._aliases.pop(storage_identity(x), ()):
            self._copies[id(alias)] = alias, alias.clone()

    def changes(self) -> dict[str, Any]:
        """By path, each value that is not what it was."""
        found: dict[str, Any] = {}
        for path, container, was in self._containers:
            pairs = container.items() if isinstance(container, dict) else enumerate(container)
            before = was if isinstance(was, dict) else dict(enumerate(was))
            found |= {
                _joined(path, k): v for k, v in list(pairs) if k not in before or before[k] is not v
            }
        return found | {path: x for path, x, alias in self._tensors if self._differs(x, alias)}

    def restore(self) -> None:
        for generator, state in self._generators:
            generator.set_state(state)
        for _, container, was in self._containers:
            if isinstance(container, dict):  # It is never empty, since another thread may read it.
                for key in container.keys() - was.keys():
                    del container[key]
                container.update({k: v for k, v in was.items() if container.get(k, self) is not v})
            elif list(map(id, container)) != list(map(id, was)):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(was)
        for _, x, alias in self._tensors:
            if self._differs(x, alias):
                if id(alias) in self._copies:
                    alias.copy_(self._copies[id(alias)][1])
                x.data = alias

    def _differs(self, x: Tensor, alias: Tensor) -> bool:
        if storage_identity(x) != storage_identity(alias) or x.shape != alias.shape:
            return True
        copied = self._copies.get(id(alias))
        return copied is not None and not torch.equal(*copied)

    def _add(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, (str, int, float, *_CODE)) or value is None or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if has_storage(value):
                self._add_tensor(value, path)
        elif isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
        elif isinstance(value, dict):
            self._containers.append((path, value, was := dict(value)))
            for key, item in was.items():
                if key != "_shapesafe_layers":
                    self._add(item, _joined(path, key), depth)
        elif isinstance(value, (list, tuple, set, collections.deque)):
            items = list(value)
            if not isinstance(value, tuple):
                self._containers.append((path, value, items))
            for key, item in enumerate(items):
                self._add(item, _joined(path, key), depth)
        elif isinstance(value, nn.Module):
            self._add(vars(value), path, depth)
        elif depth and isinstance(getattr(value, "__dict__", None), dict):
            self._add(vars(value), path, depth - 1)

    def _add_tensor(self, x: Tensor, path: str) -> None:
        alias = x.data
        self._tensors.append((path, x, alias))
        if isinstance(x, nn.Parameter) or x.numel() > _SMALL:
            self._aliases.setdefault(storage_identity(x), []).append(alias)
        else:
            self._copies[id(alias)] = alias, alias.clone()


def _joined(path: str, key: Any) -> str:
    if key in ("_modules", "_buffers", "_parameters"):
        return path
    return f"{path}.{key}" if path else f"{key}"


class Generators:
    """The state of torch's, NumPy's and Python's random numbers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._host = torch.get_rng_state(), numpy.random.get_state(), random.getstate()
        self._backend: Any = None if device.type == "cpu" else torch.get_device_module(device.type)
        self._accelerator = self._backend and self._backend.get_rng_state(device)

    def restore(self) -> None:
        torch.set_rng_state(self._host[0])
        numpy.random.set_state(self._host[1])
        random.setstate(self._host[2])
        if self._backend:
            self._backend.set_rng_state(self._accelerator, self._device)
