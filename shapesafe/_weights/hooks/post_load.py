"""Runs what `load_state_dict` runs once values are in place, on a copy that has the new values."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.torch_private.dispatch import no_subclass_function
from ..._runtime.torch_private.dtensor import local_shard, with_local_shard
from ..._runtime.torch_private.modules import load_result, post_load_hooks
from ..deferred.replay import replay
from ..distributed.sharding import own_hooks
from ..errors import MaterializeError
from ..model.shadow import Shadow, blamed_on
from ..model.slots import Slot
from ..plan.plan import DERIVED, KEPT, Attribute, Plan, Source
from ..stream.loading import load_one
from ..stream.request import Request


def run_post_load_hooks(plan: Plan, values: dict[Slot, Tensor]) -> list[Attribute]:
    """Update `values` with what the hooks do. Gives the attributes that they set."""
    modules, extra_state = plan.inventory.modules, plan.extra_state
    derived = [choice.slot for choice in plan.choices if choice.origin == DERIVED]
    hooked = [
        (prefix, module, hook)
        for prefix, module in (() if plan.checkpoint is None else modules)
        for hook in own_hooks(post_load_hooks(module))
    ]
    if not (derived or hooked or extra_state):
        return []
    origins = {choice.slot: choice.origin for choice in plan.choices}
    slot_of = {id(place.tensor): slot for slot in origins for place in slot.places}

    def stand_in(tensor: Tensor) -> Tensor:
        slot = slot_of.get(id(tensor))
        if slot is None:
            return tensor.detach().clone()
        # A kept value may be the model's own memory, which a hook must not reach yet.
        value = values[slot].detach() if slot in values else slot.tensor.detach()
        value = value.clone() if slot not in values or origins[slot] == KEPT else value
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
            shadow.hook(hook)(shadow.of(module), load_result(list(plan.unused)))
    with no_subclass_function():
        for slot, origin in origins.items():
            now = shadow.at(slot.places[0])
            if now is not None and origin != DERIVED:
                _adopt(slot, now, values)
    for slot in derived:
        place = slot.places[0]
        compute = place.recomputed_by()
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
        return replay(state.computed)
    return load_one(Request(state.name, state.entry, state.entry.dtype))
