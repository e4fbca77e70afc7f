"""Unties the tensors that a checkpoint was trained with apart, where the model's library would."""

import gc

import torch
from torch import nn

from ..._runtime.torch_private.modules import post_load_hooks
from ..deferred.replay import have_same_bits
from ..model.slots import PARAMETER, Slot, slot_for
from ..plan.plan import LOADED, Choice, Plan, Source
from ..plan.spellings import unwrapped
from ..stream.loading import load_one
from ..stream.request import Request


def untie_as_libraries_do(plan: Plan) -> Plan:
    """Return the plan with a parameter of its own for each tied name that has other values.

    Flan-T5's config says that its head is tied, and `from_pretrained` believes the file instead.
    """
    for choice in [c for c in plan.choices if c.origin == LOADED and len(c.sources) > 1]:
        slot, (first, *others) = choice.slot, choice.sources
        if slot.is_sharded or slot.places[0].kind != PARAMETER:
            continue
        for source in others:
            if _differ(first, source, choice.dtype) and not _must_stay_one(plan, slot):
                plan = _untied(plan, slot, source)
                break
    return plan


def _differ(a: Source, b: Source, dtype: torch.dtype) -> bool:
    is_one_range = a.entry.is_in_file and b.entry.is_in_file and a.entry[:4] == b.entry[:4]
    if a.computed or b.computed or is_one_range:
        return False
    return not have_same_bits(*(load_one(Request(x.name, x.entry, dtype, x.scale)) for x in (a, b)))


def _must_stay_one(plan: Plan, slot: Slot) -> bool:
    """True if a new parameter would be hidden from an optimizer or from a load hook."""
    optimizers = [x for x in gc.get_objects() if issubclass(type(x), torch.optim.Optimizer)]
    groups = [group for x in optimizers for group in vars(x).get("param_groups", ())]
    held = {id(parameter) for group in groups for parameter in group["params"]}
    return any(id(place.tensor) in held for place in slot.places) or any(
        post_load_hooks(module) for _, module in plan.inventory.modules
    )


def _untied(plan: Plan, slot: Slot, source: Source) -> Plan:
    place = next(place for place in slot.places if place.name == source.name)
    for library in [x for x in plan.libraries if place.name.startswith(x.prefix)]:
        if (settings := library.untying([unwrapped(place.name[len(library.prefix) :])])) is None:
            continue
        empty = torch.empty(slot.shape, dtype=slot.dtype, device="meta")
        new = place._replace(tensor=nn.Parameter(empty, place.tensor.requires_grad))
        rest = slot._replace(places=tuple(each for each in slot.places if each is not place))
        choices: list[Choice] = []
        for choice in plan.choices:
            if choice.slot is slot:
                sources = tuple(each for each in choice.sources if each is not source)
                choices.append(choice._replace(slot=rest, sources=sources))
                choice = choice._replace(slot=slot_for([new], False), sources=(source,))
            choices.append(choice)
        inventory = plan.inventory._replace(
            slots=tuple(choice.slot for choice in choices),
            bases={view: rest if x is slot else x for view, x in plan.inventory.bases.items()},
            ties=(*plan.inventory.ties, (new, new.tensor)),
        )
        attributes = (*plan.attributes, *((library.module, *each) for each in settings.items()))
        return plan._replace(inventory=inventory, choices=tuple(choices), attributes=attributes)
    return plan
