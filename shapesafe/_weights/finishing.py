"""Runs what `load_state_dict` runs once values are in place, on a copy that has the new values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm

from .._runtime.torch_private.dispatch import no_subclass_function
from .._runtime.torch_private.dtensor import local_shard, with_local_shard
from .._runtime.torch_private.modules import (
    load_result,
    post_load_hooks,
    pre_forward_hooks,
    pruned_name,
)
from . import stream
from .checkpoint.text import some
from .deferred import replay
from .errors import MaterializeError
from .inventory import ATTRIBUTE, DERIVED, KEPT, Modules, Place, Slot
from .matching import Keys, Source
from .report import Report
from .shadow import Shadow, blamed_on, is_fsdp_hook


def recomputed_by(place: Place) -> Callable[[nn.Module], Tensor] | None:
    """For the `weight` that old weight norm and pruning compute before each pass: how they do."""
    if place.kind == ATTRIBUTE:
        for hook in pre_forward_hooks(place.module).values():
            if isinstance(hook, WeightNorm) and hook.name == place.leaf:
                return hook.compute_weight
            if isinstance(hook, BasePruningMethod) and pruned_name(hook) == place.leaf:
                return hook.apply_mask
    return None


def extra_state_of(modules: Modules, keys: Keys, report: Report) -> dict[str, Any]:
    """The saved extra state of each module that takes some, by the module's prefix."""
    kinds = {type(module) for _, module in modules}
    kinds = {kind for kind in kinds if kind.set_extra_state is not nn.Module.set_extra_state}
    if not kinds:
        return {}
    saved = {**keys.extras(), **keys.state}
    takers = [prefix for prefix, module in modules if type(module) in kinds]
    absent = [f"{prefix}_extra_state" for prefix in takers if f"{prefix}_extra_state" not in saved]
    if absent:
        report._notes.append(f"not in the checkpoint, so left as built: {some(absent)}")
    return {p: saved[f"{p}_extra_state"] for p in takers if f"{p}_extra_state" in saved}


def finish(
    modules: Modules,
    slots: list[Slot],
    values: dict[Slot, Tensor],
    extra_state: dict[str, Any],
    unused: list[str] | None,
) -> list[tuple[nn.Module, str, Any]]:
    """Update `values` with what the hooks do. Gives the attributes that they set.

    `unused` is None if there is no checkpoint, and so no load for hooks to follow.
    """
    derived = [slot for slot in slots if slot.origin == DERIVED]
    hooked = [
        (prefix, module, hook)
        for prefix, module in modules
        if unused is not None
        for hook in post_load_hooks(module).values()
        if not is_fsdp_hook(hook)
    ]
    if not (derived or hooked or extra_state):
        return []
    slot_of = {id(place.tensor): slot for slot in slots for place in slot.places}

    def stand_in(tensor: Tensor) -> Tensor:
        slot = slot_of.get(id(tensor))
        if slot is None:
            return tensor.detach().clone()
        # A kept value may be the model's own memory, which a hook must not reach yet.
        value = values[slot].detach() if slot in values else slot.tensor.detach()
        value = value.clone() if slot not in values or slot.origin == KEPT else value
        if slot.is_sharded and slot in values:
            return with_local_shard(slot.tensor, value)
        return value

    shadow = Shadow(stand_in)
    for prefix, module in modules:
        if prefix in extra_state:
            state = _read(extra_state[prefix])
            with blamed_on(prefix, module, "set_extra_state()"):
                shadow.of(module).set_extra_state(state)
    # Children first, as in `load_state_dict`.
    for prefix, module, hook in sorted(hooked, key=lambda item: -item[0].count(".")):
        with blamed_on(prefix, module, "A post-load hook"):
            shadow.hook(hook)(shadow.of(module), load_result(list(unused or ())))
    with no_subclass_function():
        for slot in slots:
            now = shadow.at(slot.places[0])
            if now is not None and slot.origin != DERIVED:
                _adopt(slot, now, values)
    for slot in derived:
        place = slot.places[0]
        compute = recomputed_by(place)
        assert compute is not None
        values[slot] = compute(shadow.of(place.module)).detach()
    return list(shadow.changed_attributes())


def _adopt(slot: Slot, now: Tensor, values: dict[Slot, Tensor]) -> None:
    if now.is_meta:
        raise MaterializeError(f"A load hook put '{slot.name}' back on the meta device.")
    old = slot.tensor
    if slot.is_sharded:
        now, old = local_shard(now), local_shard(old)
    if slot in values or now.layout is not torch.strided or not torch.equal(now, old):
        values[slot] = now.detach()


def _read(state: Any) -> Any:
    if not isinstance(state, Source):
        return state
    if state.computed is not None:
        return replay([state.computed])[0]
    request = stream.Request(state.name, state.entry, state.entry.dtype)
    return stream.load([request], progress=False)[0]
