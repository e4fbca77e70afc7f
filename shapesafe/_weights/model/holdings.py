"""Looks inside a module's other attributes, for what no table of the module lists."""

import functools
import sys
import types
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_MAX_NESTING = 6
# The rest of the standard library, a logger say, leads to the whole process and not to the model.
_HOLDERS = frozenset({"argparse", "collections", "types"})


class Holdings:
    """Searches containers, objects and closures. What several modules share is searched once."""

    def __init__(self) -> None:
        self._depths: dict[int, int] = {}

    def under(self, value: Any) -> list[tuple[str, Tensor | nn.Module]]:
        """The meta tensors and the modules in `value`. Real tensors stay where they were put."""
        return self._search(value, _MAX_NESTING, is_direct=True)

    def _search(self, value: Any, depth: int, is_direct: bool) -> list[tuple[str, Any]]:
        kind = type(value)
        pairs: Any
        if issubclass(kind, (list, tuple, deque, set, frozenset)):
            pairs = enumerate(value)
        elif issubclass(kind, dict):
            pairs = dict.items(value)
        else:
            pairs, is_direct = _members(value), False
        found = []
        for key, item in pairs:
            kind = type(item)
            if kind in SCALARS:
                continue
            if issubclass(kind, Tensor):
                # A trainer's parameters may be another model's, which has its own checkpoint.
                if item.is_meta and (is_direct or not isinstance(item, nn.Parameter)):
                    found.append((f".{key}", item))
            elif issubclass(kind, nn.Module):
                found.append((f".{key}", item))
            elif self._depths.get(id(item), 0) < depth:
                self._depths[id(item)] = depth
                inner = self._search(item, depth - 1, is_direct)
                found += [(f".{key}{path}", each) for path, each in inner]
        return found


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """Runs none of the object's own code, such as a property or `__getattr__`."""
    kind = type(value)
    if kind is types.MethodType:
        yield "self", value.__self__
    elif kind is functools.partial:
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    elif kind is types.FunctionType:
        if _is_searched(value.__globals__.get("__name__")):
            yield from (("defaults", value.__defaults__), ("keywords", value.__kwdefaults__))
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with suppress(ValueError):  # The variable was deleted.
                    yield name, cell.cell_contents
    elif _is_searched(kind.__module__) and not issubclass(kind, (type, types.ModuleType)):
        with suppress(AttributeError):
            yield from list(object.__getattribute__(value, "__dict__").items())
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if type(slot) is types.MemberDescriptorType:
                    with suppress(AttributeError):
                        yield name, slot.__get__(value)


def _is_searched(module: Any) -> bool:
    """Torch's own objects, such as FSDP's state, keep meta tensors that they renew themselves."""
    package = str(module).partition(".")[0]
    if package == "torch":
        return module.startswith("torch.distributions.")
    return package in _HOLDERS or package not in sys.stdlib_module_names
