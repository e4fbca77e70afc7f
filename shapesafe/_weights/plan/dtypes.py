"""Applies the `dtype` option to the state dict's floating tensors."""

from collections import Counter

import torch

from ..model.slots import Slot
from .plan import INITIALIZED, LOADED, Choice, Plan
from .spellings import unwrapped


def choose_dtypes(plan: Plan) -> Plan:
    wanted = plan.options.dtype
    if wanted is None:
        return plan
    floating = [c for c in plan.choices if c.slot.is_saved and c.dtype.is_floating_point]
    if isinstance(wanted, torch.dtype):
        dtypes = {choice.slot: wanted for choice in floating} | _as_libraries_ask(plan, wanted)
        dtypes |= {slot: slot.dtype for slot in _own_fp8([choice.slot for choice in floating])}
    else:
        dtypes = _as_in_checkpoint(floating)
    choices = [
        Choice(c.slot, c.origin, dtypes.get(c.slot, c.dtype), c.sources, c.ref, c.problem)
        for c in plan.choices
    ]
    return plan._replace(choices=tuple(choices))


def _as_libraries_ask(plan: Plan, wanted: torch.dtype) -> dict[Slot, torch.dtype]:
    dtypes: dict[Slot, torch.dtype] = {}
    for library in plan.libraries:
        slots = {
            unwrapped(place.name[len(library.prefix) :]): slot
            for slot in plan.inventory.slots
            for place in slot.places
            if slot.dtype.is_floating_point and place.name.startswith(library.prefix)
        }
        dtypes |= {slots[name]: dtype for name, dtype in library.dtypes(slots, wanted).items()}
    return dtypes


def _own_fp8(slots: list[Slot]) -> list[Slot]:
    """The fp8 weights that the model scales itself, knowing them by dtype; and their scales."""
    weights = [slot for slot in slots if slot.dtype.itemsize == 1]
    owners = {id(slot.places[0].module) for slot in weights}
    scales = [x for x in slots if id(x.places[0].module) in owners and "scal" in x.places[0].leaf]
    scaling = {id(slot.places[0].module) for slot in scales}
    return [slot for slot in weights if id(slot.places[0].module) in scaling] + scales


def _as_in_checkpoint(choices: list[Choice]) -> dict[Slot, torch.dtype]:
    dtypes = {}
    sizes: Counter[torch.dtype] = Counter()
    for choice in choices:
        source = choice.sources[0] if choice.origin == LOADED else None
        # A scaled weight is multiplied out, so the file's 8 bits cannot hold it.
        if source and source.keys and not source.is_scaled and source.entry.dtype.is_floating_point:
            dtypes[choice.slot] = dtype = source.entry.dtype
            if dtype.itemsize > 1:
                sizes[dtype] += choice.slot.shape.numel()
    if sizes:  # A new head must match the body, or the first forward pass fails.
        for choice in choices:
            if choice.origin == INITIALIZED or (choice.sources and choice.sources[0].is_scaled):
                dtypes[choice.slot] = sizes.most_common(1)[0][0]
    return dtypes
