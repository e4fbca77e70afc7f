"""Matches the checkpoint's keys to the model's names: renames, prefixes and other spellings."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import NoReturn

from torch import nn

from ..._runtime.text import printable, some
from ..checkpoint.contents import Unreadable
from ..checkpoint.quantisation import pair_scales, with_block_sizes
from ..errors import MaterializeError
from ..model import BUFFER, PARAMETER, Slot, classes_of
from ..names import unwrapped, without_inner_wrappers
from ..options import Rename
from .load_plan import LoadPlan, Prefix, SourceTensor

# A second prefix fits too if it has this share of the best one's parameters. An EMA copy often
# lacks the buffers and frozen layers, so asking for all of them would choose silently.
RIVAL_SHARE = 0.75

_PARAMETRIZED = r"(.*)parametrizations\.(\w+)\.original([01])"
_OLD_LEAVES = {"weight": "gamma", "bias": "beta"}


def rename_keys(plan: LoadPlan) -> LoadPlan:
    """Add the checkpoint's tensors to the plan, under the names that `rename` gives them."""
    entries = plan.checkpoint.entries
    pairs = _renamed(entries, plan.options.rename)
    renamed = {new: SourceTensor(new, (key,), entries[key]) for new, key in pairs}
    return plan._replace(renamed=MappingProxyType(renamed))


def apply_prefix(plan: LoadPlan) -> LoadPlan:
    """Choose the prefix, give each tensor the model's name, and pair fp8 weights with scales."""
    prefix = choose_prefix(plan.options.prefix, plan.renamed, plan.names)
    sources = with_scales(plan, sources_under(plan, prefix), plan.names)
    return plan._replace(prefix=prefix, sources=MappingProxyType(sources))


def sources_under(plan: LoadPlan, prefix: Prefix) -> Mapping[str, SourceTensor]:
    """Return the checkpoint's tensors that lie inside `prefix`, by the names that it gives them."""
    if not prefix.text:
        return plan.renamed
    return {
        name: SourceTensor(name, source.keys, source.entry, source.scale, source.computed)
        for key, source in plan.renamed.items()
        if (name := prefix.apply(key)) is not None
    }


def with_scales(
    plan: LoadPlan, sources: Mapping[str, SourceTensor], names: Collection[str]
) -> Mapping[str, SourceTensor]:
    """Multiply each scale into its weight, unless the scale is one of `names`."""
    saved, pairs = plan.checkpoint.entries, plan.checkpoint.scales
    if plan.options.rename is not None:  # A scale may be spelt as one only under its new name.
        key_of = {name: s.keys[0] for name, s in plan.renamed.items() if len(s.keys) == 1}
        entries = {
            n: saved[key] for n, key in key_of.items() if plan.renamed[n].entry is saved[key]
        }
        pairs = {**{key_of[w]: key_of[s] for w, s in pair_scales(entries).items()}, **pairs}
    if not pairs:
        return sources
    scales = saved
    if len(pairs) > len(plan.checkpoint.scales):
        scales = {**saved, **with_block_sizes(saved, pairs, plan.checkpoint.folders)}
    result = dict(sources)
    name_of = {source.keys[0]: name for name, source in sources.items() if len(source.keys) == 1}
    for weight, scale in pairs.items():
        name = name_of.get(weight)
        # The scale of a weight that was converted no longer fits it.
        if name and sources[name].entry is saved[weight] and name_of.get(scale) not in names:
            result[name] = SourceTensor(name, (weight, scale), saved[weight], scales[scale])
            result.pop(name_of.get(scale, ""), None)
    return result


def find_extra_state(plan: LoadPlan) -> LoadPlan:
    """Find the saved extra state of each module that takes some: a tensor, or any other object."""
    modules, extras = plan.inventory.modules, plan.checkpoint.extras
    kinds = {k for k in classes_of(modules) if k.set_extra_state is not nn.Module.set_extra_state}
    if not kinds:
        return plan
    keys = _renamed([key for key in extras if key.endswith("_extra_state")], plan.options.rename)
    saved = {plan.prefix.apply(new): extras[key] for new, key in keys} | dict(plan.sources)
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


def sources_by_slot(plan: LoadPlan) -> Iterator[tuple[Slot, tuple[SourceTensor, ...]]]:
    """Yield each slot, with what is under its saved names or else under their other spellings."""
    sources, names, spare = plan.sources, plan.names, None
    for slot in plan.inventory.slots:
        found: tuple[SourceTensor, ...] = ()
        for place in slot.places:
            if place.kind <= BUFFER and place.name in sources:
                found += (sources[place.name],)
        if not found and slot.is_saved and sources:
            if spare is None:
                spare = {without_inner_wrappers(k): v for k, v in sources.items() if k not in names}
            for name in [place.name for place in slot.places if place.kind <= BUFFER]:
                if others := [other for other in (name, *other_spellings(name)) if other in spare]:
                    found += (spare.pop(others[0])._replace(name=name),)
        yield slot, found


def count_filled(plan: LoadPlan) -> int:
    """Return how many slots the sources give a value of the right shape."""
    found = sources_by_slot(plan)
    return sum(any(source.entry.shape == slot.shape for source in each) for slot, each in found)


def _renamed(keys: Collection[str], rename: Rename | None) -> Iterable[tuple[str, str]]:
    """Return pairs of a new name and its key, without the keys that `rename` drops."""
    if rename is None:
        return zip(keys, keys, strict=True)
    original: dict[str, str] = {}
    for key in keys:
        if (new := rename(key)) is None:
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
    return original.items()


def choose_prefix(
    given: str | None, sources: Mapping[str, SourceTensor], names: Mapping[str, Slot]
) -> Prefix:
    """Return the one prefix to add or strip so that the keys become the state dict's `names`."""
    if given == "" or (given is None and _all_present(sources, names)):
        return Prefix()
    matches = _matches(sources.keys(), names)
    if given is not None:
        text = given if given.endswith(".") else f"{given}."
        stripped, added = Prefix(text), Prefix(text, is_added=True)
        if len(matches[stripped]) != len(matches[added]):
            return max(stripped, added, key=lambda prefix: len(matches[prefix]))
        return stripped if any(key.startswith(text) for key in sources) else added

    slots = len(set(names.values()))
    # One `norm.weight` in another library's layout is chance, and no sign of a prefix.
    fitting = [
        prefix
        for prefix, found in matches.items()
        if not prefix.text or 2 * len(found) >= slots or 2 * len(found) > len(sources)
    ]
    scores = {prefix: _score(matches[prefix], sources) for prefix in fitting}
    best = max(fitting, key=lambda prefix: (scores[prefix], not prefix.text), default=Prefix())
    if not best.text:
        return best
    level = next(index for index, count in enumerate(scores[best]) if count)
    rivals = [p for p in fitting if scores[p][level] >= RIVAL_SHARE * scores[best][level]]
    # Round a compiled model, two prefixes can give every tensor the same key.
    rivals = [p for p in rivals if p == best or matches[p] != matches[best]]
    if len(rivals) > 1:
        refuse_rivals({prefix: len(matches[prefix]) for prefix in rivals}, best, slots)
    return best


def refuse_rivals(counts: Mapping[Prefix, int], best: Prefix, slots: int) -> NoReturn:
    """Raise because the checkpoint fits the model under several prefixes."""
    choices = [f"'{printable(p.text)}' ({n} of {slots} tensors)" for p, n in counts.items()]
    raise MaterializeError(
        f"The checkpoint fits the model under more than one prefix: {some(choices, 6)}. "
        f"Choose one, as in prefix='{printable(best.text)}'."
    )


def _all_present(sources: Mapping[str, SourceTensor], names: Mapping[str, Slot]) -> bool:
    absent = {slot for name, slot in names.items() if name not in sources}
    return all(any(place.name in sources for place in slot.places) for slot in absent)


def _score(found: dict[Slot, str], sources: Mapping[str, SourceTensor]) -> tuple[int, int, int]:
    """Count the parameters of the right shape, the tensors of the right shape, and all matches."""
    right = [slot for slot, key in found.items() if slot.shape == sources[key].entry.shape]
    return sum(slot.kind == PARAMETER for slot in right), len(right), len(found)


def _matches(keys: Collection[str], names: Mapping[str, Slot]) -> dict[Prefix, dict[Slot, str]]:
    """Return the key that each slot gets under each possible prefix, in linear time."""
    spelt = {other: slot for name, slot in names.items() for other in other_spellings(name)}
    spelt.update(names.items())
    stripped: dict[str, dict[Slot, str]] = defaultdict(dict)
    added: dict[str, dict[Slot, str]] = defaultdict(dict)
    # A key may be megabytes of dots; no ending much longer than a name can match one.
    limit = 2 * max(map(len, spelt), default=0) + 64
    for key in keys:
        ending = key if len(key) <= limit else key[-limit:].partition(".")[2]
        while ending:
            slot = spelt.get(ending)
            if slot is None and "._" in ending:
                slot = spelt.get(without_inner_wrappers(ending))
            if slot is not None:
                stripped[key[: -len(ending)]][slot] = key
            ending = ending.partition(".")[2]
    for name, slot in spelt.items():
        ending = name
        while ending := ending.partition(".")[2]:
            if ending in keys:
                added[name[: -len(ending)]][slot] = ending
    matches: dict[Prefix, dict[Slot, str]] = defaultdict(dict)
    matches.update((Prefix(text), found) for text, found in stripped.items())
    matches.update((Prefix(text, is_added=True), found) for text, found in added.items())
    return matches


def other_spellings(name: str) -> list[str]:
    """Return the keys, besides `name` itself, that may hold the model's tensor `name`."""
    bare = unwrapped(name)
    found = [bare] if bare != name else []
    leaf = bare.rpartition(".")[2]
    module = bare[: len(bare) - len(leaf)]
    if leaf in _OLD_LEAVES:
        found.append(module + _OLD_LEAVES[leaf])
    elif leaf.endswith(("_g", "_v")):
        found.append(f"{module}parametrizations.{leaf[:-2]}.original{'gv'.index(leaf[-1])}")
    elif leaf.startswith("original") and (match := re.fullmatch(_PARAMETRIZED, bare)):
        found.append(f"{match[1]}{match[2]}_{'gv'[int(match[3])]}")
    return found
