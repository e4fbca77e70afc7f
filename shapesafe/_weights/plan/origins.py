"""Gives each slot the first origin that it has, in the order of the table in docs/weights.md."""

from collections.abc import Callable

import torch

from ..._runtime.text import some
from ..._runtime.torch_private.dispatch import no_torch_function
from ..._runtime.torch_private.modules import is_counter
from ..._runtime.torch_private.tensor_objects import is_wrapper
from ..checkpoint.scales import scale_layout
from ..deferred.history import Ref, has_record, ref_of
from ..deferred.replay import is_defined
from ..distributed.sharding import recorded_shard
from ..model.slots import ITEM, PARAMETER, Slot
from ..report import components
from . import refusals
from .keys import sources_by_slot
from .plan import DERIVED, INITIALIZED, KEPT, LOADED, MISSING, VIEW, Choice, Plan, Source
from .spellings import unwrapped

# What the model's own methods would give these slots: `reset_parameters()` if the flag is set,
# and else the hooks of transformers and timm.
AskHooks = Callable[[list[Slot], bool], dict[Slot, Ref]]


def choose_origins(ask_hooks: AskHooks, plan: Plan) -> Plan:
    found = sources_by_slot(plan)
    # What `convert` computes from values at once has no keys, just as a hook's default has none.
    if not any(s.keys or plan.options.convert for sources in found.values() for s in sources):
        refusals.refuse_no_match(plan)
    chosen = {slot: _without_initialising(plan, slot, sources) for slot, sources in found.items()}
    for slot in _optional(plan, [choice for choice in chosen.values() if choice]):
        chosen[slot] = None if slot.is_meta else Choice(slot, KEPT, slot.dtype)
    to_make = [slot for slot, choice in chosen.items() if choice is None]
    refs, reset = _initial_values(plan, to_make, ask_hooks)
    chosen |= {slot: _initialised(plan, slot, refs.get(slot)) for slot in to_make}
    choices = tuple(filter(None, chosen.values()))

    used = {key for choice in choices for source in choice.sources for key in source.keys}
    used.update(key for s in plan.extra_state.values() if isinstance(s, Source) for key in s.keys)
    plan = plan._replace(choices=choices, unused=tuple([k for k in plan.unused if k not in used]))
    if reset:
        plan = plan.noting(
            f"reset_parameters() initialized {some(components([slot.name for slot in reset]))}; "
            "the constructor's values may differ, and deferred_init gives those"
        )
    kept = [choice.slot for choice in choices if choice.origin == KEPT]
    if real := components([slot.name for slot in kept if slot in plan.fresh and slot.is_saved]):
        plan = plan.noting(f"init names {some(real)}: real already, so kept and not loaded")
    return plan


def _optional(plan: Plan, choices: list[Choice]) -> list[Slot]:
    """The absent ones that the model's library does not expect in a checkpoint."""
    absent, found = [c.slot for c in choices if c.problem == refusals.NOT_IN_CHECKPOINT], []
    for library in plan.libraries:
        inside = [slot for slot in absent if slot.name.startswith(library.prefix)]
        names = {
            slot: [unwrapped(p.name.removeprefix(library.prefix)) for p in slot.places]
            for slot in inside
        }
        optional = library.may_be_missing([name for each in names.values() for name in each])
        found += [slot for slot in inside if optional.issuperset(names[slot])]
    return found


def _without_initialising(plan: Plan, slot: Slot, sources: tuple[Source, ...]) -> Choice | None:
    is_fresh = slot in plan.fresh
    if sources and not is_fresh:
        return _loaded(slot, sources)
    if slot in plan.inventory.bases:
        return Choice(slot, VIEW, slot.dtype)
    if slot.places[0].recomputed_by() is not None:
        return Choice(slot, DERIVED, slot.dtype)
    needs_key = slot.is_saved and plan.checkpoint is not None and not is_fresh
    if needs_key and (slot.is_meta or plan.options.strict is not False) and not _is_counter(slot):
        return _missing(slot, refusals.NOT_IN_CHECKPOINT)
    if not slot.is_meta and not (is_fresh and slot.is_saved):
        return Choice(slot, KEPT, slot.dtype)
    return None


def _loaded(slot: Slot, sources: tuple[Source, ...]) -> Choice:
    for source in sources:
        entry = source.entry
        # Old versions of torch saved a scalar with one axis.
        if entry.shape != slot.shape and (slot.shape or entry.shape != (1,)):
            is_empty = (0,) in (entry.shape, slot.shape)
            return _missing(slot, refusals.EMPTY if is_empty else refusals.WRONG_SHAPE, source)
        if entry.dtype != slot.dtype and _changes_kind(slot, entry.dtype):
            return _missing(slot, refusals.WRONG_KIND, source)
        if source.scale is not None:
            scale_layout(source.keys[0], entry, source.scale)
    if not slot.is_sharded and is_wrapper(slot.tensor):
        return _missing(slot, refusals.WRAPPED, *sources)
    return Choice(slot, LOADED, slot.dtype, sources)


def _missing(slot: Slot, problem: str, *sources: Source) -> Choice:
    return Choice(slot, MISSING, slot.dtype, sources, problem=problem)


def _initial_values(
    plan: Plan, slots: list[Slot], ask_hooks: AskHooks
) -> tuple[dict[Slot, Ref], list[Slot]]:
    """How to make those that can be made; and which of them `reset_parameters()` makes."""
    recorded = {slot: _recorded(slot) for slot in slots}
    refs = {slot: ref for slot, ref in recorded.items() if ref and is_defined(ref)}
    refs |= ask_hooks([s for s in slots if s not in refs and not _is_counter(s)], False)
    named = [s for s in slots if s not in refs and s in plan.fresh and not recorded[s]]
    if not (named and any(s.is_meta and not _recorded(s) for s in plan.inventory.slots)):
        return refs, []
    reset = ask_hooks([s for s in named if s.is_meta or s.places[0].kind == PARAMETER], True)
    return refs | reset, list(reset)


def _initialised(plan: Plan, slot: Slot, ref: Ref | None) -> Choice:
    """Or, with no `ref`, the last resorts."""
    if ref is not None or _is_counter(slot):
        return Choice(slot, INITIALIZED, slot.dtype, ref=ref)
    if not slot.is_meta:
        return Choice(slot, KEPT, slot.dtype)
    # A tensor outside the state dict may have a key, which some older version saved.
    for place in () if slot in plan.fresh else slot.places:
        source = plan.sources.get(place.name)
        if source and place.kind != ITEM and source.entry.shape == slot.shape:
            return Choice(slot, LOADED, slot.dtype, (source,))
    return _missing(slot, refusals.NEVER_WRITTEN if _recorded(slot) else refusals.NO_RECORD)


def _recorded(slot: Slot) -> Ref | None:
    with no_torch_function():
        if slot.is_sharded:
            return recorded_shard(slot)
        tensor = slot.tensor
        return ref_of(tensor) if not is_wrapper(tensor) and has_record(tensor) else None


def _is_counter(slot: Slot) -> bool:
    return is_counter(slot.places[0].module, slot.places[0].leaf)


def _changes_kind(slot: Slot, dtype: torch.dtype) -> bool:
    """Masks have been saved as floats and as bytes; weights saved as integers are quantised."""
    if dtype.is_complex:
        return not slot.dtype.is_complex
    is_number = slot.dtype.is_floating_point or slot.dtype.is_complex
    return slot.places[0].kind == PARAMETER and is_number != dtype.is_floating_point
