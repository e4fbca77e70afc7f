"""Learns from a model's `tie_weights()` which of its tensors are meant to be one."""

from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ..._runtime.torch_private.dispatch import no_torch_function, on_meta_device
from ..._runtime.torch_private.tensor_objects import storage_identity
from ..errors import MaterializeError
from .shadow import Shadow, blamed_on
from .slots import Inventory, Slot, slot_for

# A slot, and its tensor for which a stand-in was made.
Made = tuple[Slot, Tensor]


def join_tied(inventory: Inventory) -> Inventory:
    """`inventory`, with the slots joined that `tie_weights()` would tie.

    Ties get lost in two ways: accelerate remakes each parameter as it is registered, and
    `load_state_dict(assign=True)` replaces one name of a pair.
    """
    modules, slots = inventory.modules, inventory.slots
    kinds = {kind for kind in {type(m) for _, m in modules} if hasattr(kind, "tie_weights")}
    if all(_declares_no_ties(m) for _, m in modules if type(m) in kinds):
        return inventory
    shadow = Shadow(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    owners = [(prefix, m, shadow.of(m)) for prefix, m in modules if type(m) in kinds]
    with no_torch_function():
        # By object too: transformers ties a head's bias, and then gives it new `data`.
        made_for = {
            key: (slot, place.tensor)
            for slot in slots
            for place in slot.places
            if (made := shadow.stand_ins.get(id(place.tensor))) is not None
            for key in (storage_identity(made), id(made))
        }
    # Held, so that no storage that a hook drops is freed and its address used again.
    storages = [made.untyped_storage() for made in shadow.stand_ins.values()]
    for prefix, module, copy in reversed(owners):
        # On meta it allocates nothing, and transformers then fetches no adapter.
        with blamed_on(prefix, module, "tie_weights()"), on_meta_device():
            copy.tie_weights()

    joined = {slot: slot for slot in slots}  # What each slot that stays has become.
    absorbed_by: dict[Slot, Slot] = {}
    ties = []
    with no_torch_function():
        for slot, place in [(each, place) for each in slots for place in each.places]:
            now = shadow.at(place)
            found = None if now is None else _stands_for(now, made_for)
            if found is None or found[1] is place.tensor:
                continue
            target, tensor = found
            kept, dropped = _final(absorbed_by, target), _final(absorbed_by, slot)
            if kept is not dropped:
                are_real = not (joined[kept].is_meta or joined[dropped].is_meta)
                if are_real or kept.shape != dropped.shape:
                    continue  # Two real tensors, or two shapes, were untied on purpose.
                joined[kept] = _join(joined[kept], joined.pop(dropped))
                absorbed_by[dropped] = kept
            if now is shadow.stand_ins[id(tensor)]:
                ties.append((place, tensor))
    del storages
    views = [(view, base) for view, base in inventory.bases.items() if view in joined]
    bases = MappingProxyType({joined[v]: joined[_final(absorbed_by, base)] for v, base in views})
    return inventory._replace(slots=tuple(joined.values()), bases=bases, ties=tuple(ties))


def _declares_no_ties(module: Any) -> bool:
    """From version 5, the method of transformers ties only what a model lists."""
    is_usual = getattr(type(module).tie_weights, "__module__", "") == "transformers.modeling_utils"
    is_listing = is_usual and vars(module).get("all_tied_weights_keys") == {}
    return is_listing and not module._tied_weights_keys


def _stands_for(tensor: Tensor, made_for: dict[int, Made]) -> Made | None:
    """The stand-in that has the same memory in the same layout, or else is the same object."""
    found = made_for.get(storage_identity(tensor))
    is_whole = found and (tensor.shape, tensor.dtype) == (found[0].shape, found[0].dtype)
    return found if is_whole and tensor.is_contiguous() else made_for.get(id(tensor))


def _final(absorbed_by: dict[Slot, Slot], slot: Slot) -> Slot:
    while slot in absorbed_by:
        slot = absorbed_by[slot]
    return slot


def _join(kept: Slot, dropped: Slot) -> Slot:
    if kept.is_sharded or dropped.is_sharded:
        raise MaterializeError(
            f"tie_weights() makes '{dropped.name}' and '{kept.name}' one tensor, but they were "
            "sharded as two. Call model.tie_weights() before fully_shard."
        )
    slot = slot_for(kept.places + dropped.places, is_sharded=False)
    for real in (kept, dropped):
        if not real.is_meta:
            return slot._replace(tensor=real.tensor, dtype=real.dtype, is_meta=False)
    return slot
