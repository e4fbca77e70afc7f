"""Chooses each tensor's origin and dtype, in the order of the table in docs/weights.md."""

import fnmatch
from collections import Counter
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import torch

from ..._runtime.text import printable, some
from ..._runtime.torch_private.dispatch import no_torch_function
from ..._runtime.torch_private.modules import is_counter
from ..._runtime.torch_private.tensor_objects import is_wrapper
from ..checkpoint.contents import NO_SOURCE, Checkpoint
from ..checkpoint.quantisation import scale_layout
from ..deferred.history import Ref, has_record, is_defined, ref_of
from ..distributed import recorded_shard
from ..errors import MaterializeError
from ..hooks import trace_init_hooks
from ..libraries import libraries_of
from ..model import BUFFER, ITEM, PARAMETER, Inventory, Slot, recomputed_by
from ..names import components, unwrapped
from ..options import LoadOptions
from .faults import refuse_no_match
from .keys import sources_by_slot
from .load_plan import (
    DERIVED,
    INITIALIZED,
    KEPT,
    LOADED,
    MISSING,
    VIEW,
    Choice,
    LoadPlan,
    Problem,
    SourceTensor,
)


def first_draft(inventory: Inventory, checkpoint: Checkpoint, options: LoadOptions) -> LoadPlan:
    """Start a plan from the model and the options alone."""
    if inventory.outsiders:
        raise MaterializeError(
            "The model holds modules that are on the meta device, but are not registered as "
            f"submodules: {some(inventory.outsiders)}. They would have no values. First call "
            "materialize on each of them, or register them, as nn.ModuleList does."
        )
    names = {p.name: slot for slot in inventory.slots for p in slot.places if p.kind <= BUFFER}
    libraries, fresh = libraries_of(inventory.modules), _named_by(options.init, inventory.slots)
    changes_keys = options.prefix or options.rename or options.convert or options.ignore
    if checkpoint is NO_SOURCE and (changes_keys or options.dtype == "checkpoint"):
        raise ValueError(
            "ignore, convert, prefix, rename and dtype='checkpoint' need a source; none was given."
        )
    plan = LoadPlan(inventory, checkpoint, options, libraries, MappingProxyType(names), fresh)
    return plan._replace(unused=tuple(checkpoint.entries))


def _named_by(patterns: tuple[str, ...], slots: Sequence[Slot]) -> frozenset[Slot]:
    if not patterns:
        return frozenset()
    by_name: dict[str, list[Slot]] = {}
    for slot in slots:
        for place in slot.places:
            for name in {place.name, unwrapped(place.name)}:
                while name:  # A module's name stands for all that is under it.
                    by_name.setdefault(name, []).append(slot)
                    name = name.rpartition(".")[0]
    named: set[Slot] = set()
    for pattern in patterns:
        names = [pattern.removesuffix(".")]
        if names[0] not in by_name:
            names = [name for name in by_name if fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise MaterializeError(_explain_unmatched(pattern, list(by_name)))
        for name in names:
            named.update(by_name[name])
    return frozenset(named)


def _explain_unmatched(pattern: str, names: list[str]) -> str:
    import difflib

    near = [name for name in names if name.endswith(f".{pattern}")]
    near = near or difflib.get_close_matches(pattern, names[:2000], 3)
    outermost = [name for name in names if "." not in name]
    hint = f"Did you mean {some(near, 3)}?" if near else f"It has {some(outermost, 8) or 'none'}."
    return f"init='{printable(pattern)}' matches no tensor of the model. {hint}"


def choose_origins(plan: LoadPlan, seeds: torch.Generator) -> LoadPlan:
    """Decide for each slot whether it is loaded, kept, initialised or missing."""
    # What `convert` computes from values at once has no keys, just as a hook's default has none.
    if not any(s.keys or plan.options.convert for _, each in sources_by_slot(plan) for s in each):
        refuse_no_match(plan)
    chosen = {
        slot: _loaded(slot, each) if each and slot not in plan.fresh else _without_key(plan, slot)
        for slot, each in sources_by_slot(plan)
    }
    for slot in _optional(plan, chosen):
        chosen[slot] = None if slot.is_meta else Choice(slot, KEPT, slot.dtype)
    to_make = [slot for slot, choice in chosen.items() if choice is None]
    refs, reset = _initial_values(plan, to_make, seeds)
    chosen |= {slot: _initialised(plan, slot, refs.get(slot)) for slot in to_make}
    choices = tuple(filter(None, chosen.values()))

    used = {key for choice in choices if choice.source for key in choice.source.keys}
    used.update(key for choice in choices for s in choice.other_sources for key in s.keys)
    used.update(*(s.keys for s in plan.extra_state.values() if isinstance(s, SourceTensor)))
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


def _optional(plan: LoadPlan, chosen: Mapping[Slot, Choice | None]) -> list[Slot]:
    """Return the absent slots that the model's library does not expect in a checkpoint."""
    found = []
    for library in plan.libraries:
        names = {
            slot: [library.own_name(place.name) for place in slot.places]
            for slot, choice in chosen.items()
            if choice and choice.problem is Problem.NOT_IN_CHECKPOINT
            if slot.name.startswith(library.prefix)
        }
        optional = library.may_be_missing([name for each in names.values() for name in each])
        found += [slot for slot in names if optional.issuperset(names[slot])]
    return found


def _without_key(plan: LoadPlan, slot: Slot) -> Choice | None:
    """Choose for a slot that is not loaded. Return None if it must be initialised."""
    is_fresh = slot in plan.fresh
    if slot in plan.inventory.bases:
        return Choice(slot, VIEW, slot.dtype)
    if recomputed_by(slot) is not None:
        return Choice(slot, DERIVED, slot.dtype)
    needs_key = slot.is_saved and plan.checkpoint is not NO_SOURCE and not is_fresh
    if needs_key and (slot.is_meta or plan.options.strict is not False) and not _is_counter(slot):
        return _missing(slot, Problem.NOT_IN_CHECKPOINT)
    if not slot.is_meta and not (is_fresh and slot.is_saved):
        return Choice(slot, KEPT, slot.dtype)
    return None


def _loaded(slot: Slot, sources: tuple[SourceTensor, ...]) -> Choice:
    """Choose to load a slot from these tensors, or mark it missing if one does not fit."""
    for source in sources:
        entry = source.entry
        # Old versions of torch saved a scalar with one axis.
        if entry.shape != slot.shape and (slot.shape or entry.shape != (1,)):
            is_empty = (0,) in (entry.shape, slot.shape)
            return _missing(slot, Problem.EMPTY_SHAPE if is_empty else Problem.WRONG_SHAPE, source)
        if entry.dtype != slot.dtype and _changes_kind(slot, entry.dtype):
            return _missing(slot, Problem.WRONG_KIND, source)
        if source.scale is not None:
            scale_layout(source.keys[0], entry, source.scale)
    if not slot.is_sharded and is_wrapper(slot.tensor):
        return _missing(slot, Problem.WRAPPED, *sources)
    return Choice(slot, LOADED, slot.dtype, sources[0], sources[1:])


def _missing(slot: Slot, problem: Problem, *sources: SourceTensor) -> Choice:
    first = sources[0] if sources else None
    return Choice(slot, MISSING, slot.dtype, first, sources[1:], problem=problem)


def _initial_values(
    plan: LoadPlan, slots: list[Slot], seeds: torch.Generator
) -> tuple[dict[Slot, Ref], list[Slot]]:
    """Return how to make each slot that can be made, and those that `reset_parameters()` makes."""
    recorded = {slot: _recorded(slot) for slot in slots}
    refs = {slot: ref for slot, ref in recorded.items() if ref and is_defined(ref)}
    modules = plan.inventory.modules
    rest = [s for s in slots if s not in refs and not _is_counter(s)]
    refs |= trace_init_hooks(modules, seeds, rest, use_reset=False)
    named = [s for s in slots if s not in refs and s in plan.fresh and not recorded[s]]
    if not (named and any(s.is_meta and not _recorded(s) for s in plan.inventory.slots)):
        return refs, []
    named = [s for s in named if s.is_meta or s.kind == PARAMETER]
    reset = trace_init_hooks(modules, seeds, named, use_reset=True)
    return refs | reset, list(reset)


def _initialised(plan: LoadPlan, slot: Slot, ref: Ref | None) -> Choice:
    """Use the recorded initialiser; else the real value; else a key of that name."""
    if ref is not None or _is_counter(slot):
        return Choice(slot, INITIALIZED, slot.dtype, ref=ref)
    if not slot.is_meta:
        return Choice(slot, KEPT, slot.dtype)
    # A tensor outside the state dict may have a key, which some older version saved.
    for place in () if slot in plan.fresh else slot.places:
        source = plan.sources.get(place.name)
        if source and place.kind != ITEM and source.entry.shape == slot.shape:
            return Choice(slot, LOADED, slot.dtype, source)
    return _missing(slot, Problem.NEVER_WRITTEN if _recorded(slot) else Problem.NO_RECORD)


def _recorded(slot: Slot) -> Ref | None:
    with no_torch_function():
        if slot.is_sharded:
            return recorded_shard(slot)
        tensor = slot.tensor
        return ref_of(tensor) if not is_wrapper(tensor) and has_record(tensor) else None


def _is_counter(slot: Slot) -> bool:
    return is_counter(slot.module, slot.leaf)


def _changes_kind(slot: Slot, dtype: torch.dtype) -> bool:
    """Return True if a cast from `dtype` would change what the numbers mean.

    Masks have been saved as floats and as bytes; weights saved as integers are quantised.
    """
    if dtype.is_complex:
        return not slot.dtype.is_complex
    is_number = slot.dtype.is_floating_point or slot.dtype.is_complex
    return slot.kind == PARAMETER and is_number != dtype.is_floating_point


def choose_dtypes(plan: LoadPlan) -> LoadPlan:
    """Apply the `dtype` option to the state dict's floating tensors."""
    wanted = plan.options.dtype
    if wanted is None:
        return plan
    floating = [c for c in plan.choices if c.slot.is_saved and c.dtype.is_floating_point]
    if isinstance(wanted, torch.dtype):
        dtypes = {choice.slot: wanted for choice in floating} | _as_libraries_ask(plan, wanted)
        dtypes |= {slot: slot.dtype for slot in _own_fp8([choice.slot for choice in floating])}
    else:
        dtypes = _as_in_checkpoint(floating)
    choices = [Choice(c.slot, c.origin, dtypes.get(c.slot, c.dtype), *c[3:]) for c in plan.choices]
    return plan._replace(choices=tuple(choices))


def _as_libraries_ask(plan: LoadPlan, wanted: torch.dtype) -> dict[Slot, torch.dtype]:
    dtypes: dict[Slot, torch.dtype] = {}
    for library in plan.libraries:
        slots = {
            library.own_name(place.name): slot
            for slot in plan.inventory.slots
            for place in slot.places
            if slot.dtype.is_floating_point and place.name.startswith(library.prefix)
        }
        dtypes |= {slots[name]: dtype for name, dtype in library.dtypes(slots, wanted).items()}
    return dtypes


def _own_fp8(slots: list[Slot]) -> list[Slot]:
    """Return the fp8 weights that the model scales itself, and their scales."""
    weights = [slot for slot in slots if slot.dtype.itemsize == 1]
    owners = {id(slot.module) for slot in weights}
    scales = [x for x in slots if id(x.module) in owners and "scal" in x.leaf]
    scaling = {id(slot.module) for slot in scales}
    return [slot for slot in weights if id(slot.module) in scaling] + scales


def _as_in_checkpoint(choices: list[Choice]) -> dict[Slot, torch.dtype]:
    dtypes = {}
    sizes: Counter[torch.dtype] = Counter()
    for choice in choices:
        source = choice.source if choice.origin == LOADED else None
        # A scaled weight is multiplied out, so the file's 8 bits cannot hold it.
        if source and source.keys and not source.is_scaled and source.entry.dtype.is_floating_point:
            dtypes[choice.slot] = dtype = source.entry.dtype
            if dtype.itemsize > 1:
                sizes[dtype] += choice.slot.shape.numel()
    if sizes:  # A new head must match the body, or the first forward pass fails.
        for choice in choices:
            if choice.origin == INITIALIZED or (choice.source and choice.source.is_scaled):
                dtypes[choice.slot] = sizes.most_common(1)[0][0]
    return dtypes
