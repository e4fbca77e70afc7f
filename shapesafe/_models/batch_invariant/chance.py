"""Tests whether an argument belongs to the samples, or has the batch's size or width by chance.

The trials read no value. They leave verdicts, which reach the host together with the masks.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping

import torch
from torch import Tensor

from ..._runtime.errors import ShapeError
from ..._runtime.trees import is_within
from .arguments import NamedArguments, Run
from .axes import lists_of
from .batch import PaddedBatch, Reading, holds_padding
from .masks import Box, Span
from .memory import AxisMemory, Choice, Findings, Match, Pending
from .outputs import OutputLayout
from .trials import any_differs, unless_it_fails

Results = list[list[object]]  # By sample.


def settle_matches(
    batch: PaddedBatch,
    memory: AxisMemory,
    is_training: bool,
    run: Run,
    fetched: Mapping[str, Pending],
) -> PaddedBatch:
    """Return the batch, cut as trials show that the model needs. If they cannot tell, raise.

    `fetched` has those arguments that came to the host with the masks.
    """
    if not (matches := _matches(batch, memory)):
        return batch
    key, findings = _try_once(batch, matches, memory, is_training, run)
    if findings is None:
        batch.untried = {key: Findings(frozenset(matches), (), {})}
        return batch
    tried, needed, doubts = findings
    # A rehearsal may have tried an axis that has no padding in this batch.
    left = {choice: x for choice, x in doubts.items() if not set(choice) <= set(matches)}
    for choice in (choice for choice in doubts if choice not in left):
        works, other_works, differs = doubts[choice].read().tolist()
        if other_works and not works:
            needed += tuple([match for match in choice if match not in needed])
            break
        has_tuple = any(p not in batch.cuts and p not in batch.sample_lists for p, _ in choice)
        is_padded = (
            holds_padding(batch, p, (fetched.get(p) or Pending(batch.tensors[p].detach())).read())
            for p, is_width in choice
            if is_width
        )
        if other_works and differs and not has_tuple and not any(is_padded):
            raise _in_doubt(batch, choice[0])
    if doubts:
        memory.findings[key] = Findings(tried, needed, left)
    return _changed(batch, needed) if needed else batch


def open_doubts(
    batch: PaddedBatch, memory: AxisMemory, is_training: bool, run: Run
) -> list[Choice]:
    """Run the trials, and return the choices whose verdicts `settle_matches` will read."""
    matches = _matches(batch, memory)
    findings = _try_once(batch, matches, memory, is_training, run)[1] if matches else None
    return [*findings.doubts] if findings else []


def _try_once(
    batch: PaddedBatch, matches: list[Match], memory: AxisMemory, is_training: bool, run: Run
) -> tuple[Hashable, Findings | None]:
    """Return the call's key in the memory, and what trials show about its matches."""
    on_left = any(span.start for box in batch.boxes for span in box)
    key = batch.arguments.kind(), is_training, on_left, *batch.cuts.items(), *batch.sample_lists
    known = memory.findings.get(key)
    if known is not None and known.tried.issuperset(matches):
        return key, known
    if (found := _findings(batch, matches, memory, run)) is not None:
        memory.findings[key] = found
    return key, found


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


def _findings(
    batch: PaddedBatch, matches: list[Match], memory: AxisMemory, run: Run
) -> Findings | None:
    """Run the model with each choice of matches read the other way. None means that all fail."""
    trial, doubts = _CopiesTrial(batch, run), {}
    for choice in _choices(matches):
        if (found := trial.results(_changed(batch, choice))) is None:
            continue
        if trial.expected is None:
            others = [match for match in matches if match not in choice]
            rest = _findings(_changed(batch, choice), others, memory, run)
            return rest and Findings(frozenset(matches), choice + rest.needed, rest.doubts)
        doubts[choice] = memory.later(trial.verdict(choice, trial.expected, found))
    return None if trial.expected is None else Findings(frozenset(matches), (), doubts)


def _choices(matches: list[Match]) -> Iterator[Choice]:
    """Yield each match, each related pair, such as a text and its mask, and then all of a kind."""
    yield from ((match,) for match in matches)
    for a, b in itertools.combinations(matches, 2):
        if a.path == b.path or a.is_width == b.is_width:
            yield a, b
    for is_width in False, True:
        if len(alike := [match for match in matches if match.is_width == is_width]) > 2:
            yield tuple(alike)


def _changed(batch: PaddedBatch, matches: Choice) -> PaddedBatch:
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

    def __init__(self, batch: PaddedBatch, run: Run) -> None:
        self._batch, self._run = batch, run
        self._row = min(
            batch.by_size(), key=lambda row: sum(map(Span.__eq__, batch.boxes[row], batch.whole))
        )
        self._box: Box = tuple(map(_unbroadcastable, batch.boxes[self._row], batch.widths))
        self._layout: OutputLayout | None = None
        self.expected = self.results(batch)

    def results(self, reading: PaddedBatch) -> Results | None:
        """Return what each copy gets, and then what one gets alone. None means that it fails."""
        return unless_it_fails(self._results, reading)

    def verdict(self, choice: Choice, expected: Results, found: Results) -> Tensor:
        """Return three flags: whether the copies agree in each way, and whether the ways differ."""
        differs = self._differ(expected, found)
        # A gate of zero hides what the model reads. Then NaN shows, though other values do not.
        tensors = self._batch.tensors
        if floats := [p for p, _ in choice if p in tensors and tensors[p].is_floating_point()]:
            spoilt = self._altered(choice, floats, self._spoilt)
            flipped = self._altered(choice, floats, lambda _, x: x.flatten().flip(0).view_as(x))
            differs |= self._differ(found, spoilt) & ~self._differ(found, flipped)
        differs &= ~self._differ(expected, self.results(self._batch))  # It may draw from NumPy.
        works = [~self._differ(each[:-2], each[1:-1]) for each in (expected, found)]
        return torch.stack([*works, differs])

    def _differ(self, first: Results, second: Results | None) -> Tensor:
        pairs = [(x, second[index] if second else []) for index, x in enumerate(first)]
        return any_differs(pairs, self._batch.tensors[self._batch.subjects[0]])

    def _altered(
        self, choice: Choice, paths: list[str], alter: Callable[[str, Tensor], Tensor]
    ) -> Results | None:
        reading = _changed(self._batch, choice)
        altered = {path: alter(path, reading.tensors[path].detach()) for path in paths}
        reading.tensors = reading.tensors | altered
        return self.results(reading)

    def _spoilt(self, path: str, x: Tensor) -> Tensor:
        """Return `x` with NaN in the part that its cut drops."""
        batch_axis, padded = self._batch.cuts[path]
        whole = kept = torch.full_like(x, torch.nan)
        spans = [(axis, *self._box[place]) for axis, place in padded]
        for span in spans if batch_axis is None else [*spans, (batch_axis, self._row, 1)]:
            x, kept = x.narrow(*span), kept.narrow(*span)
        kept.copy_(x)
        return whole

    def _results(self, reading: PaddedBatch) -> Results:
        def copies(count: int) -> tuple[list[int], NamedArguments, object]:
            arguments = reading.as_if(rows := [self._row] * count, self._box)
            return rows, arguments, self._run(arguments)

        # Fewer rows than a whole argument has could put an index out of range, so they come last.
        many = copies(reading.count + 1)
        layout = self._layout or OutputLayout.of(copies(1)[2], copies(2)[2], ())
        groups = layout.read(*many), layout.read(*copies(1))
        self._layout = layout
        return [layout.sample(group, index) for group in groups for index in range(len(group.rows))]


def _unbroadcastable(span: Span, width: int) -> Span:
    """Widen a span of one position, which would fit an argument of any width."""
    return span if span.length > 1 or width < 2 else Span(min(span.start, width - 2), 2)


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
