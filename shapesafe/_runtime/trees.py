"""Finds and replaces the tensors in a model's arguments and outputs, whatever holds them.

`map_values` opens any object, and names each value by its path. `map_nested` opens only the
containers that torch's operators take, and names nothing, since it runs for every operator.
"""

import copy
import dataclasses
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Visit = Callable[[str, Any], object]  # Of a dotted path and a value. It gives the replacement.

_OPAQUE = (str, bool, type, types.ModuleType, types.FunctionType, types.MethodType, nn.Module)
_LEAVES = frozenset({int, float, bool, str, type(None)})


def map_values(visit: Visit, tree: object, path: str = "", above: tuple[object, ...] = ()) -> Any:
    """Return a tree of the same classes, with each tensor, array and number replaced.

    `visit` gets each one's dotted path too. `tree` is unchanged.
    """
    if tree is None or isinstance(tree, _OPAQUE) or any(tree is each for each in above):
        return tree
    if isinstance(tree, (Tensor, numpy.ndarray, numpy.number, int, float)):
        return visit(path, tree)
    changed = {}
    for key, child in _children(tree):
        new = map_values(visit, child, f"{path}.{key}" if path else f"{key}", (*above, tree))
        if new is not child:
            changed[key] = new
    return _replaced(tree, changed) if changed else tree


def values_of(tree: object, path: str = "") -> dict[str, Any]:
    """Return each tensor, array and number in `tree`, by its dotted path."""
    found = {}

    def note(path: str, value: object) -> object:
        found[path] = value
        return value

    map_values(note, tree, path)
    return found


def tensors_of(tree: object, path: str = "") -> dict[str, Tensor]:
    """Return each tensor in `tree`, by its dotted path."""
    return {path: x for path, x in values_of(tree, path).items() if isinstance(x, Tensor)}


def map_nested(change: Function, kind: type | tuple[type, ...], tree: object) -> Any:
    """Return `tree` with each `kind` in its lists, tuples and dicts replaced."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, (list, tuple)):
        items = [x if type(x) in _LEAVES else map_nested(change, kind, x) for x in tree]
        return tree if all(map(operator.is_, items, tree)) else with_items(tree, items)
    if type(tree) is dict and tree:
        return {key: map_nested(change, kind, value) for key, value in tree.items()}
    return tree


def nested(kind: type, tree: object) -> list[Any]:
    """Return each `kind` in the lists, tuples and dicts of `tree`."""
    found = []

    def note(item: object) -> object:
        found.append(item)
        return item

    map_nested(note, kind, tree)
    return found


def with_items(sequence: Any, items: list[Any]) -> object:
    """Return a list or a tuple of the same class, which may be a named tuple, with other items."""
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


def argument(args: Sequence[Any], kwargs: Kwargs, at: int, name: str, default: Any = None) -> Any:
    """Return an argument that a call may pass by position or by name."""
    return args[at] if at < len(args) else kwargs.get(name, default)


def is_within(path: str, name: str) -> bool:
    """Return True if the dotted `path` is `name`, or lies below it."""
    return path == name or path.startswith(f"{name}.")


def slots_of(value: object) -> dict[str, object]:
    """Return the attributes that an object keeps in `__slots__`."""
    names: list[str] = []
    for kind in type(value).__mro__:
        slots = getattr(kind, "__slots__", ())
        names += [slots] if isinstance(slots, str) else slots
    return {x: getattr(value, x) for x in names if x[:2] != "__" and hasattr(value, x)}


def _is_dataclass(tree: object) -> bool:
    return hasattr(tree, "__dataclass_fields__")  # Torch 2.6 cannot trace `is_dataclass`.


def _children(tree: Any) -> list[tuple[Any, object]]:
    """Return the keys and values of a container, or the attributes of any other object."""
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return list(zip(tree._fields, tree, strict=True))
    if isinstance(tree, (list, tuple)):
        return list(enumerate(tree))
    if isinstance(tree, Mapping):
        return list(tree.items())
    if _is_dataclass(tree):
        return [(f.name, getattr(tree, f.name, None)) for f in dataclasses.fields(tree)]
    # The numbers in any other object are its settings.
    pairs = [*getattr(tree, "__dict__", {}).items(), *slots_of(tree).items()]
    return [(name, x) for name, x in pairs if not isinstance(x, (int, float, torch.Size))]


def _replaced(tree: Any, changed: dict[Any, object]) -> object:
    """Return a copy of `tree` in which the children under these keys are replaced."""
    if isinstance(tree, (list, tuple)):
        return with_items(tree, [changed.get(key, child) for key, child in _children(tree)])
    if type(tree) is dict:
        return {**tree, **changed}
    if isinstance(tree, Mapping) and _is_dataclass(tree):  # As transformers' outputs.
        return type(tree)(**{**tree, **changed})
    new: Any = copy.copy(tree)
    for key, value in changed.items():
        if isinstance(tree, Mapping):
            new[key] = value
        else:
            object.__setattr__(new, key, value)
    if isinstance(new, torch.distributions.Distribution):  # It notes its parameters' shape.
        shape, rank = next(iter(tensors_of(changed).values())).shape, len(tree.batch_shape)
        events = shape[rank:][: len(tree.event_shape)]
        torch.distributions.Distribution.__init__(new, shape[:rank], events, validate_args=False)
    return new
