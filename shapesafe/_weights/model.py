"""Finds every tensor that a model holds, and groups the places that share one value."""

import dis
import functools
import gc
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import filterfalse
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from .._runtime.torch_private.dispatch import no_subclass_function
from .._runtime.torch_private.modules import (
    MODULE_FIELDS,
    RNN_CACHES,
    forward_hooks_of,
    pre_forward_hooks,
    pruned_name,
    tables_of,
    unsaved_buffers,
)
from .._runtime.torch_private.tensor_objects import is_wrapper, storage_identity
from .deferred.history import is_dense
from .errors import MaterializeError

# Each module under each of its names, parents first, with the prefix of its keys.
Modules = Sequence[tuple[str, nn.Module]]

Held = Tensor | nn.Module
# A module, the name of an attribute, and the value that a hook or a library gives it.
Attribute = tuple[nn.Module, str, object]

# How a module holds a tensor. The first two are saved in the state dict. An item is inside a
# container, object or closure.
PARAMETER, BUFFER, UNSAVED_BUFFER, ATTRIBUTE, ITEM = range(5)

_USUAL_TYPES = (nn.Parameter, Tensor)

SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_MAX_NESTING = 6
# The rest of the standard library, a logger say, leads to the whole process and not to the model.
_HOLDERS = frozenset({"argparse", "collections", "types"})


class Place(NamedTuple):
    """Names one spot where a module holds a tensor."""

    name: str
    module: nn.Module
    leaf: str
    kind: int
    tensor: Tensor


class Slot(NamedTuple):
    """Describes one value to fill. The first five fields are those of its first `Place`."""

    name: str
    module: nn.Module
    leaf: str
    kind: int
    tensor: Tensor
    shape: torch.Size
    dtype: torch.dtype
    is_meta: bool
    is_saved: bool
    is_sharded: bool
    # Every place, if there are several. A lone one needs no objects for the collector to follow.
    tied: tuple["Place | Slot", ...] = ()

    # By identity, since tensors compare element by element.
    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[misc]

    @property
    def places(self) -> tuple["Place | Slot", ...]:
        """Return every place that holds this value. A slot with only one stands for it."""
        return self.tied or (self,)


class Inventory(NamedTuple):
    """Lists a model's modules and tensors, and which tensors share memory."""

    modules: Modules
    slots: tuple[Slot, ...]  # In the order of the state dict.
    bases: Mapping[Slot, Slot]  # For each view of another slot's memory, that slot.
    outsiders: tuple[str, ...]  # Modules that are held but not registered, and are on meta.
    ties: tuple[tuple[Place | Slot, Tensor], ...] = ()  # Where `tie_weights()` puts a tensor.

    def count_saved(self) -> int:
        return sum(slot.is_saved for slot in self.slots)


def slot_for(places: Sequence[Place | Slot], is_sharded: bool = False) -> Slot:
    """Return the slot that these places share, named by the first that is in the state dict."""
    first = next((place for place in places if place.kind <= BUFFER), places[0])
    x, tied = first.tensor, (first, *(place for place in places if place is not first))
    return Slot(*first[:5], x.shape, x.dtype, x.is_meta, first.kind <= BUFFER, is_sharded, tied)


def table_of(place: Place | Slot) -> dict[str, object]:
    """Return the module's dict in which the place's `leaf` is a key."""
    parameters, buffers, _ = tables_of(place.module)
    if place.kind == PARAMETER:
        return parameters
    return buffers if place.kind in (BUFFER, UNSAVED_BUFFER) else vars(place.module)


def recomputed_by(slot: Slot) -> Callable[[nn.Module], Tensor] | None:
    """Return the function with which old weight norm or pruning computes this `weight`, if any."""
    for hook in pre_forward_hooks(slot.module).values() if slot.kind == ATTRIBUTE else ():
        if isinstance(hook, WeightNorm) and hook.name == slot.leaf:
            return hook.compute_weight
        pruner = class_if_imported("torch.nn.utils.prune", "BasePruningMethod")
        if isinstance(hook, pruner) and pruned_name(hook) == slot.leaf:
            return hook.apply_mask
    return None


def classes_of(modules: Modules) -> set[type[nn.Module]]:
    return {type(module) for _, module in modules}


def layout_of(tensor: Tensor) -> tuple[object, ...]:
    """Return all that tells two views of one storage apart."""
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def class_if_imported(module: str, name: str) -> Any:
    """Return a class for `isinstance`, or `()` if nothing has imported its module."""
    return getattr(sys.modules.get(module), name, ())


def dtensor_class() -> Any:
    return class_if_imported("torch.distributed.tensor", "DTensor")


def named_modules(model: nn.Module) -> Modules:
    """Return each module under each of its names, parents first, skipping cycles."""
    found = []
    ancestors: set[int] = set()

    def visit(prefix: str, module: nn.Module) -> None:
        found.append((prefix, module))
        children = tables_of(module)[2]
        if len(children):
            ancestors.add(id(module))
            for name, child in children.items():
                if child is not None and id(child) not in ancestors:
                    visit(f"{prefix}{name}.", child)
            ancestors.remove(id(module))

    visit("", model)
    return tuple(found)


def take_inventory(modules: Modules) -> Inventory:
    """Find every tensor that these modules hold, with one slot for each distinct value."""
    held: list[tuple[str, nn.Module]] = []
    slots: list[Slot] = []
    # The ints are indices into `slots`. Only the few storages with several tensors are `shared`.
    by_tensor: dict[int, int] = {}
    by_storage: dict[int, int] = {}
    shared: dict[int, dict[tuple[object, ...], int]] = {}
    further: dict[int, list[Place]] = defaultdict(list)
    shapes: dict[torch.Size, torch.Size] = {}  # One object serves all slots of a shape.
    has_scripts = any(issubclass(kind, torch.jit.ScriptModule) for kind in classes_of(modules))
    with no_subclass_function():
        for place in _places(modules, held):
            _, _, _, kind, x = place
            index = len(slots)
            if (known := by_tensor.setdefault(id(x), index)) != index:
                if kind != ITEM:
                    further[known].append(Place(*place))
                continue
            is_usual = type(x) in _USUAL_TYPES
            if has_scripts or not is_usual:
                _check_is_fillable(Place(*place))
            if x.layout is torch.strided and (is_usual or not is_wrapper(x)):
                first = by_storage.setdefault(storage_identity(x), index)
                if first != index:
                    views = shared.setdefault(first, {layout_of(slots[first].tensor): first})
                    if (same := views.setdefault(layout_of(x), index)) != index:
                        by_tensor[id(x)] = same
                        further[same].append(Place(*place))
                        continue
            shape = shapes.setdefault(shape := x.shape, shape)
            is_sharded = not is_usual and isinstance(x, dtensor_class())
            slots.append(Slot(*place, shape, x.dtype, x.is_meta, kind <= BUFFER, is_sharded))
        for index, places in further.items():
            slots[index] = slot_for([slots[index], *places], slots[index].is_sharded)
        bases: dict[Slot, Slot] = {}
        for views in shared.values():
            bases |= _bases_among([slots[index] for index in views.values()])
        outsiders = _left_on_meta(held, modules, by_tensor)
    return Inventory(modules, tuple(slots), MappingProxyType(bases), outsiders)


def _check_is_fillable(place: Place) -> None:
    if nn.parameter.is_lazy(place.tensor):
        raise MaterializeError(
            f"'{place.name}' belongs to a lazy module and has no shape yet. Give the layer "
            "its sizes, or call the model once inside deferred_init."
        )
    if isinstance(place.module, torch.jit.ScriptModule) and place.tensor.is_meta:
        raise MaterializeError(
            f"'{place.name}' is a meta tensor inside a TorchScript module, which would go on "
            "using it. Call materialize before torch.jit.script."
        )


def _left_on_meta(held: Modules, modules: Modules, filled: Collection[int]) -> tuple[str, ...]:
    seen = {id(module) for _, module in modules} if held else set()
    names = []
    for name, module in held:
        if id(module) not in seen:
            seen.add(id(module))
            inner = named_modules(module)
            if any(each is modules[0][1] for _, each in inner):
                continue  # It is a parent of the model, which may be filled a part at a time.
            if any(x.is_meta and id(x) not in filled for *_, x in _places(inner, [])):
                names.append(name)
    return tuple(names)


def own_tensors(modules: Modules) -> list[Tensor]:
    """Return the parameters and buffers of these modules."""
    tables = [table for _, module in modules for table in tables_of(module)[:2]]
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


def _bases_among(slots: list[Slot]) -> dict[Slot, Slot]:
    """Point the slots of one storage at the one that spans it, if any does."""
    nbytes = slots[0].tensor.untyped_storage().nbytes()
    whole = [
        slot
        for slot in slots
        if slot.shape.numel() * slot.dtype.itemsize == nbytes
        and is_dense(slot.shape, slot.tensor.stride())
    ]
    if not (whole and nbytes):
        return {}
    base = min(whole, key=lambda slot: slot.kind)
    return {
        slot: base
        for slot in slots
        if (slot.dtype, slot.tensor.is_conj()) == (base.dtype, base.tensor.is_conj())
        and slot is not base
        and (base.is_saved or not slot.is_saved)
    }


def _places(
    modules: Modules, held: list[tuple[str, nn.Module]]
) -> Iterator[tuple[str, nn.Module, str, int, Tensor]]:
    """Yield the fields of each `Place`, and add each unregistered module to `held`."""
    # Items come last, so that a list of a module's own parameters gives them no new names.
    items: list[Place] = []
    holdings = Holdings()
    kinds: set[type] = set()
    for prefix, module in modules:
        parameters, buffers, _ = tables_of(module)
        for leaf, tensor in parameters.items():
            if tensor is not None:
                yield prefix + leaf, module, leaf, PARAMETER, tensor
        for leaf, tensor in buffers.items():
            if tensor is not None:
                kind = UNSAVED_BUFFER if leaf in unsaved_buffers(module) else BUFFER
                yield prefix + leaf, module, leaf, kind, tensor
        attributes = vars(module)
        for leaf in filterfalse(MODULE_FIELDS.__contains__, attributes):
            if type(value := attributes[leaf]) in SCALARS:
                continue
            if isinstance(value, Tensor):
                yield prefix + leaf, module, leaf, ATTRIBUTE, value
            elif isinstance(value, nn.Module):
                held.append((prefix + leaf, value))
            elif leaf not in RNN_CACHES:
                for path, item in holdings.under(value, _MAX_NESTING):
                    if isinstance(item, Tensor):
                        items.append(Place(prefix + leaf + path, module, leaf, ITEM, item))
                    else:
                        held.append((prefix + leaf + path, item))
        for hooks in filter(None, forward_hooks_of(module)):
            for path, item in holdings.under(hooks, depth=1):  # Deeper lies what they record.
                if isinstance(item, Tensor):
                    items.append(Place(f"{prefix}hook{path}", module, "", ITEM, item))
        if type(module) in kinds:
            continue
        for base in [base for base in type(module).__mro__ if base not in kinds]:
            kinds.add(base)
            for leaf, tensor in shared_by_class(base):
                items.append(Place(prefix + leaf, module, leaf, ITEM, tensor))
    # A trainer's parameters may be another model's, which has its own checkpoint.
    borrowed = holdings.borrowed and holdings.borrowed - set(map(id, own_tensors(modules)))
    others = borrowed and borrowed & registered_anywhere()
    yield from (place for place in items if id(place.tensor) not in others)


class Holdings:
    """Searches containers, objects and closures. What several modules share is searched once."""

    def __init__(self) -> None:
        self._depths: dict[int, int] = {}
        # The ids of the parameters that were found inside objects. They may be another model's.
        self.borrowed: set[int] = set()

    def under(self, value: Any, depth: int, is_direct: bool = True) -> list[tuple[str, Held]]:
        """Return the meta tensors and the modules in `value`, each with its dotted path."""
        kind = type(value)
        pairs: Any
        if issubclass(kind, (list, tuple, deque, set, frozenset)):
            pairs = enumerate(value)
        elif issubclass(kind, dict):
            pairs = dict.items(value)
        else:
            pairs, is_direct = _members(value), False
        found: list[tuple[str, Held]] = []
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
                inner = self.under(item, depth - 1, is_direct)
                found += [(f".{key}{path}", each) for path, each in inner]
        return found


def shared_by_class(kind: type) -> list[tuple[str, Tensor]]:
    """Return the meta tensors among a class's own attributes, and among its `forward`'s globals."""
    own = vars(kind).copy() if _is_searched(kind.__module__) else {}
    found = [(name, x) for name, x in own.items() if _is_meta_tensor(x)]
    if type(forward := own.get("forward")) is types.FunctionType:
        scope = forward.__globals__
        if names := [x for x in forward.__code__.co_names if _is_meta_tensor(scope.get(x))]:
            read = {x.argval for x in dis.get_instructions(forward) if x.opname == "LOAD_GLOBAL"}
            found += [(name, scope[name]) for name in names if name in read]
    return found


def _is_meta_tensor(value: Any) -> bool:
    return issubclass(type(value), Tensor) and value.is_meta


def registered_anywhere() -> set[int]:
    """Return the ids of the parameters of every module in this process. It is slow."""
    modules = [x for x in gc.get_objects() if issubclass(type(x), nn.Module)]
    built = [x for x in modules if MODULE_FIELDS.issubset(vars(x))]
    return {id(parameter) for x in built for parameter in tables_of(x)[0].values()}


def _members(value: Any) -> Iterator[tuple[str, object]]:
    """Yield what an object holds, without running its properties or its `__getattr__`."""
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
    """Return True if the objects from this Python module are searched for tensors.

    Torch's own objects, such as FSDP's state, keep meta tensors that they renew themselves.
    """
    package = str(module).partition(".")[0]
    if package == "shapesafe":  # A layer of ours may keep a meta copy of the model.
        return not module.startswith(("shapesafe._models", "shapesafe._runtime"))
    if package == "torch":
        return module.startswith("torch.distributions.")
    return package in _HOLDERS or package not in sys.stdlib_module_names
