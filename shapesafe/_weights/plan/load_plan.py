"""Defines a load's plan as immutable data, and derives the `Report` from it."""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

import torch

from ..checkpoint.contents import EMPTY, Checkpoint, Entry
from ..deferred.history import Ref, replay
from ..libraries import Library
from ..model import Attribute, Inventory, Slot
from ..options import LoadOptions
from ..read.jobs import Request
from ..read.reader import load_one
from ..report import Report

# A slot's origin. A view shares another slot's memory; a derived one is computed from others.
LOADED, KEPT, INITIALIZED, VIEW, DERIVED = "loaded", "kept", "initialized", "view", "derived"
MISSING = "missing"


class Problem(Enum):
    """Says why a tensor has no value, in the words of the error."""

    NOT_IN_CHECKPOINT = "not in the checkpoint"
    WRONG_SHAPE = "of another shape in the checkpoint"
    EMPTY_SHAPE = "empty, of shape (0,), in the checkpoint or in the model"
    WRONG_KIND = "of another kind of number in the checkpoint"
    WRAPPED = "held by a tensor subclass that only its own library can fill"
    NO_RECORD = "on the meta device with no record of how they were made, and no hook sets them"
    NEVER_WRITTEN = (
        "left wholly or partly uninitialised by their constructor, and no hook sets them"
    )


class SourceTensor(NamedTuple):
    """Describes a tensor that the source offers: an entry, or what was converted from some."""

    name: str
    keys: tuple[str, ...]  # The checkpoint's keys that it reads; none for a hook's default.
    entry: Entry
    scale: Entry | None = None
    computed: Ref | None = None

    @property
    def is_scaled(self) -> bool:
        parts = self.entry.assembly.parts if self.entry.assembly else ()
        return any(scale is not None for scale in (self.scale, *(scale for _, scale in parts)))

    @property
    def key(self) -> str:
        """Return what the checkpoint calls it, for an error."""
        return self.keys[0] if self.keys else self.name

    @property
    def dtype(self) -> torch.dtype:
        return self.entry.dtype if self.scale is None else torch.float32

    def read(self) -> torch.Tensor:
        """Return its value, on the CPU."""
        if self.computed is not None:
            return replay(self.computed)
        return load_one(Request(self.key, self.entry, self.dtype, self.scale))


class Prefix(NamedTuple):
    """Holds the text that is added to every key, or stripped from it."""

    text: str = ""
    is_added: bool = False

    def apply(self, key: str) -> str | None:
        """Return the model's name for `key`, or None if the key lies outside the prefix."""
        if self.is_added:
            return self.text + key
        return key[len(self.text) :] if key.startswith(self.text) else None


class Choice(NamedTuple):
    """Says where one slot's value comes from, and the dtype that it gets."""

    slot: Slot
    origin: str
    dtype: torch.dtype
    source: SourceTensor | None = None
    other_sources: tuple[SourceTensor, ...] = ()  # If several tied names were saved.
    ref: Ref | None = None  # How an initialised value is made. A batch count has none.
    problem: Problem | None = None  # Why a missing one has no value.

    @property
    def sources(self) -> tuple[SourceTensor, ...]:
        return () if self.source is None else (self.source, *self.other_sources)


class LoadPlan(NamedTuple):
    """Holds all that a load will do. The fields are in the order in which planning sets them."""

    inventory: Inventory
    checkpoint: Checkpoint
    options: LoadOptions
    libraries: tuple[Library, ...] = ()
    names: Mapping[str, Slot] = EMPTY  # Every name in the model's state dict.
    fresh: frozenset[Slot] = frozenset()  # What `init` names.
    renamed: Mapping[str, SourceTensor] = EMPTY  # The checkpoint after `rename` and `convert`.
    prefix: Prefix = Prefix()
    sources: Mapping[str, SourceTensor] = EMPTY  # By the model's names, after its load hooks.
    attributes: tuple[Attribute, ...] = ()  # What those hooks, and the libraries, set.
    extra_state: Mapping[str, object] = EMPTY  # By the prefix of the module that takes it.
    absent_extra_state: tuple[str, ...] = ()
    choices: tuple[Choice, ...] = ()  # One for each slot.
    unused: tuple[str, ...] = ()  # The keys that no choice reads.
    warnings: tuple[str, ...] = ()  # The faults that `strict=False` lets pass.
    ends_in_eval_mode: bool = False
    notes: tuple[str, ...] = ()  # For the printed report.

    def noting(self, note: str) -> "LoadPlan":
        return self._replace(notes=(*self.notes, note))


def report_of(plan: LoadPlan) -> Report:
    """Return the report of as much as has been planned."""
    report = Report()
    # Each other origin is the name of its list.
    lists = vars(report) | {DERIVED: report.initialized, VIEW: report.tied}
    for choice in plan.choices:
        slot, origin, source = choice.slot, choice.origin, choice.source
        name = slot.name
        if origin == LOADED and source is not None:
            name, origin = source.name, LOADED if source.keys else INITIALIZED
        lists[origin].append(name)
        if slot.tied:
            report.tied += [place.name for place in slot.tied if place.name != name]
    report.unused, report._notes = list(plan.unused), list(plan.notes)
    report.prefix, report._prefix_was_added = plan.prefix
    return report
