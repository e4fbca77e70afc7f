"""Decides, from headers alone, where the value of each tensor comes from."""

from __future__ import annotations

import fnmatch
import re
from collections import Counter
from typing import Any

import torch
from torch import nn

from .._runtime.torch_private.dispatch import no_torch_function
from .._runtime.torch_private.modules import is_counter
from .._runtime.torch_private.tensor_objects import is_wrapper
from . import refusals
from .checkpoint import Checkpoint, scale_layout
from .checkpoint.text import some
from .deferred import Ref, has_record, is_defined, ref_of
from .errors import MaterializeError
from .finishing import extra_state_of, recomputed_by
from .init_hooks import library_hooks, reset_methods, values_from
from .inventory import DERIVED, INITIALIZED, KEPT, LOADED, PARAMETER, VIEW, Modules, Slot
from .load_hooks import run_load_hooks
from .matching import Keys, Source
from .options import Options
from .report import Report, components
from .sharding import recorded_shard
from .spellings import unwrapped


class Plan:
    """Sets each slot's origin and dtype, and fills `report`. Raises if one has no value."""

    def __init__(
        self,
        modules: Modules,
        slots: list[Slot],
        checkpoint: Checkpoint | None,
        options: Options,
        seeds: torch.Generator,
        report: Report,
    ) -> None:
        self.modules, self.slots, self.options, self.report = modules, slots, options, report
        self.seeds = seeds
        self.keys: Keys | None = None
        # What load hooks set on their modules, and each module's saved extra state.
        self.attributes: list[tuple[nn.Module, str, Any]] = []
        self.extra_state: dict[str, Any] = {}
        self.problems: dict[Slot, str] = {}
        self.fresh = _named_by(options.init, slots)
        if checkpoint is not None:
            self._match(checkpoint)
        elif options.prefix or options.rename or options.dtype == "checkpoint":
            raise ValueError("prefix, rename and dtype='checkpoint' need a source; none was given.")
        self._choose_origins()
        self._choose_dtypes()
        self._write_report()
        if self.problems:
            raise MaterializeError(refusals.explain(self.problems, slots, report))

    def _match(self, checkpoint: Checkpoint) -> None:
        report = self.report
        report.unused = list(checkpoint.entries)
        self.keys = keys = Keys(checkpoint, self.slots, self.options.prefix, self.options.rename)
        report.prefix, report._prefix_was_added = keys.prefix
        self.attributes = run_load_hooks(self.modules, keys, self.seeds)
        keys.assign(self.slots)
        self.extra_state = extra_state_of(self.modules, keys, report)
        matches = any(source.keys for slot in self.slots for source in slot.sources)
        if not (matches or self.extra_state) and (keys.names or checkpoint.entries):
            report.missing = [slot.name for slot in self.slots if slot.is_saved and slot.is_meta]
            keys.refuse_no_match(self.modules[0][1])

    def _choose_origins(self) -> None:
        to_make = []
        for slot in self.slots:
            if slot in self.fresh:
                slot.sources = ()
            elif slot.sources:
                slot.origin = LOADED
                self._check_sources(slot)
                continue
            if slot.base is not None:
                slot.origin = VIEW
            elif recomputed_by(slot.places[0]) is not None:
                slot.origin = DERIVED
            elif not slot.is_meta and not (slot in self.fresh and slot.is_saved):
                slot.origin = KEPT
            elif slot.is_saved and self.keys and slot not in self.fresh and not _is_counter(slot):
                self.problems[slot] = refusals.NOT_IN_CHECKPOINT
            else:
                to_make.append(slot)
        self._initialise(to_make)

    def _check_sources(self, slot: Slot) -> None:
        for source in slot.sources:
            entry = source.entry
            # Old versions of torch saved a scalar with one axis.
            if entry.shape != slot.shape and (slot.shape or entry.shape != (1,)):
                self.problems[slot] = refusals.WRONG_SHAPE
            elif entry.dtype != slot.dtype and _changes_kind(slot, entry.dtype):
                self.problems[slot] = refusals.WRONG_KIND
            elif source.scale is not None:
                scale_layout(source.keys[0], entry, source.scale)
            if slot in self.problems:
                slot.sources = (source,)
                return
        if not slot.is_sharded and is_wrapper(slot.tensor):
            self.problems[slot] = refusals.WRAPPED

    def _initialise(self, slots: list[Slot]) -> None:
        recorded = {slot: self._recorded(slot) for slot in slots}
        values = {slot: ref for slot, ref in recorded.items() if ref and is_defined(ref)}

        def left() -> list[Slot]:
            return [slot for slot in slots if slot not in values and slot not in self.problems]

        counters = {slot for slot in left() if _is_counter(slot)}
        values |= values_from(
            library_hooks, self.modules, [s for s in left() if s not in counters], self.seeds
        )
        named = [slot for slot in left() if slot in self.fresh and not recorded[slot]]
        if named and any(slot.is_meta and not self._recorded(slot) for slot in self.slots):
            named = [s for s in named if s.is_meta or s.places[0].kind == PARAMETER]
            reset = values_from(reset_methods, self.modules, named, self.seeds)
            values |= reset
            if reset:
                self.report._notes.append(
                    f"reset_parameters() initialized {some(components([s.name for s in reset]))}; "
                    "the constructor's values may differ, and deferred_init gives those"
                )
        for slot in slots:
            if slot in values or slot in counters:
                slot.origin, slot.ref = INITIALIZED, values.get(slot)
            elif not slot.is_meta:
                slot.origin = KEPT
            elif self.keys and slot not in self.fresh and (sources := self.keys.last_resort(slot)):
                slot.origin, slot.sources = LOADED, sources
            else:
                reason = refusals.NEVER_WRITTEN if recorded[slot] else refusals.NO_RECORD
                self.problems.setdefault(slot, reason)

    def _recorded(self, slot: Slot) -> Ref | None:
        with no_torch_function():
            if slot.is_sharded:
                return recorded_shard(slot)
            tensor = slot.tensor
            return ref_of(tensor) if not is_wrapper(tensor) and has_record(tensor) else None

    def _choose_dtypes(self) -> None:
        dtype = self.options.dtype
        if dtype is None:
            return
        floating = [slot for slot in self.slots if slot.is_saved and slot.dtype.is_floating_point]
        if isinstance(dtype, torch.dtype):
            for slot in floating:
                slot.new_dtype = dtype
            return
        sizes: Counter[torch.dtype] = Counter()
        for slot in floating:
            source = slot.sources[0] if slot.origin == LOADED else None
            # A scaled weight is multiplied out, so the file's 8 bits cannot hold it.
            if source and source.keys and not source.scale and source.entry.dtype.is_floating_point:
                slot.new_dtype = source.entry.dtype
                if slot.new_dtype.itemsize > 1:
                    sizes[slot.new_dtype] += slot.shape.numel()
        if sizes:  # A new head must match the body, or the first forward pass fails.
            for slot in floating:
                if slot.origin == INITIALIZED or (slot.sources and slot.sources[0].scale):
                    slot.new_dtype = sizes.most_common(1)[0][0]

    def _write_report(self) -> None:
        report = self.report
        groups = {
            LOADED: report.loaded,
            KEPT: report.kept,
            INITIALIZED: report.initialized,
            DERIVED: report.initialized,
            VIEW: report.tied,
        }
        used = {key for value in self.extra_state.values() for key in _keys_of(value)}
        for slot in self.slots:
            name = slot.name
            if slot in self.problems:
                report.missing.append(name)
            elif slot.origin == LOADED:
                name = slot.sources[0].name
                (report.loaded if slot.sources[0].keys else report.initialized).append(name)
            else:
                groups[slot.origin].append(name)
            for source in slot.sources:
                used.update(source.keys)
            if len(slot.places) > 1:
                report.tied += [place.name for place in slot.places if place.name != name]
        if self.keys is not None:
            report.unused = [key for key in self.keys.checkpoint.entries if key not in used]
            if not self.problems:
                self.keys.refuse_stray_scales(used, report.unused)
        real = [slot.name for slot in self.fresh if slot.origin == KEPT and slot.is_saved]
        if real:
            report._notes.append(
                f"init names {some(components(real))}: real already, so kept and not loaded"
            )


def _keys_of(value: Any) -> tuple[str, ...]:
    return value.keys if isinstance(value, Source) else ()


def _is_counter(slot: Slot) -> bool:
    return is_counter(slot.places[0].module, slot.places[0].leaf)


def _changes_kind(slot: Slot, dtype: torch.dtype) -> bool:
    """Masks have been saved as floats and as bytes; weights saved as integers are quantised."""
    if dtype.is_complex:
        return not slot.dtype.is_complex
    is_number = slot.dtype.is_floating_point or slot.dtype.is_complex
    return slot.places[0].kind == PARAMETER and is_number != dtype.is_floating_point


def _named_by(patterns: tuple[str, ...], slots: list[Slot]) -> dict[Slot, None]:
    """The slots that `init` names, in the model's order."""
    if not patterns:
        return {}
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
            names = list(filter(re.compile(fnmatch.translate(pattern)).match, by_name))
        if not names:
            raise MaterializeError(refusals.unmatched_pattern(pattern, list(by_name)))
        for name in names:
            named.update(by_name[name])
    return {slot: None for slot in slots if slot in named}
