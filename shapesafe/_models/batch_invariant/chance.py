"""Tests whether an argument belongs to the samples, or has the batch's size or width by chance."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from ..._runtime.errors import ShapeError
from ..._runtime.trees import is_within
from .arguments import NamedArguments
from .axes import AxisMemory, lists_of
from .batch import PaddedBatch, Reading
from .masks import Box, Span
from .outputs import OutputLayout
from .trials import any_differs, unless_it_fails


class Match(NamedTuple):
    """An argument that no mask describes, but that has the batch's size or its width."""

    path: str
    is_width: bool


def settle_matches(
    batch: PaddedBatch, memory: AxisMemory, is_training: bool, run: Callable[[NamedArguments], Any]
) -> PaddedBatch:
    """Return the batch, cut as trials show that the model needs. If they cannot tell, raise."""
    if not (matches := _matches(batch, memory)):
        return batch
    key: Hashable = batch.arguments.kind(), is_training, *batch.cuts.items(), *matches
    if (changes := memory.changes.get(key)) is None:
        changes = _changes(batch, matches, run)
    settled = _changed(batch, changes) if changes else batch
    settled.changes = {key: changes}
    return settled


def _matches(batch: PaddedBatch, memory: AxisMemory) -> list[Match]:
    """Return each cut that only a size speaks for, and each tuple that might need one."""
    known = {id(mask.source) for mask in batch.masks}
    known.update(id(batch.tensors[path]) for path in batch.subjects)
    found = [
        Match(path, False)
        for path, value in lists_of(batch.arguments.named)
        if id(value) not in known and len(value) == batch.count > 1
        if path in batch.sample_lists
        or (type(value) is tuple and (path, 1, 0) not in memory.not_batch)
    ]
    for path, (batch_axis, padded) in batch.cuts.items():
        if id(batch.tensors[path]) in known or any(is_within(path, p) for p in batch.sample_lists):
            continue
        if batch_axis is not None and batch.count > 1:
            found.append(Match(path, False))
        if any(box[p] != batch.whole[p] for _, p in padded for box in batch.boxes):
            found.append(Match(path, True))
    return found


def _changes(
    batch: PaddedBatch, matches: list[Match], run: Callable[[NamedArguments], Any]
) -> tuple[Match, ...]:
    """Return the matches that must be read the other way: left whole, or for a tuple, split."""
    trial = _CopiesTrial(batch, run)
    for choice in _choices(matches):
        if (found := trial.result(_changed(batch, choice))) is None:
            continue
        if any(match.is_width and _has_padding(batch, match.path) for match in choice):
            continue
        if (expected := trial.result(batch)) is None:
            others = [match for match in matches if match not in choice]
            return *choice, *_changes(_changed(batch, choice), others, run)
        has_tuple = any(p not in batch.cuts and p not in batch.sample_lists for p, _ in choice)
        if has_tuple:
            continue
        if trial.differ(expected, found) or trial.shows_nan(choice, found):
            again = _CopiesTrial(batch, run).result(batch)  # The model may draw from NumPy.
            if again is not None and not trial.differ(expected, again):
                raise _in_doubt(batch, choice[0])
    return ()


def _choices(matches: list[Match]) -> Iterator[tuple[Match, ...]]:
    """Yield each match, each related pair, such as a text and its mask, and then all of a kind."""
    yield from ((match,) for match in matches)
    for a, b in itertools.combinations(matches, 2):
        if a.path == b.path or a.is_width == b.is_width:
            yield a, b
    for is_width in False, True:
        if len(alike := [match for match in matches if match.is_width == is_width]) > 2:
            yield tuple(alike)


def _changed(batch: PaddedBatch, matches: tuple[Match, ...]) -> PaddedBatch:
    cuts, lists = dict(batch.cuts), set(batch.sample_lists)
    for path, is_width in matches:
        if path not in cuts:
            lists ^= {path}
        elif is_width:
            cuts[path] = cuts[path]._replace(padded=())
        else:
            cuts[path] = cuts[path]._replace(batch_axis=None)
    reading = Reading(batch.widths, cuts, lists, batch.subjects)
    return PaddedBatch(batch.arguments, batch.tensors, batch.masks, reading)


class _CopiesTrial:
    """Runs copies of one trimmed sample, one more of them than the batch has rows.

    An argument that has an item for each sample, and is left whole, then fails or sets them apart.
    """

    def __init__(self, batch: PaddedBatch, run: Callable[[NamedArguments], Any]) -> None:
        self._batch, self._run = batch, run
        self._row = min(
            batch.by_size(), key=lambda row: sum(map(Span.__eq__, batch.boxes[row], batch.whole))
        )
        self._box: Box = tuple(map(_unbroadcastable, batch.boxes[self._row], batch.widths))
        self._results: dict[PaddedBatch, list[Any] | None] = {}
        self._layouts: dict[PaddedBatch, OutputLayout | None] = {}

    def result(self, reading: PaddedBatch) -> list[Any] | None:
        """Return what a copy gets there and alone, or None if the model fails or copies differ."""
        if reading not in self._results:
            self._results[reading] = unless_it_fails(self._result, reading)
        return self._results[reading]

    def differ(self, first: list[Any], *others: list[Any]) -> bool:
        """Return True if one of the other results is further from the first than rounding."""
        like = self._batch.tensors[self._batch.subjects[0]]
        return bool(any_differs([(first, other) for other in others], like))

    def shows_nan(self, matches: tuple[Match, ...], result: list[Any]) -> bool:
        """Return True if the model reads what the cuts drop, though a gate of zero may hide it."""
        reading, tensors = _changed(self._batch, matches), dict(self._batch.tensors)
        floats = {p for p, _ in matches if p in tensors and tensors[p].is_floating_point()}
        for path in floats:
            x, (batch_axis, padded) = tensors[path].detach(), self._batch.cuts[path]
            tensors[path] = kept = torch.full_like(x, torch.nan)
            spans = [(axis, *self._box[place]) for axis, place in padded]
            for span in spans if batch_axis is None else [*spans, (batch_axis, self._row, 1)]:
                x, kept = x.narrow(*span), kept.narrow(*span)
            kept.copy_(x)
        reading.tensors = tensors
        found = self.result(reading) if floats else result
        return found is None or self.differ(result, found)

    def _result(self, reading: PaddedBatch) -> list[Any] | None:
        rows = [self._row] * (reading.count + 1)
        arguments = reading.select(rows, self._box)
        result = self._run(arguments)
        # Fewer rows than a whole argument has could put an index out of range on a device.
        if (layout := self._layout(self._batch) or self._layout(reading)) is None:
            return None
        group = layout.read(rows, arguments, result)
        samples = [layout.sample(group, index) for index in range(len(rows))]
        if self.differ(*samples):
            return None
        alone = reading.select(rows[:1], self._box)
        return samples[0] + layout.sample(layout.read(rows[:1], alone, self._run(alone)), 0)

    def _layout(self, reading: PaddedBatch) -> OutputLayout | None:
        def learn(reading: PaddedBatch) -> OutputLayout:
            one, two = (self._run(reading.select([self._row] * n, self._box)) for n in (1, 2))
            return OutputLayout.of(one, two, ())

        if reading not in self._layouts:
            self._layouts[reading] = unless_it_fails(learn, reading)
        return self._layouts[reading]


def _unbroadcastable(span: Span, width: int) -> Span:
    """Widen a span of one position, which would fit an argument of any width."""
    return span if span.length > 1 or width < 2 else Span(min(span.start, width - 2), 2)


def _has_padding(batch: PaddedBatch, path: str) -> bool:
    """Return True if a tensor holds one value on the padding, up to each sample's very edge."""
    x, (batch_axis, padded) = batch.tensors[path].detach().cpu(), batch.cuts[path]
    pads, edges = [], []
    for row, box in enumerate(batch.boxes):
        sample = x if batch_axis is None else x.narrow(batch_axis, row, 1)
        for axis, place in padded:
            start, length = box[place]
            before, real, after = sample.tensor_split([start, start + length], axis)
            for pad, edge in (before, 0), (after, -1):
                if pad.numel() and length:
                    pads.append(pad.flatten())
                    edges.append(real.select(axis, edge))
    if not pads:
        return False
    values = torch.cat(pads)
    return bool((values == values[0]).all()) and all((edge != values[0]).any() for edge in edges)


def _in_doubt(batch: PaddedBatch, match: Match) -> ShapeError:
    name = f"`{match.path}`"
    if match.is_width:
        return ShapeError(
            f"{name} is as wide as the padded batch, which may be chance. The model accepts it "
            "trimmed with each sample, and also reads it whole.\nIf its width is its own, pad the "
            f"batch by one more position, but not {name}. If it is padded as the batch is, fill "
            "its padding with one value that no real position holds."
        )
    return ShapeError(
        f"{name} has {batch.count} items, as the batch has samples, which may be chance. The "
        "model accepts one item for each sample, and also reads them all for one.\nIf all samples "
        "share it, call the model first with another batch size, or pass a list as a tuple. If "
        "not, the model mixes the items, so wrap a submodule that does not."
    )
