"""Gives each tensor of the model its key in the checkpoint."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from .checkpoint import Checkpoint, Entry, pair_scales, scaled_key
from .checkpoint.text import printable, some
from .deferred import Ref
from .errors import MaterializeError
from .inventory import BUFFER, ITEM, Slot
from .options import Rename
from .prefixes import Prefix, choose_prefix
from .spellings import other_spellings, without_inner_wrappers

# Whole words: `inv_scale`, `block_scale` and `scale_factor` hold "v", "k" and "act" by chance.
_OF_ACTIVATIONS = frozenset(
    {"act", "activation", "input", "inputs", "k", "kv", "output", "outputs", "prob", "q", "v"}
)


class Source(NamedTuple):
    """A value that the checkpoint offers: an entry, or what a load hook computed from some."""

    # The checkpoint's keys that it reads; none for a default that a hook supplied.
    keys: tuple[str, ...]
    entry: Entry
    scale: Entry | None = None
    computed: Ref | None = None
    # The model's name that it was matched to.
    name: str = ""


class Keys:
    """A checkpoint's contents under the model's names, after `rename` and the prefix."""

    def __init__(
        self, checkpoint: Checkpoint, slots: list[Slot], prefix: str | None, rename: Rename | None
    ) -> None:
        self.checkpoint = checkpoint
        self.rename = rename
        self.names = {p.name: slot for slot in slots for p in slot.places if p.kind <= BUFFER}
        entries, scales = checkpoint.entries, checkpoint.scales
        self.original = _renamed(entries, rename)
        if rename is not None:
            entries = {key: entries[old] for key, old in self.original.items()}
            pairs = pair_scales(entries).items()
            scales = {**{self.original[k]: self.original[s] for k, s in pairs}, **scales}
        self.prefix: Prefix = choose_prefix(prefix, entries, self.names)
        self.state: dict[str, Any] = {}
        for key, old in self.original.items():
            name = self.prefix.apply(key)
            if name is not None:
                self.state[name] = Source((old,), entries[key], None, None, name)
        if scales:
            self._attach(scales)

    def _attach(self, scales: Mapping[str, str]) -> None:
        """Multiply each scale into its weight, unless the model has a place for the scale."""
        name_of = {source.keys[0]: name for name, source in self.state.items()}
        for weight, scale in scales.items():
            if weight in name_of and name_of.get(scale) not in self.names:
                name, entries = name_of[weight], self.checkpoint.entries
                self.state[name] = Source(
                    (weight, scale), entries[weight], entries[scale], None, name
                )
                self.state.pop(name_of.get(scale, ""), None)

    def extras(self) -> dict[str, Any]:
        """The modules' extra state that is not a tensor, by the model's names."""
        keys = [key for key in self.checkpoint.extras if key.endswith("_extra_state")]
        names = {self.prefix.apply(key): old for key, old in _renamed(keys, self.rename).items()}
        return {name: self.checkpoint.extras[old] for name, old in names.items() if name}

    def metadata(self, prefix: str) -> dict[str, Any]:
        """What `state_dict()` noted of the module at `prefix`, such as its version."""
        text = self.prefix.text
        key = prefix.removeprefix(text) if self.prefix.is_added else text + prefix
        for outer, table in self.checkpoint.metadata.items():
            noted = table.get(key[len(outer) : -1]) if key.startswith(outer) else None
            if isinstance(noted, Mapping):
                return {k: v for k, v in noted.items() if k != "assign_to_params_buffers"}
        return {}

    def assign(self, slots: list[Slot]) -> None:
        """Set each slot's `sources`."""
        state, names = self.state, self.names
        unmatched = []
        for slot in slots:
            found = [state[p.name] for p in slot.places if p.kind <= BUFFER and p.name in state]
            slot.sources = tuple(found)
            if not found and slot.is_saved:
                unmatched.append(slot)
        if not unmatched:
            return
        spare = {without_inner_wrappers(k): v for k, v in state.items() if k not in names}
        for slot in unmatched:
            for place in slot.places:
                if place.kind <= BUFFER:
                    for other in (place.name, *other_spellings(place.name)):
                        if other in spare:
                            slot.sources += (spare.pop(other)._replace(name=place.name),)
                            break

    def last_resort(self, slot: Slot) -> tuple[Source, ...]:
        """A key for a tensor outside the state dict, which some older version did save."""
        found = (self.state.get(place.name) for place in slot.places if place.kind != ITEM)
        return tuple(s for s in found if s is not None and s.entry.shape == slot.shape)[:1]

    def refuse_no_match(self, model: nn.Module) -> None:
        tried = f", with prefix '{printable(self.prefix.text)}'" if self.prefix.text else ""
        keys = f"The checkpoint has {some(list(self.original))}" if self.original else ""
        raise MaterializeError(
            f"Nothing matches: no key of the checkpoint names a tensor of the model{tried}. "
            f"{keys or 'The checkpoint has no tensors'}; the model ({type(model).__name__}) has "
            f"{some(list(self.names)) or 'none'}.\nThe file is for another model, or in another "
            "library's layout. Convert it, or map its names with rename= or prefix=."
        )

    def refuse_stray_scales(self, used: set[str], unused: list[str]) -> None:
        """A weight loaded without its scale is thousands of times too large."""
        offered = set(self.original.values())
        suspects = [key for key in unused if "scal" in key.lower() and key in offered]
        if not suspects:
            return
        entries = self.checkpoint.entries
        scaled: set[str] = set()
        unscaled: set[str] = set()
        for key in used:
            if entries[key].dtype.itemsize == 1 and entries[key].dtype.is_floating_point:
                (scaled if key in self.checkpoint.scales else unscaled).add(key.rpartition(".")[0])
        stray = [
            key
            for key in suspects
            if scaled_key(key) in used
            or _may_scale_one_of(unscaled, key)
            # A second factor, such as `weight_scale_2` or `weight_global_scale`.
            or (_may_scale_one_of(scaled, key) and "weight" in key.rpartition(".")[2])
        ]
        if stray:
            raise MaterializeError(
                f"The checkpoint has scales that nothing consumed: {some(stray)}. Their weights "
                "would load unscaled, and so wrong. Dequantise the checkpoint with the library "
                "that wrote it; or, if the scales are stale, drop them with a rename= function "
                "that returns None for them."
            )


def _may_scale_one_of(modules: set[str], key: str) -> bool:
    """Whether `key` is a scale, in an unknown spelling, beside an fp8 weight of these modules."""
    module, _, leaf = key.rpartition(".")
    words = set(re.findall("[a-z]+", leaf.lower()))
    is_scale = any(word.endswith(("scale", "scales", "scaler", "scaling")) for word in words)
    if module not in modules:  # Perhaps under a quantiser: `proj.input_quantizer._scale`.
        module, _, owner = module.rpartition(".")
        words.update(owner.split("_") if owner.endswith("quantizer") else ())
    return module in modules and is_scale and not words & _OF_ACTIVATIONS


def _renamed(keys: Any, rename: Rename | None) -> dict[str, str]:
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
