"""Traces `convert=` and a library's own conversions, on lazy tensors.

A value that a conversion only moves is still read straight from the file, as byte ranges. One
that it computes is computed later, from its recorded steps.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.text import printable, some
from ..._runtime.torch_private.dispatch import no_torch_function
from ..checkpoint.contents import Assembly, ByteRun, Entry, overlaps
from ..deferred.history import Ref, Step, is_defined, ref_of, replay, steps_of
from ..deferred.operators import produced_by
from ..deferred.session import recording
from ..errors import MaterializeError
from ..model import Slot
from ..options import Convert
from ..read.jobs import Request
from ..read.reader import load_one
from .keys import (
    RIVAL_SHARE,
    apply_prefix,
    count_filled,
    refuse_rivals,
    scales_of,
    unwrapped,
    with_scales,
)
from .load_plan import LoadPlan, Prefix, SourceTensor

_DEEPEST_PREFIX, _MOST_PREFIXES = 4, 12

# Many short reads would be slower than computing the value.
_FEW_RUNS, _SHORT_RUN, _MOST_RUNS = 256, 64, 1 << 18
_aten = torch.ops.aten
_COPIES = (torch.clone, _aten.clone.default, _aten._unsafe_view.default)


class Conversion(NamedTuple):
    """Says how a library makes one of the model's tensors from some of the checkpoint's."""

    target: str
    inputs: list[SourceTensor]
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None


class Conversions(NamedTuple):
    """Holds all that the libraries' rules would make of the checkpoint under one prefix."""

    prefix: Prefix
    conversions: list[Conversion]
    others: dict[str, SourceTensor]  # What no rule took.
    filled: int  # How many slots get a value.


def trace_users_conversion(plan: LoadPlan, seeds: torch.Generator) -> LoadPlan:
    """Return the plan with the tensors that `convert=` makes in place of the checkpoint's."""
    if (convert := plan.options.convert) is None:
        return plan
    # The prefix is not yet known. So a scale stays apart if an fp8 layer of the model has its like.
    names = plan.names
    fp8 = {name.rpartition(".")[0] for name, slot in names.items() if slot.dtype.itemsize == 1}
    leaves = {name.rpartition(".")[2] for name in names if name.rpartition(".")[0] in fp8}
    apart = {name for name in plan.renamed if name.rpartition(".")[2] in leaves}
    sources = with_scales(plan.renamed, scales_of(plan), apart)
    return plan._replace(renamed=MappingProxyType(_traced("convert", convert, sources, seeds)))


def trace_library_conversions(plan: LoadPlan, seeds: torch.Generator) -> LoadPlan:
    """Apply the libraries' own renames and conversions, if they fill more than the keys do."""
    if not plan.libraries:
        return plan
    filled, saved = count_filled(plan), sum(slot.is_saved for slot in plan.inventory.slots)
    if filled == saved or (found := _find_conversions(plan, filled)) is None:
        return plan
    sources = dict(found.others)
    for conversion in found.conversions:
        if conversion.convert is None:
            new = {conversion.target: conversion.inputs[0]}
        else:
            inputs = {source.name: source for source in conversion.inputs}
            new = _traced(
                f"The conversion of {some(list(inputs), 2)}", conversion.convert, inputs, seeds
            )
        sources |= {name: source._replace(name=name) for name, source in new.items()}
    return plan._replace(prefix=found.prefix, sources=MappingProxyType(sources))


def _traced(
    what: str, convert: Convert, sources: Mapping[str, SourceTensor], seeds: torch.Generator
) -> dict[str, SourceTensor]:
    tensors = {name: lazy_tensor(source) for name, source in sources.items()}
    try:
        with recording(seeds, watched=False):
            result = convert(tensors)
    except (MaterializeError, MemoryError):
        raise
    except Exception as error:
        raise MaterializeError(f"{what} raised {type(error).__name__}: {error}") from error
    if not isinstance(result, Mapping):
        raise TypeError(f"{what} must return a dict of tensors, not {type(result).__name__}.")
    converted = {}
    for name, tensor in result.items():
        if not (isinstance(name, str) and isinstance(tensor, Tensor)):
            raise TypeError(
                f"{what} must return tensors by name, but gave a {type(tensor).__name__} for "
                f"{printable(repr(name))}. To drop a key, leave it out."
            )
        if (source := source_of(tensor)) is None:
            raise MaterializeError(
                f"{what} left '{printable(name)}' wholly or partly uninitialised, as torch.empty "
                "does. Write all of it."
            )
        converted[name] = source._replace(name=name)
    return converted


def _find_conversions(plan: LoadPlan, filled: int) -> Conversions | None:
    """Return the conversions under the best prefix, or None unless they beat `filled` slots."""
    saved = [slot for slot in plan.inventory.slots if slot.is_saved]
    names = {unwrapped(name): slot for name, slot in plan.names.items()}
    found = []
    for prefix in _candidates(plan, len(saved)):
        found.append(_conversions_under(plan, prefix, names))
        if not prefix.text and found[-1].filled >= len(saved):
            break
    best = max(found, key=lambda each: each.filled)
    if best.filled <= filled:
        return None
    rivals = [x for x in found if x.filled >= RIVAL_SHARE * best.filled and _are_apart(x, best)]
    if best.prefix.text and rivals:
        refuse_rivals({x.prefix: x.filled for x in (best, *rivals)}, best.prefix, len(saved))
    return best


def apply_prefix_or_rules(plan: LoadPlan) -> LoadPlan:
    """Apply the prefix. Where two fit, as CLIP's towers do, the library's own rules may choose."""
    try:
        return apply_prefix(plan)
    except MaterializeError:
        if not plan.libraries:
            raise
        bare = plan._replace(options=plan.options._replace(prefix=""))
        found = _find_conversions(bare, 0)
        if found is None or found.filled < sum(x.is_saved for x in plan.inventory.slots):
            raise
        rest = set(found.others)
        for library in plan.libraries:
            rest -= library.other_tasks(unwrapped(library.prefix), rest, ())
            rest -= library.may_be_unused(rest)
        if rest:  # It is a second copy of the model, and not another tower.
            raise
        return apply_prefix(bare)


def _are_apart(a: Conversions, b: Conversions) -> bool:
    keys = [
        {key for conversion in x.conversions for key in conversion.inputs[0].keys} for x in (a, b)
    ]
    targets = [{conversion.target for conversion in x.conversions} for x in (a, b)]
    return keys[0].isdisjoint(keys[1]) or targets[0].isdisjoint(targets[1])


def _candidates(plan: LoadPlan, slots: int) -> Iterator[Prefix]:
    """Yield the prefixes that are worth trying, the shortest first."""
    if (given := plan.options.prefix) is not None:
        text = given.removesuffix(".") + "." if given else ""
        yield Prefix(text, bool(text) and not any(key.startswith(text) for key in plan.renamed))
        return
    counts: Counter[str] = Counter()
    for key in plan.renamed:
        segments = key.split(".", _DEEPEST_PREFIX)[:-1]
        counts.update(".".join(segments[: n + 1]) + "." for n in range(len(segments)))
    least = min(slots, len(plan.renamed)) / 2
    stripped = [text for text, count in counts.items() if count >= least]
    stripped = sorted(stripped, key=lambda text: text.count("."))[:_MOST_PREFIXES]
    added = [unwrapped(library.prefix) for library in plan.libraries]
    prefixes = [
        Prefix(),
        *map(Prefix, stripped),
        *(Prefix(x, True) for x in added if x),
        plan.prefix,
    ]
    yield from dict.fromkeys(prefixes)


def _conversions_under(plan: LoadPlan, prefix: Prefix, names: dict[str, Slot]) -> Conversions:
    named = ((prefix.apply(key), source) for key, source in plan.renamed.items())
    others = {name: source._replace(name=name) for name, source in named if name is not None}
    others = with_scales(others, scales_of(plan), names)
    conversions, expected, further = [], {}, 0
    for library in plan.libraries:
        scope = unwrapped(library.prefix)
        keys = [key[len(scope) :] for key in others if key.startswith(scope)]
        own = {name[len(scope) :]: slot for name, slot in names.items() if name.startswith(scope)}
        for name, rule in library.rules(keys, own).items():
            inputs = [others.pop(scope + key) for key in rule.keys]
            convert = rule.convert and partial(_scoped, scope, rule.convert)
            conversions.append(Conversion(scope + name, inputs, convert))
            entry = inputs[0].entry._replace(shape=own[name].shape) if convert else inputs[0].entry
            expected[scope + name], further = (
                inputs[0]._replace(entry=entry),
                further + rule.targets - 1,
            )
    return Conversions(
        prefix,
        conversions,
        others,
        count_filled(plan._replace(sources=others | expected)) + further,
    )


def _scoped(
    scope: str, convert: Callable[[list[Tensor]], dict[str, Tensor]], tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    return {scope + name: tensor for name, tensor in convert(list(tensors.values())).items()}


class _Read:
    """Reads a checkpoint's tensor, as the first step of a lazy tensor's history."""

    def __init__(self, source: SourceTensor) -> None:
        self.source = source
        self.dtype = source.entry.dtype if source.scale is None else torch.float32

    def __call__(self) -> Tensor:
        source = self.source
        if source.computed is not None:
            return replay(source.computed)
        return load_one(
            Request((*source.keys, source.name)[0], source.entry, self.dtype, source.scale)
        )


def lazy_tensor(source: SourceTensor) -> Tensor:
    """Return a deferred tensor that reads `source` if its value is ever needed."""
    read = _Read(source)
    return produced_by(read, source.entry.shape, read.dtype)


def source_of(tensor: Tensor) -> SourceTensor | None:
    """Describe a traced tensor as an unnamed `SourceTensor`. Return None if it has no value."""
    with no_torch_function():
        return (
            source_at(ref_of(tensor)) if tensor.is_meta else SourceTensor("", (), Entry.of(tensor))
        )


def source_at(ref: Ref) -> SourceTensor | None:
    """Describe a recorded value as a whole entry, as byte ranges, or else as steps to compute."""
    steps = steps_of(ref)
    reads = [step.func for step in steps if isinstance(step.func, _Read)]
    if len(steps) == len(reads) == 1:
        whole = steps[0].made[0]
        if whole is not None and all(
            getattr(ref, name) == getattr(whole, name)
            for name in ("shape", "stride", "offset", "dtype", "bits")
        ):
            return reads[0].source
    keys = tuple(dict.fromkeys(key for read in reads for key in read.source.keys))
    if runs := runs_of(ref):
        return SourceTensor("", keys, _entry_for(runs, tuple(ref.shape), ref.dtype))
    if not is_defined(ref):
        return None
    return SourceTensor("", keys, Entry(tuple(ref.shape), ref.dtype), computed=ref)


def _runs_read_by(step: Step) -> list[ByteRun] | None:
    if not isinstance(step.func, _Read) or step.func.source.computed is not None:
        return None
    entry, scale = step.func.source.entry, step.func.source.scale
    if entry.assembly is None:
        return [ByteRun(0, entry.nbytes // entry.dtype.itemsize, entry, 0, scale)]
    return sorted(entry.assembly.runs(), key=lambda run: run.start) if scale is None else None


def _entry_for(runs: list[ByteRun], shape: tuple[int, ...], dtype: torch.dtype) -> Entry:
    _, _, entry, first, scale = runs[0]
    if len(runs) == 1 and scale is None and entry.is_in_file:  # So it can be mapped too.
        return Entry(shape, dtype, entry.file, entry.offset + first * dtype.itemsize)
    parts = {id(run.entry): (run.entry, run.scale) for run in runs}.values()
    files = dict.fromkeys(entry.file for entry, _ in parts if entry.file)
    return Entry(shape, dtype, assembly=Assembly(lambda: runs, tuple(files), tuple(parts)))


class _Computed(Exception):
    """Signals that a value cannot be read as byte ranges."""


def runs_of(ref: Ref) -> list[ByteRun] | None:
    """Return the byte ranges of a value that was only moved, in order. Otherwise return None."""
    try:
        return _runs(ref)
    except (_Computed, RecursionError):
        return None


def _runs(ref: Ref) -> list[ByteRun]:
    step = ref.record.writes[ref.count - 1][0] if ref.count else None
    made = step.made[0] if step is not None and len(step.made) == 1 else None
    if step is None or made is None or made.dtype != ref.dtype or any(ref.bits):
        raise _Computed
    if made.offset or _stretches(made) != ([0], made.shape.numel()):
        raise _Computed
    whole = _runs_read_by(step) or _moved(step, made)
    starts, length = _stretches(ref)
    return whole if (starts, length) == _stretches(made) else list(overlaps(whole, starts, length))


def _stretches(ref: Ref) -> tuple[list[int], int]:
    """Return where in its storage each unbroken stretch of a view starts, and their length."""
    axes, length = [axis for axis in zip(ref.shape, ref.stride, strict=True) if axis[0] != 1], 1
    while axes and axes[-1][1] == length:
        length *= axes.pop()[0]
    _check_is_worth_it(math.prod(size for size, _ in axes), length)
    starts = [ref.offset]
    for size, step in axes:
        starts = [start + i * step for start in starts for i in range(size)]
    return starts, length


def _check_is_worth_it(count: int, length: int) -> None:
    if not count * length or count > (_FEW_RUNS if length < _SHORT_RUN else _MOST_RUNS):
        raise _Computed


def _moved(step: Step, made: Ref) -> list[ByteRun]:
    if step.func in _COPIES and isinstance(step.args[0], Ref):
        return _runs(step.args[0])
    if step.func not in (_aten.cat.default, _aten.stack.default):
        raise _Computed
    operands = step.args[0]
    if not all(isinstance(x, Ref) and x.dtype == made.dtype for x in operands):
        raise _Computed
    axis = step.args[1] if len(step.args) > 1 else step.kwargs.get("dim", 0)
    rows = math.prod(made.shape[:axis])
    _check_is_worth_it(rows * len(operands), made.shape.numel() // (rows * len(operands)))
    runs, column, width = [], 0, made.shape.numel() // rows
    for operand in operands:
        own = operand.shape.numel() // rows
        for run in overlaps(_runs(operand), range(0, rows * own, own), own):
            row, at = divmod(run.start, own)
            runs.append(ByteRun(row * width + column + at, *run[1:]))
        column += own
    return sorted(runs, key=lambda run: run.start)
