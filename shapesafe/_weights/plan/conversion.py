"""Traces `convert=` and a library's own conversions, on lazy tensors.

A value that a conversion only moves is still read straight from the file, as byte ranges. One
that it computes is computed later, from its recorded steps.
"""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.text import printable, some
from ..._runtime.torch_private.dispatch import no_torch_function
from ..checkpoint.contents import Assembly, ByteRun, Entry, overlaps
from ..deferred.history import Ref, Step, is_defined, ref_of, steps_of
from ..deferred.operators import produced_by
from ..deferred.session import recording
from ..errors import MaterializeError, blamed_on
from ..model import Slot
from ..names import prefixes_of, unwrapped
from ..options import Convert
from .keys import RIVAL_SHARE, apply_prefix, count_filled, refuse_rivals, sources_under, with_scales
from .load_plan import LoadPlan, Prefix, SourceTensor

_DEEPEST, _MOST_PREFIXES = 4, 12

# Many short reads would be slower than computing the value.
_FEW_RUNS, _SHORT_RUN, _MOST_RUNS = 256, 64, 1 << 18
_aten = torch.ops.aten
_COPIES = (torch.clone, _aten.clone.default, _aten._unsafe_view.default)


class Conversions(NamedTuple):
    """Holds all that the libraries' rules would make of the checkpoint under one prefix."""

    prefix: Prefix
    # By the tensor that each fills: its inputs, and a function unless the one input is renamed.
    rules: dict[str, tuple[list[SourceTensor], Convert | None]]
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
    sources = with_scales(plan, plan.renamed, apart)
    return plan._replace(renamed=MappingProxyType(_traced("convert", convert, sources, seeds)))


def trace_library_conversions(plan: LoadPlan, seeds: torch.Generator) -> LoadPlan:
    """Apply the libraries' own renames and conversions, if they fill more than the keys do."""
    if not plan.libraries or (filled := count_filled(plan)) == plan.inventory.count_saved():
        return plan
    if (found := _find_conversions(plan, filled)) is None:
        return plan
    sources = dict(found.others)
    for target, (inputs, convert) in found.rules.items():
        if convert is None:
            sources[target] = inputs[0]._replace(name=target)
        else:
            named = {source.name: source for source in inputs}
            sources |= _traced(f"The conversion of {some(list(named), 2)}", convert, named, seeds)
    return plan._replace(prefix=found.prefix, sources=MappingProxyType(sources))


def _traced(
    what: str, convert: Convert, sources: Mapping[str, SourceTensor], seeds: torch.Generator
) -> dict[str, SourceTensor]:
    tensors = {name: lazy_tensor(source) for name, source in sources.items()}
    with blamed_on(what), recording(seeds, watched=False):
        result = convert(tensors)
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
    saved = plan.inventory.count_saved()
    names = {unwrapped(name): slot for name, slot in plan.names.items()}
    found = []
    for prefix in _candidates(plan, saved):
        found.append(_conversions_under(plan, prefix, names))
        if not prefix.text and found[-1].filled >= saved:
            break
    best = max(found, key=lambda each: each.filled)
    if best.filled <= filled:
        return None
    rivals = [x for x in found if x.filled >= RIVAL_SHARE * best.filled and _are_apart(x, best)]
    if best.prefix.text and rivals:
        refuse_rivals({x.prefix: x.filled for x in (best, *rivals)}, best.prefix, saved)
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
        if found is None or found.filled < plan.inventory.count_saved():
            raise
        rest = set(found.others)
        for library in plan.libraries:
            rest -= library.other_tasks(rest, ())
            rest -= library.may_be_unused(rest)
        if rest:  # It is a second copy of the model, and not another tower.
            raise
        return apply_prefix(bare)


def _are_apart(a: Conversions, b: Conversions) -> bool:
    keys = [{key for inputs, _ in x.rules.values() for key in inputs[0].keys} for x in (a, b)]
    return keys[0].isdisjoint(keys[1]) or a.rules.keys().isdisjoint(b.rules)


def _candidates(plan: LoadPlan, slots: int) -> list[Prefix]:
    """Return the prefixes that are worth trying, the shortest first."""
    if (given := plan.options.prefix) is not None:
        text = given.removesuffix(".") + "." if given else ""
        return [Prefix(text, bool(text) and not any(key.startswith(text) for key in plan.renamed))]
    counts = Counter(x for key in plan.renamed for x in islice(prefixes_of(key), 1, _DEEPEST + 1))
    least = min(slots, len(plan.renamed)) / 2
    stripped = [text for text, count in counts.items() if count >= least]
    stripped = sorted(stripped, key=lambda text: text.count("."))[:_MOST_PREFIXES]
    added = [Prefix(library.scope, is_added=True) for library in plan.libraries if library.scope]
    return list(dict.fromkeys([Prefix(), *map(Prefix, stripped), *added, plan.prefix]))


def _conversions_under(plan: LoadPlan, prefix: Prefix, names: dict[str, Slot]) -> Conversions:
    others = dict(with_scales(plan, sources_under(plan, prefix), names))
    rules, expected, further = {}, {}, 0
    for library in plan.libraries:
        scope = library.scope
        own = {name: names[scope + name] for name in library.inside(names)}
        for name, rule in library.rules(library.inside(others), own).items():
            first, *_ = inputs = [others.pop(scope + key) for key in rule.keys]
            rules[scope + name] = inputs, rule.convert
            entry = first.entry._replace(shape=own[name].shape) if rule.convert else first.entry
            expected[scope + name] = first._replace(entry=entry)
            further += rule.targets - 1
    filled = count_filled(plan._replace(sources=others | expected)) + further
    return Conversions(prefix, rules, others, filled)


def lazy_tensor(source: SourceTensor) -> Tensor:
    """Return a deferred tensor that reads `source` if its value is ever needed."""
    return produced_by(source.read, source.entry.shape, source.dtype)


def _read_by(step: Step) -> SourceTensor | None:
    """Return what `step` reads, if it is the first step of a lazy tensor."""
    source = getattr(step.func, "__self__", None)
    return source if isinstance(source, SourceTensor) else None


def source_of(tensor: Tensor) -> SourceTensor | None:
    """Describe a traced tensor as an unnamed `SourceTensor`. Return None if it has no value."""
    with no_torch_function():
        if tensor.is_meta:
            return source_at(ref_of(tensor))
        return SourceTensor("", (), Entry.of(tensor))


def source_at(ref: Ref) -> SourceTensor | None:
    """Describe a recorded value as a whole entry, as byte ranges, or else as steps to compute."""
    steps = steps_of(ref)
    reads = list(filter(None, map(_read_by, steps)))
    if len(steps) == len(reads) == 1 and (whole := steps[0].made[0]) and whole.form == ref.form:
        return reads[0]
    keys = tuple(dict.fromkeys(key for source in reads for key in source.keys))
    with suppress(_Computed, RecursionError):
        return SourceTensor("", keys, _entry_for(_runs(ref), tuple(ref.shape), ref.dtype))
    entry = Entry(tuple(ref.shape), ref.dtype)
    return SourceTensor("", keys, entry, computed=ref) if is_defined(ref) else None


def _runs_read_by(step: Step) -> list[ByteRun] | None:
    if (source := _read_by(step)) is None or source.computed is not None:
        return None
    entry, scale = source.entry, source.scale
    if entry.assembly is None:
        return [ByteRun(0, math.prod(entry.shape), entry, 0, scale)]
    return entry.assembly.runs() if scale is None else None


def _entry_for(runs: list[ByteRun], shape: tuple[int, ...], dtype: torch.dtype) -> Entry:
    _, _, entry, first, scale = runs[0]
    if len(runs) == 1 and scale is None and entry.is_in_file:  # So it can be mapped too.
        return Entry(shape, dtype, entry.file, entry.offset + first * dtype.itemsize)
    parts = {id(run.entry): (run.entry, run.scale) for run in runs}.values()
    files = dict.fromkeys(entry.file for entry, _ in parts if entry.file)
    return Entry(shape, dtype, assembly=Assembly(lambda: runs, tuple(files), tuple(parts)))


class _Computed(Exception):
    """Signals that a value cannot be read as byte ranges."""


def _runs(ref: Ref) -> list[ByteRun]:
    """Return the byte ranges of a value that was only moved, in order. Raise for any other."""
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
