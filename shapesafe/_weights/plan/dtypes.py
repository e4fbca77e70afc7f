"""Applies the `dtype` option to the state dict's floating tensors."""

from collections import Counter

import torch

from ..model.slots import Slot
from .plan import INITIALIZED, LOADED, Choice, Plan


def choose_dtypes(plan: Plan) -> Plan:
    wanted = plan.options.dtype
    if wanted is None:
        return plan
    floating = [c for c in plan.choices if c.slot.is_saved and c.dtype.is_floating_point]
    if isinstance(wanted, torch.dtype):
        dtypes = {choice.slot: wanted for choice in floating}
    else:
        dtypes = _as_in_checkpoint(floating)
    choices = [
        Choice(c.slot, c.origin, dtypes.get(c.slot, c.dtype), c.sources, c.ref, c.problem)
        for c in plan.choices
    ]
    return plan._replace(choices=tuple(choices))


def _as_in_checkpoint(choices: list[Choice]) -> dict[Slot, torch.dtype]:
    dtypes = {}
    sizes: Counter[torch.dtype] = Counter()
    for choice in choices:
        source = choice.sources[0] if choice.origin == LOADED else None
        # A scaled weight is multiplied out, so the file's 8 bits cannot hold it.
        if source and source.keys and not source.scale and source.entry.dtype.is_floating_point:
            dtypes[choice.slot] = dtype = source.entry.dtype
            if dtype.itemsize > 1:
                sizes[dtype] += choice.slot.shape.numel()
    if sizes:  # A new head must match the body, or the first forward pass fails.
        for choice in choices:
            if choice.origin == INITIALIZED or (choice.sources and choice.sources[0].scale):
                dtypes[choice.slot] = sizes.most_common(1)[0][0]
    return dtypes
