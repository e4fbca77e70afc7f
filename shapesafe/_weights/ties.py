"""Learns from a model's `tie_weights()` which of its tensors are meant to be one."""

from __future__ import annotations

import torch
from torch import Tensor

from .._runtime.torch_private.dispatch import no_torch_function
from .._runtime.torch_private.tensor_objects import identity_of
from .errors import MaterializeError
from .inventory import Modules, Slot, layout_of
from .shadow import Shadow, blamed_on


def join_tied(modules: Modules, slots: list[Slot]) -> list[Slot]:
    """`slots`, with those merged that `tie_weights()` would tie.

    Ties get lost in two ways: accelerate remakes each parameter as it is registered, and
    `load_state_dict(assign=True)` replaces one name of a pair.
    """
    kinds = {kind for kind in {type(m) for _, m in modules} if hasattr(kind, "tie_weights")}
    if not kinds:
        return slots
    shadow = Shadow(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    owners = [(prefix, m, shadow.of(m)) for prefix, m in modules if type(m) in kinds]
    with no_torch_function():
        # By object too: transformers ties a head's bias, and then gives it new `data`.
        made_for = {
            key: (slot, place.tensor)
            for slot in slots
            for place in slot.places
            if (made := shadow.stand_ins.get(id(place.tensor))) is not None
            for key in (_memory_of(made), id(made))
        }
    # Held, so that no storage that a hook drops is freed and its address used again.
    storages = [made.untyped_storage() for made in shadow.stand_ins.values()]
    for prefix, module, copy in reversed(owners):
        # On meta it allocates nothing, and transformers then fetches no adapter.
        with blamed_on(prefix, module, "tie_weights()"), torch.device("meta"):
            copy.tie_weights()

    merged: dict[Slot, Slot] = {}
    with no_torch_function():
        for slot, place in [(each, place) for each in slots for place in each.places]:
            now = shadow.at(place)
            if now is None:
                continue
            found = made_for.get(_memory_of(now)) or made_for.get(id(now))
            if found is None:
                continue
            target, tensor = found
            if tensor is place.tensor:
                continue
            kept, dropped = _final(merged, target), _final(merged, slot)
            if kept is not dropped:
                if not (kept.is_meta or dropped.is_meta) or kept.shape != dropped.shape:
                    continue  # Two real tensors, or two shapes, were untied on purpose.
                _merge(kept, dropped)
                merged[dropped] = kept
            if now is shadow.stand_ins[id(tensor)]:
                kept.ties += ((place, tensor),)
    del storages
    for slot in slots:
        if slot.base is not None:
            slot.base = _final(merged, slot.base)
    return [slot for slot in slots if slot not in merged]


def _memory_of(tensor: Tensor) -> tuple[object, ...]:
    return identity_of(tensor.untyped_storage()), layout_of(tensor)


def _final(merged: dict[Slot, Slot], slot: Slot) -> Slot:
    while slot in merged:
        slot = merged[slot]
    return slot


def _merge(kept: Slot, dropped: Slot) -> None:
    if kept.is_sharded or dropped.is_sharded:
        raise MaterializeError(
            f"tie_weights() makes '{dropped.name}' and '{kept.name}' one tensor, but they were "
            "sharded as two. Call model.tie_weights() before fully_shard."
        )
    for place in dropped.places:
        kept.add(place)
    kept.ties += dropped.ties
    if kept.is_meta and not dropped.is_meta:
        kept.tensor, kept.is_meta = dropped.tensor, False
        kept.dtype = kept.new_dtype = dropped.dtype
