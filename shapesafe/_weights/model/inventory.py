"""Walks a model, and gathers the places that hold one value into a slot."""

from collections.abc import Collection, Iterator
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.torch_private.dispatch import no_subclass_function
from ..._runtime.torch_private.modules import (
    MODULE_FIELDS,
    RNN_CACHES,
    forward_hooks_of,
    tables_of,
    unsaved_buffers,
)
from ..._runtime.torch_private.tensor_objects import is_wrapper, storage_identity
from ..deferred.history import is_dense
from ..errors import MaterializeError
from .holdings import SCALARS, Holdings, registered_anywhere, shared_by_class
from .slots import (
    ATTRIBUTE,
    BUFFER,
    ITEM,
    PARAMETER,
    UNSAVED_BUFFER,
    Inventory,
    Modules,
    Place,
    Slot,
    dtensor_class,
    layout_of,
    slot_for,
)

_USUAL_TYPES = (nn.Parameter, Tensor)


def named_modules(model: nn.Module) -> Modules:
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
    held: list[tuple[str, nn.Module]] = []
    groups: list[list[Place]] = []
    # Each gives an index into `groups`. Only the few storages with several tensors are `shared`.
    by_tensor: dict[int, int] = {}
    by_storage: dict[int, int] = {}
    shared: dict[int, dict[Any, int]] = {}
    with no_subclass_function():
        for place in _places(modules, held):
            tensor = place.tensor
            if id(tensor) in by_tensor:
                if place.kind != ITEM:
                    groups[by_tensor[id(tensor)]].append(place)
                continue
            is_usual = type(tensor) in _USUAL_TYPES
            if not is_usual or isinstance(place.module, torch.jit.ScriptModule):
                _check_is_fillable(place)
            index = len(groups)
            if tensor.layout is torch.strided and (is_usual or not is_wrapper(tensor)):
                first = by_storage.setdefault(storage_identity(tensor), index)
                if first != index:
                    views = shared.setdefault(first, {layout_of(groups[first][0].tensor): first})
                    index = views.setdefault(layout_of(tensor), index)
            if index == len(groups):
                groups.append([])
            groups[index].append(place)
            by_tensor[id(tensor)] = index
        dtensor = dtensor_class()
        slots = tuple([slot_for(group, isinstance(group[0].tensor, dtensor)) for group in groups])
        bases: dict[Slot, Slot] = {}
        for views in shared.values():
            bases |= _bases_among([slots[index] for index in views.values()])
        outsiders = _left_on_meta(held, modules, by_tensor)
    return Inventory(modules, slots, MappingProxyType(bases), outsiders)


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
            if any(p.tensor.is_meta and id(p.tensor) not in filled for p in _places(inner, [])):
                names.append(name)
    return tuple(names)


def own_tensors(modules: Modules) -> list[Tensor]:
    """Their parameters and buffers."""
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
    base = min(whole, key=lambda slot: slot.places[0].kind)
    return {
        slot: base
        for slot in slots
        if (slot.dtype, slot.tensor.is_conj()) == (base.dtype, base.tensor.is_conj())
        and slot is not base
        and (base.is_saved or not slot.is_saved)
    }


def _places(modules: Modules, held: list[tuple[str, nn.Module]]) -> Iterator[Place]:
    # Items come last, so that a list of a module's own parameters gives them no new names.
    items: list[Place] = []
    holdings = Holdings()
    kinds: set[type] = set()
    for prefix, module in modules:
        parameters, buffers, _ = tables_of(module)
        for leaf, tensor in parameters.items():
            if tensor is not None:
                yield Place(prefix + leaf, module, leaf, PARAMETER, tensor)
        for leaf, tensor in buffers.items():
            if tensor is not None:
                kind = UNSAVED_BUFFER if leaf in unsaved_buffers(module) else BUFFER
                yield Place(prefix + leaf, module, leaf, kind, tensor)
        for leaf, value in vars(module).items():
            if leaf in MODULE_FIELDS or type(value) in SCALARS:
                continue
            if isinstance(value, Tensor):
                yield Place(prefix + leaf, module, leaf, ATTRIBUTE, value)
            elif isinstance(value, nn.Module):
                held.append((prefix + leaf, value))
            elif leaf not in RNN_CACHES:
                for path, item in holdings.under(value):
                    if isinstance(item, Tensor):
                        items.append(Place(prefix + leaf + path, module, leaf, ITEM, item))
                    else:
                        held.append((prefix + leaf + path, item))
        for hooks in filter(None, forward_hooks_of(module)):
            for path, item in holdings.under(hooks, depth=1):  # Deeper lies what they record.
                if isinstance(item, Tensor):
                    items.append(Place(f"{prefix}hook{path}", module, "", ITEM, item))
        for base in [base for base in type(module).__mro__ if base not in kinds]:
            kinds.add(base)
            items += [
                Place(prefix + name, module, name, ITEM, x) for name, x in shared_by_class(base)
            ]
    # A trainer's parameters may be another model's, which has its own checkpoint.
    borrowed = holdings.borrowed and holdings.borrowed - set(map(id, own_tensors(modules)))
    others = borrowed and borrowed & registered_anywhere()
    yield from (place for place in items if id(place.tensor) not in others)
