"""Finds every tensor that a model holds, and which of them are one."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from .._runtime.torch_private.modules import MODULE_FIELDS, RNN_CACHES, tables_of, unsaved_buffers
from .._runtime.torch_private.tensor_objects import identity_of, is_wrapper
from .deferred.history import is_dense
from .errors import MaterializeError
from .holdings import SCALARS, Holdings

if TYPE_CHECKING:
    from .matching import Source

# Each module under one of its names, or under the prefix of its keys.
Modules = list[tuple[str, nn.Module]]

# How a module holds a tensor. An item is inside a container, object or closure.
PARAMETER, BUFFER, UNSAVED_BUFFER, ATTRIBUTE, ITEM = range(5)
# A slot's origin. A view shares another slot's memory; a derived one is computed from others.
LOADED, KEPT, INITIALIZED, VIEW, DERIVED = "loaded", "kept", "initialized", "view", "derived"


class Place(NamedTuple):
    name: str
    module: nn.Module
    leaf: str
    kind: int
    tensor: Tensor


class Slot:
    """One value to fill, every place that holds it, and, once planned, where it comes from."""

    __slots__ = (
        "base",
        "dtype",
        "is_meta",
        "is_saved",
        "is_sharded",
        "name",
        "new_dtype",
        "origin",
        "places",
        "ref",
        "shape",
        "sources",
        "tensor",
        "ties",
    )

    def __init__(self, place: Place, is_sharded: bool) -> None:
        self.places = [place]
        self.name = place.name
        self.tensor = tensor = place.tensor
        self.shape = tensor.shape
        self.dtype = self.new_dtype = tensor.dtype
        self.is_meta = tensor.is_meta
        self.is_saved = place.kind <= BUFFER
        self.is_sharded = is_sharded
        # The slot whose memory this one is a view of.
        self.base: Slot | None = None
        # Places that `tie_weights()` points at another tensor.
        self.ties: tuple[tuple[Place, Tensor], ...] = ()
        self.origin = ""
        # What the checkpoint holds for it: more than one if it saved several tied names.
        self.sources: tuple[Source, ...] = ()
        self.ref: Any = None

    def add(self, place: Place) -> None:
        self.places.append(place)
        if place.kind <= BUFFER and not self.is_saved:
            self.is_saved, self.name, self.tensor = True, place.name, place.tensor
            self.places.insert(0, self.places.pop())


def sharded_class() -> Any:
    """`DTensor`, or no class at all if nothing has imported it."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def named_modules(model: nn.Module) -> Modules:
    """Each module under each of its names, parents first, with the prefix of its keys."""
    found: Modules = []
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
    return found


def take_inventory(modules: Modules) -> tuple[list[Slot], list[str]]:
    """The slots of these modules, in the order of the state dict.

    Also names the modules that they hold without registering them, and that will stay on meta.
    """
    held: Modules = []
    slots: list[Slot] = []
    by_tensor: dict[int, Slot] = {}
    by_storage: dict[int, Slot] = {}
    # For the few storages that have several tensors: each distinct view of them.
    shared: dict[int, dict[Any, Slot]] = {}
    dtensor = sharded_class()
    for place in _places(modules, held):
        tensor = place.tensor
        slot = by_tensor.get(id(tensor))
        if slot is not None:
            if place.kind != ITEM:
                slot.add(place)
            continue
        if nn.parameter.is_lazy(tensor):
            raise MaterializeError(
                f"'{place.name}' belongs to a lazy module and has no shape yet. Give the layer "
                "its sizes, or call the model once inside deferred_init."
            )
        if tensor.is_meta and isinstance(place.module, torch.jit.ScriptModule):
            raise MaterializeError(
                f"'{place.name}' is a meta tensor inside a TorchScript module, which would go on "
                "using it. Call materialize before torch.jit.script."
            )
        slot = fresh = Slot(place, isinstance(tensor, dtensor))
        if tensor.layout is torch.strided and not is_wrapper(tensor):
            storage = identity_of(tensor.untyped_storage())
            first = by_storage.setdefault(storage, fresh)
            if first is not fresh:
                views = shared.setdefault(storage, {layout_of(first.tensor): first})
                slot = views.setdefault(layout_of(tensor), fresh)
        if slot is fresh:
            slots.append(slot)
        else:
            slot.add(place)
        by_tensor[id(tensor)] = slot
    for views in shared.values():
        _link_views(list(views.values()))
    return slots, _left_on_meta(held, modules, by_tensor)


def _left_on_meta(held: Modules, modules: Modules, filled: dict[int, Slot]) -> list[str]:
    seen = {id(module) for _, module in modules} if held else set()
    names = []
    for name, module in held:
        if id(module) not in seen:
            seen.add(id(module))
            if any(t.is_meta and id(t) not in filled for t in _own_tensors(module)):
                names.append(name)
    return names


def _own_tensors(model: nn.Module) -> Iterator[Tensor]:
    for _, module in named_modules(model):
        for table in tables_of(module)[:2]:
            yield from (tensor for tensor in table.values() if tensor is not None)


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def _link_views(slots: list[Slot]) -> None:
    """Point the slots of one storage at the one that spans it, if any does."""
    nbytes = slots[0].tensor.untyped_storage().nbytes()
    whole = [
        slot
        for slot in slots
        if slot.shape.numel() * slot.dtype.itemsize == nbytes
        and is_dense(slot.shape, slot.tensor.stride())
    ]
    if whole and nbytes:
        base = min(whole, key=lambda slot: slot.places[0].kind)
        for slot in slots:
            same = slot.dtype == base.dtype and slot.tensor.is_conj() == base.tensor.is_conj()
            if slot is not base and same and (base.is_saved or not slot.is_saved):
                slot.base = base


def _places(modules: Modules, held: Modules) -> Iterator[Place]:
    # Items come last, so that a list of a module's own parameters gives them no new names.
    items: list[Place] = []
    holdings = Holdings()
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
    yield from items
