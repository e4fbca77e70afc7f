"""Decides which axes of a call's arguments hold the batch, and which are padded."""

import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ..._runtime.errors import ShapeError
from ..._runtime.trees import map_values, tensors_of, values_of
from .arguments import NamedArguments, Run
from .batch import Cut, PaddedBatch, Reading, holds_padding
from .masks import Mask, Span
from .memory import AxisMemory, Pending
from .readings import AxisReader, disagreeing_error, longest_sizes
from .trials import any_differs, unless_it_fails

_MOST_READINGS = 32


def note_axes(memory: AxisMemory, batch: PaddedBatch) -> None:
    """Record the axes that were neither split nor trimmed in a call that has worked."""
    memory.findings.update(batch.untried)
    for path, x in batch.tensors.items():
        padded = dict(batch.cuts[path].padded)
        for axis, size in enumerate(x.shape):
            if size > 1 and size != batch.count:
                memory.not_batch.add((path, x.ndim, axis))
            if size > 1 and axis not in padded and size not in batch.widths:
                memory.not_padded.add((path, x.ndim, axis))
    lists = lists_of(batch.arguments.named)
    memory.not_batch.update((path, 1, 0) for path, x in lists if len(x) not in (0, 1, batch.count))


def find_batch(
    model: nn.Module,
    arguments: NamedArguments,
    masks: list[Mask],
    dims: tuple[int, ...] | None,
    memory: AxisMemory,
    run: Run,
    is_guess: bool = False,
) -> PaddedBatch:
    """Find where the samples lie. If shapes leave a doubt, only one reading must be able to run.

    If the masks are a guess, it runs the trials, but reads no verdict.
    """
    tensors = tensors_of(arguments.named)
    if len({len(mask.boxes) for mask in masks}) > 1:
        sizes = ", ".join(f"{mask.label} has {len(mask.boxes)}" for mask in masks)
        raise ShapeError(f"The masks differ in their number of samples: {sizes}.")
    sample_lists = {
        path
        for path, value in lists_of(arguments.named)
        if (path, 1, 0) not in memory.not_batch and _has_item_for_each_sample(value, masks)
    }
    reader = AxisReader(model, tensors, masks, dims, memory)
    readings = (
        PaddedBatch(arguments, tensors, masks, Reading(*each, sample_lists, reader.subjects))
        for each in reader.readings()
    )
    if len(batches := list(itertools.islice(readings, 2))) > 1:
        distinct: dict[Hashable, PaddedBatch] = {}
        for batch in itertools.chain(batches, readings):
            distinct.setdefault(_effect_of(batch), batch)
            if len(distinct) > _MOST_READINGS:
                raise _in_doubt(list(distinct.values()))
        batches = list(distinct.values())
    if len(batches) == 1:
        return batches[0]
    if not batches:
        raise disagreeing_error(masks)
    key = arguments.kind(), tuple((*batch.cuts.items(), batch.has_padding) for batch in batches)
    if not (runnable := memory.runnable.get(key)):
        runnable = _runnable(batches, run)
        runnable = runnable or [i for i, batch in enumerate(batches) if not batch.has_padding]
        if not is_guess:  # The model may refuse a length that was guessed.
            memory.runnable[key] = runnable
    # If none runs, the call raises the model's own error.
    left = [batches[i] for i in runnable] or batches[:1]
    # Lengths prefer an axis that their longest fills. If all fill it, it may be the channels.
    filled = [b for b in left if b.has_padding and longest_sizes(b.boxes) == b.widths] or left
    first, *others = filled if is_guess or _values_confirm(filled, left) else left
    for other in others:  # Readings that differ only in unused arguments count as one.
        if any(first.cuts[path] != other.cuts[path] for path in first.subjects):
            raise _in_doubt([first, other])
        pair = key[0], *first.cuts.items(), *other.cuts.items()
        if (differs := memory.readings_differ.get(pair)) is None:
            if (flag := unless_it_fails(functools.partial(_differ, first, other), run)) is None:
                raise _in_doubt([first, other])
            differs = memory.readings_differ[pair] = memory.later(flag)
        if not is_guess and differs.read():
            raise _in_doubt([first, other])
    return first


def _runnable(batches: list[PaddedBatch], run: Run) -> list[int]:
    """Return the readings that run, or that fail only for trimming an argument by chance."""
    found = [index for index, batch in enumerate(batches) if _can_run(batch, run)]
    own = [[batch.cuts[path] for path in batch.subjects] for batch in batches]
    for index, batch in enumerate(batches):
        if found and own[index] not in [own[i] for i in found]:
            known = [*(m.source for m in batch.masks), *map(batch.tensors.get, batch.subjects)]
            cuts = {
                path: cut if any(batch.tensors[path] is x for x in known) else Cut(cut[0], ())
                for path, cut in batch.cuts.items()
            }
            reading = Reading(batch.widths, cuts, batch.sample_lists, batch.subjects)
            whole = PaddedBatch(batch.arguments, batch.tensors, batch.masks, reading)
            if cuts != batch.cuts and _can_run(whole, run):
                found.append(index)
    return found


def _values_confirm(preferred: list[PaddedBatch], readings: list[PaddedBatch]) -> bool:
    """Return True if all readings are preferred, or the input holds padding only in such a one."""
    if not (rivals := [batch for batch in readings if batch not in preferred]):
        return True
    path = readings[0].subjects[0]  # All readings have the same input.
    x = Pending(readings[0].tensors[path].detach()).read()
    looks_padded = functools.partial(holds_padding, path=path, x=x)
    return any(map(looks_padded, preferred)) and not any(map(looks_padded, rivals))


def _can_run(batch: PaddedBatch, run: Run) -> bool:
    """Return True if the model takes copies of a sample at another size than the batch's own."""
    padded = [row for row in range(batch.count) if batch.boxes[row] != batch.whole]
    row = max(padded or [0], key=lambda row: sum(batch.lengths(row)))
    box = batch.boxes[row] if padded else tuple([Span(0, max(n - 1, 1)) for n in batch.widths])
    sizes = batch.count, *(span.length for span in box)
    rows = [row] * next(n for n in itertools.count(2) if n not in sizes)

    def doubled(path: str, x: Tensor) -> Tensor:
        for axis, _ in batch.cuts[path].padded if path in batch.cuts else ():
            x = torch.cat([x, x], axis)
        return x

    def runs(arguments: NamedArguments) -> bool:
        return unless_it_fails(run, arguments) is not None

    if padded:
        return runs(batch.select(rows))
    # Channels take no other size. Time may need a multiple or have a limit, but takes one of these.
    whole = batch.select(rows)
    longer = whole._replace(named=map_values(doubled, whole.named))
    return runs(batch.as_if(rows, box)) or runs(longer)


def _differ(a: PaddedBatch, b: PaddedBatch, run: Run) -> Tensor:
    """Return a flag: whether any sample gets another result. One might get the same by chance."""

    def outputs(batch: PaddedBatch, row: int) -> list[object]:
        return list(values_of(run(batch.as_if([row], batch.boxes[row]))).values())

    results = [(outputs(a, row), outputs(b, row)) for row in range(a.count)]
    return any_differs(results, a.tensors[a.subjects[0]])


def lists_of(named: dict[Any, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each list, tuple and array among the arguments and in their dicts, with its path."""
    for name, value in named.items():
        if type(value) is dict:
            yield from lists_of(value, f"{path}{name}.")
        elif isinstance(value, (list, tuple)) or (isinstance(value, numpy.ndarray) and value.ndim):
            yield f"{path}{name}", value


def _has_item_for_each_sample(value: Any, masks: list[Mask]) -> bool:
    """Return True for a list of samples, and False for a list of batches or a tuple of settings."""
    if any(value is mask.source for mask in masks):
        return True
    count = len(masks[0].boxes)
    if isinstance(value, tuple) or len(value) != count:
        return False
    inside = tensors_of(value).values()
    return not inside or not all(count in x.shape[:2] for x in inside)


def _effect_of(batch: PaddedBatch) -> Hashable:
    """Return a key that is the same for two readings that cut the same samples."""
    columns = list(zip(*batch.boxes, strict=True))
    has_padding = [{*spans} != {whole} for spans, whole in zip(columns, batch.whole, strict=True)]
    return tuple(
        (
            cut.batch_axis if batch.count > 1 else None,
            *sorted((axis, columns[place]) for axis, place in cut.padded if has_padding[place]),
        )
        for cut in batch.cuts.values()
    )


def _in_doubt(batches: list[PaddedBatch]) -> ShapeError:
    return ShapeError(
        "The shapes of this call leave in doubt which axes hold the batch and the padding. It may "
        f"be\n    {batches[0].describe()}\nor\n    {batches[1].describe()}\n"
        "Pass dims= the input's padded axes. If the doubt is about another "
        "argument, pad this batch by one more position, so that the sizes differ."
    )
