"""Gives the checkpoint's keys the model's names."""

from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType

from torch import nn

from ..._runtime.text import printable, some
from ..checkpoint.contents import Entry, Unreadable
from ..checkpoint.scales import pair_scales, with_block_sizes
from ..errors import MaterializeError
from ..model.slots import BUFFER, Slot
from ..options import Rename
from .plan import Plan, Source
from .prefixes import choose_prefix
from .spellings import other_spellings, without_inner_wrappers


def rename_keys(plan: Plan) -> Plan:
    assert plan.checkpoint is not None
    entries = plan.checkpoint.entries
    pairs = _renamed(entries, plan.options.rename).items()
    renamed = {new: Source(new, (key,), entries[key]) for new, key in pairs}
    return plan._replace(renamed=MappingProxyType(renamed))


def apply_prefix(plan: Plan) -> Plan:
    names = plan.inventory.saved_names()
    prefix = choose_prefix(plan.options.prefix, plan.renamed, names)
    sources = plan.renamed
    if prefix.text:
        sources = {
            name: Source(name, source.keys, source.entry, source.scale, source.computed)
            for key, source in sources.items()
            if (name := prefix.apply(key)) is not None
        }
    sources = with_scales(sources, scales_of(plan), names)
    return plan._replace(prefix=prefix, sources=MappingProxyType(sources))


def scales_of(plan: Plan) -> dict[str, tuple[str, Entry, Entry]]:
    """By an fp8 weight's key: its scale's key and entry, and its own. Renaming may make pairs."""
    assert plan.checkpoint is not None
    keys = plan.checkpoint.scales
    if plan.options.rename is not None:
        entries = {n: s.entry for n, s in plan.renamed.items() if _is_as_saved(plan, s)}
        pairs = pair_scales(entries).items()
        keys = {**{plan.renamed[w].keys[0]: plan.renamed[s].keys[0] for w, s in pairs}, **keys}
    saved = plan.checkpoint.entries
    if len(keys) > len(plan.checkpoint.scales):
        saved = {**saved, **with_block_sizes(saved, keys, plan.checkpoint.folders)}
    return {weight: (scale, saved[scale], saved[weight]) for weight, scale in keys.items()}


def _is_as_saved(plan: Plan, source: Source) -> bool:
    assert plan.checkpoint is not None
    return len(source.keys) == 1 and source.entry is plan.checkpoint.entries[source.keys[0]]


def with_scales(
    sources: Mapping[str, Source],
    scales: dict[str, tuple[str, Entry, Entry]],
    names: Collection[str],
) -> dict[str, Source]:
    """Multiply each scale into its weight, unless the model has a place for the scale."""
    result = dict(sources)
    name_of = {s.keys[0]: name for name, s in sources.items() if len(s.keys) == 1} if scales else {}
    for weight, (scale, entry, values) in scales.items():
        if weight in name_of and name_of.get(scale) not in names:
            name = name_of[weight]
            if sources[name].entry is not values:  # It was converted, so its scale no longer fits.
                continue
            result[name] = Source(name, (weight, scale), sources[name].entry, entry)
            result.pop(name_of.get(scale, ""), None)
    return result


def find_extra_state(plan: Plan) -> Plan:
    """The saved extra state of each module that takes some: a `Source`, or any other object."""
    assert plan.checkpoint is not None
    modules, extras = plan.inventory.modules, plan.checkpoint.extras
    kinds = {type(module) for _, module in modules}
    kinds = {kind for kind in kinds if kind.set_extra_state is not nn.Module.set_extra_state}
    if not kinds:
        return plan
    keys = _renamed([key for key in extras if key.endswith("_extra_state")], plan.options.rename)
    saved = {plan.prefix.apply(new): extras[key] for new, key in keys.items()} | dict(plan.sources)
    wanted = {prefix: f"{prefix}_extra_state" for prefix, m in modules if type(m) in kinds}
    found = {prefix: saved[name] for prefix, name in wanted.items() if name in saved}
    for prefix, state in found.items():
        if isinstance(state, Unreadable):
            raise MaterializeError(
                f"'{printable(wanted[prefix])}' holds {state.name}, and nothing in a checkpoint is "
                "run. If you trust the file, allow all of its classes with "
                "torch.serialization.add_safe_globals, or load it yourself and pass its state dict."
            )
    if absent := [name for name in wanted.values() if name not in saved]:
        plan = plan.noting(f"not in the checkpoint, so left as built: {some(absent)}")
    return plan._replace(extra_state=MappingProxyType(found), absent_extra_state=tuple(absent))


def sources_by_slot(plan: Plan) -> dict[Slot, tuple[Source, ...]]:
    """What the checkpoint holds under a slot's saved names, or else under their other spellings."""
    sources = plan.sources
    found = {
        slot: tuple(
            [sources[p.name] for p in slot.places if p.kind <= BUFFER and p.name in sources]
        )
        for slot in plan.inventory.slots
    }
    unmatched = [slot for slot, each in found.items() if not each and slot.is_saved]
    if unmatched and sources:
        names = plan.inventory.saved_names()
        spare = {without_inner_wrappers(k): v for k, v in sources.items() if k not in names}
        for slot in unmatched:
            for name in [place.name for place in slot.places if place.kind <= BUFFER]:
                if others := [other for other in (name, *other_spellings(name)) if other in spare]:
                    found[slot] += (spare.pop(others[0])._replace(name=name),)
    return found


def count_filled(plan: Plan) -> int:
    """How many slots the sources give a value of the right shape."""
    found = sources_by_slot(plan).items()
    return sum(any(source.entry.shape == slot.shape for source in each) for slot, each in found)


def _renamed(keys: Iterable[str], rename: Rename | None) -> dict[str, str]:
    """Each key's new name -> the key."""
    if rename is None:
        return {key: key for key in keys}
    original: dict[str, str] = {}
    for key in keys:
        new = rename(key)
        if new is None:
            continue
        if not isinstance(new, str):
            raise TypeError(
                f"rename must return a string, or None to drop the key; for '{printable(key)}' "
                f"it returned a {type(new).__name__}."
            )
        if original.setdefault(new, key) != key:
            raise MaterializeError(
                f"rename turns both '{printable(original[new])}' and '{printable(key)}' into "
                f"'{printable(new)}'. Drop one of them, with a function that returns None for it."
            )
    return original
