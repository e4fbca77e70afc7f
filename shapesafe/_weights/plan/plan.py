"""A load's plan, as immutable data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..checkpoint.contents import EMPTY, Checkpoint, Entry
from ..deferred.history import Ref
from ..libraries.library import Library
from ..model.slots import Inventory, Slot
from ..options import Options

# A slot's origin. A view shares another slot's memory; a derived one is computed from others.
LOADED, KEPT, INITIALIZED, VIEW, DERIVED = "loaded", "kept", "initialized", "view", "derived"
MISSING = "missing"

# A module, the name of an attribute, and the value that a hook gave it.
Attribute = tuple[nn.Module, str, Any]


class Source(NamedTuple):
    """A value that the checkpoint offers: an entry, or what was converted from some."""

    name: str
    keys: tuple[str, ...]  # The checkpoint's keys that it reads; none for a hook's default.
    entry: Entry
    scale: Entry | None = None
    computed: Ref | None = None

    @property
    def is_scaled(self) -> bool:
        parts = self.entry.assembly.parts if self.entry.assembly else ()
        return any(scale is not None for scale in (self.scale, *(scale for _, scale in parts)))


class Prefix(NamedTuple):
    text: str = ""
    is_added: bool = False

    def apply(self, key: str) -> str | None:
        """The model's name for `key`, or None if the key lies outside the prefix."""
        if self.is_added:
            return self.text + key
        return key[len(self.text) :] if key.startswith(self.text) else None


class Choice(NamedTuple):
    """Where one slot's value comes from, and the dtype that it gets."""

    slot: Slot
    origin: str
    dtype: torch.dtype
    sources: tuple[Source, ...] = ()  # More than one if several tied names were saved.
    ref: Ref | None = None  # How an initialised value is made. A batch count has none.
    problem: str = ""  # Why a missing one has no value.


class Plan(NamedTuple):
    """The fields are in the order in which the steps of planning settle them."""

    inventory: Inventory
    checkpoint: Checkpoint | None
    options: Options
    libraries: tuple[Library, ...] = ()
    fresh: frozenset[Slot] = frozenset()  # What `init` names.
    renamed: Mapping[str, Source] = (
        EMPTY  # What the checkpoint offers, after `rename` and `convert`.
    )
    prefix: Prefix = Prefix()
    sources: Mapping[str, Source] = EMPTY  # The same by the model's names, after its load hooks.
    attributes: tuple[Attribute, ...] = ()  # What those hooks, and the libraries, set.
    extra_state: Mapping[str, Any] = EMPTY  # By the prefix of the module that takes it.
    absent_extra_state: tuple[str, ...] = ()
    choices: tuple[Choice, ...] = ()  # One for each slot.
    unused: tuple[str, ...] = ()  # The keys that no choice reads.
    warnings: tuple[str, ...] = ()  # The faults that `strict=False` lets pass.
    ends_in_eval_mode: bool = False
    notes: tuple[str, ...] = ()  # For the printed report.

    def noting(self, note: str) -> "Plan":
        return self._replace(notes=(*self.notes, note))
