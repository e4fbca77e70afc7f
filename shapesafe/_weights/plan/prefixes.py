"""Finds the one prefix that makes a checkpoint's keys the model's names."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NoReturn

from ..._runtime.text import printable, some
from ..errors import MaterializeError
from ..model.slots import PARAMETER, Slot
from .plan import Prefix, Source
from .spellings import other_spellings, without_inner_wrappers

# A second prefix fits too if it has this share of the best one's parameters. An EMA copy often
# lacks the buffers and frozen layers, so asking for all of them would choose silently.
RIVAL_SHARE = 0.75


def choose_prefix(
    given: str | None, sources: Mapping[str, Source], names: dict[str, Slot]
) -> Prefix:
    """`names` holds every name in the model's state dict."""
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
    choices = [f"'{printable(p.text)}' ({n} of {slots} tensors)" for p, n in counts.items()]
    raise MaterializeError(
        f"The checkpoint fits the model under more than one prefix: {some(choices, 6)}. "
        f"Choose one, as in prefix='{printable(best.text)}'."
    )


def _all_present(sources: Mapping[str, Source], names: dict[str, Slot]) -> bool:
    absent = {names[name] for name in names.keys() - sources.keys()}
    return all(any(place.name in sources for place in slot.places) for slot in absent)


def _score(found: dict[Slot, str], sources: Mapping[str, Source]) -> tuple[int, int, int]:
    """Parameters of the right shape, tensors of the right shape, and names."""
    right = [slot for slot, key in found.items() if slot.shape == sources[key].entry.shape]
    return sum(slot.places[0].kind == PARAMETER for slot in right), len(right), len(found)


def _matches(keys: Collection[str], names: dict[str, Slot]) -> dict[Prefix, dict[Slot, str]]:
    """For every prefix that gives a key a tensor: each one's key. Linear in keys and names."""
    spelt = {other: slot for name, slot in names.items() for other in other_spellings(name)} | names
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
