"""Looks inside a module's other attributes, for what no table of the module lists."""

import dis
import functools
import gc
import sys
import types
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from ..._runtime.torch_private.modules import MODULE_FIELDS, tables_of

SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_MAX_NESTING = 6
# The rest of the standard library, a logger say, leads to the whole process and not to the model.
_HOLDERS = frozenset({"argparse", "collections", "types"})


class Holdings:
    """Searches containers, objects and closures. What several modules share is searched once."""

    def __init__(self) -> None:
        self._depths: dict[int, int] = {}
        # The ids of the parameters that were found inside objects. They may be another model's.
        self.borrowed: set[int] = set()

    def under(self, value: Any, depth: int = _MAX_NESTING) -> list[tuple[str, Tensor | nn.Module]]:
        """The meta tensors and the modules in `value`. Real tensors stay where they were put."""
        return self._search(value, depth, is_direct=True)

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
                if item.is_meta:
                    found.append((f".{key}", item))
                    if isinstance(item, nn.Parameter) and not is_direct:
                        self.borrowed.add(id(item))
            elif issubclass(kind, nn.Module):
                found.append((f".{key}", item))
            elif self._depths.get(id(item), 0) < depth:
                self._depths[id(item)] = depth
                inner = self._search(item, depth - 1, is_direct)
                found += [(f".{key}{path}", each) for path, each in inner]
        return found


def shared_by_class(kind: type) -> Iterator[tuple[str, Tensor]]:
    """Yield the meta tensors among a class's own attributes, and among its `forward`'s globals."""
    if not _is_searched(kind.__module__):
        return
    own = vars(kind).copy()
    yield from ((name, x) for name, x in own.items() if _is_meta_tensor(x))
    if type(forward := own.get("forward")) is types.FunctionType:
        scope = forward.__globals__
        if found := [
            name for name in forward.__code__.co_names if _is_meta_tensor(scope.get(name))
        ]:
            read = {x.argval for x in dis.get_instructions(forward) if x.opname == "LOAD_GLOBAL"}
            yield from ((name, scope[name]) for name in found if name in read)


def _is_meta_tensor(value: Any) -> bool:
    return issubclass(type(value), Tensor) and value.is_meta


def registered_anywhere() -> set[int]:
    """Return the ids of the parameters of every module in this process. It is slow."""
    modules = [x for x in gc.get_objects() if issubclass(type(x), nn.Module)]
    built = [x for x in modules if MODULE_FIELDS.issubset(vars(x))]
    return {id(parameter) for x in built for parameter in tables_of(x)[0].values()}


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
    if package == "shapesafe":  # A layer of ours may keep a meta copy of the model.
        return not module.startswith(("shapesafe._models", "shapesafe._runtime"))
    if package == "torch":
        return module.startswith("torch.distributions.")
    return package in _HOLDERS or package not in sys.stdlib_module_names
