"""What a model holds, as immutable data."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from ..._runtime.torch_private.modules import pre_forward_hooks, pruned_name, tables_of

# Each module under each of its names, parents first, with the prefix of its keys.
Modules = Sequence[tuple[str, nn.Module]]

# How a module holds a tensor. The first two are saved in the state dict. An item is inside a
# container, object or closure.
PARAMETER, BUFFER, UNSAVED_BUFFER, ATTRIBUTE, ITEM = range(5)


class Place(NamedTuple):
    name: str
    module: nn.Module
    leaf: str
    kind: int
    tensor: Tensor

    def table(self) -> Any:
        """The dict of the module's in which `leaf` is a key."""
        parameters, buffers, _ = tables_of(self.module)
        if self.kind == PARAMETER:
            return parameters
        return buffers if self.kind in (BUFFER, UNSAVED_BUFFER) else vars(self.module)

    def recomputed_by(self) -> Callable[[nn.Module], Tensor] | None:
        """For the `weight` that old weight norm and pruning compute before each pass: how."""
        for hook in pre_forward_hooks(self.module).values() if self.kind == ATTRIBUTE else ():
            if isinstance(hook, WeightNorm) and hook.name == self.leaf:
                return hook.compute_weight
            pruner = class_if_imported("torch.nn.utils.prune", "BasePruningMethod")
            if isinstance(hook, pruner) and pruned_name(hook) == self.leaf:
                return hook.apply_mask
        return None


class Slot(NamedTuple):
    """One value to fill, and every place that holds it. The first place gives its name."""

    name: str
    places: tuple[Place, ...]
    tensor: Tensor
    shape: torch.Size
    dtype: torch.dtype
    is_meta: bool
    is_saved: bool
    is_sharded: bool

    # By identity, since tensors compare element by element.
    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[misc]


class Inventory(NamedTuple):
    modules: Modules
    slots: tuple[Slot, ...]  # In the order of the state dict.
    bases: Mapping[Slot, Slot]  # For each view of another slot's memory, that slot.
    outsiders: tuple[str, ...]  # Modules that are held but not registered, and are on meta.
    ties: tuple[tuple[Place, Tensor], ...] = ()  # Where `tie_weights()` puts another tensor.

    def saved_names(self) -> dict[str, Slot]:
        """Every name in the state dict."""
        return {p.name: slot for slot in self.slots for p in slot.places if p.kind <= BUFFER}


def slot_for(places: Sequence[Place], is_sharded: bool) -> Slot:
    first = places[0]
    if first.kind > BUFFER:
        first = next((place for place in places if place.kind <= BUFFER), first)
        places = [first, *(place for place in places if place is not first)]
    x, is_saved = first.tensor, first.kind <= BUFFER
    return Slot(first.name, tuple(places), x, x.shape, x.dtype, x.is_meta, is_saved, is_sharded)


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def class_if_imported(module: str, name: str) -> Any:
    """For `isinstance`. If nothing has imported the module, no class at all."""
    return getattr(sys.modules.get(module), name, ())


def dtensor_class() -> Any:
    return class_if_imported("torch.distributed.tensor", "DTensor")
