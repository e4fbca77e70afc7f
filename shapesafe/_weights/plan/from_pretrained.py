"""Plans what `from_pretrained` does besides filling tensors: eval mode, settings and untying."""

import gc

import torch
from torch import nn

from ..._runtime.torch_private.modules import post_load_hooks
from ..checkpoint.contents import NO_SOURCE
from ..deferred.history import have_same_bits
from ..model import PARAMETER, Place, Slot, slot_for
from ..read.jobs import Request
from ..read.reader import load_one
from .load_plan import LOADED, Choice, LoadPlan, SourceTensor


def ask_libraries(plan: LoadPlan) -> LoadPlan:
    """Add the folder's generation settings to the plan, and decide on eval mode."""
    if plan.checkpoint is NO_SOURCE or not plan.libraries:
        return plan
    loaded = [choice.slot.name for choice in plan.choices if choice.origin == LOADED]
    filled = [x for x in plan.libraries if any(name.startswith(x.prefix) for name in loaded)]
    # A folder's settings describe one model.
    settings = [each for library in filled for each in library.settings_in(plan.checkpoint.folders)]
    if len(settings) == 1:
        plan = plan._replace(attributes=(*plan.attributes, *settings))
    return plan._replace(ends_in_eval_mode=is_for_inference(plan))


def is_for_inference(plan: LoadPlan) -> bool:
    """Return True for a library's meta model, unless `init` or checkpointing shows training."""
    if not plan.libraries or plan.libraries[0].scope or plan.options.init:
        return False
    on_meta = [slot.is_meta for slot in plan.inventory.slots if slot.kind == PARAMETER]
    return 2 * sum(on_meta) > len(on_meta) and not any(
        vars(module).get("gradient_checkpointing") or "_checkpoint_wrapped_module." in prefix
        for prefix, module in plan.inventory.modules
    )


def untie_as_libraries_do(plan: LoadPlan) -> LoadPlan:
    """Return the plan with a parameter of its own for each tied name that has other values.

    Flan-T5's config says that its head is tied, and `from_pretrained` believes the file instead.
    """
    for choice in [c for c in plan.choices if c.origin == LOADED and c.other_sources]:
        slot, (first, *others) = choice.slot, choice.sources
        if slot.is_sharded or slot.kind != PARAMETER:
            continue
        for source in others:
            if _differ(first, source, choice.dtype) and not _must_stay_one(plan, slot):
                plan = _untied(plan, slot, source)
                break
    return plan


def _differ(a: SourceTensor, b: SourceTensor, dtype: torch.dtype) -> bool:
    is_one_range = a.entry.is_in_file and b.entry.is_in_file and a.entry[:4] == b.entry[:4]
    if a.computed or b.computed or is_one_range:
        return False
    return not have_same_bits(*(load_one(Request(x.name, x.entry, dtype, x.scale)) for x in (a, b)))


def _must_stay_one(plan: LoadPlan, slot: Slot) -> bool:
    """Return True if a new parameter would be hidden from an optimizer or from a load hook."""
    optimizers = [x for x in gc.get_objects() if issubclass(type(x), torch.optim.Optimizer)]
    groups = [group for x in optimizers for group in vars(x).get("param_groups", ())]
    held = {id(parameter) for group in groups for parameter in group["params"]}
    return any(id(place.tensor) in held for place in slot.places) or any(
        post_load_hooks(module) for _, module in plan.inventory.modules
    )


def _untied(plan: LoadPlan, slot: Slot, source: SourceTensor) -> LoadPlan:
    place = next(place for place in slot.places if place.name == source.name)
    for library in [x for x in plan.libraries if place.name.startswith(x.prefix)]:
        if not (settings := library.untying(library.own_name(place.name))):
            continue
        empty = torch.empty(slot.shape, dtype=slot.dtype, device="meta")
        new = Place(*place[:4], nn.Parameter(empty, place.tensor.requires_grad))
        rest = slot._replace(tied=tuple(each for each in slot.places if each is not place))
        choices: list[Choice] = []
        for choice in plan.choices:
            if choice.slot is slot:
                others = tuple(each for each in choice.other_sources if each is not source)
                choices.append(choice._replace(slot=rest, other_sources=others))
                choice = choice._replace(slot=slot_for([new]), source=source, other_sources=())
            choices.append(choice)
        inventory = plan.inventory._replace(
            slots=tuple(choice.slot for choice in choices),
            bases={view: rest if x is slot else x for view, x in plan.inventory.bases.items()},
            ties=(*plan.inventory.ties, (new, new.tensor)),
        )
        attributes = (*plan.attributes, *settings)
        return plan._replace(inventory=inventory, choices=tuple(choices), attributes=attributes)
    return plan
