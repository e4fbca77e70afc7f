"""Finds the batch axis and the padded axes of each argument, and cuts samples out of the batch.

A padded axis is known by its place: its index among all axes of all the call's masks.
"""

import copy
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from ..._align import Padding
from ..._runtime.errors import ShapeError
from ..._runtime.trees import map_values, tensors_of
from .arguments import Arguments
from .masks import GIVEN, Box, Mask, Span, is_inverted

# An argument whose name starts with one of these is another input, with a mask of its own.
_OTHER_INPUTS = ("decoder", "tgt", "memory", "pixel")
# These are another input in cross-attention, and the same one in self-attention.
_DOUBTFUL_INPUTS = ("query", "q", "context")
_NO_SIDES = ("attention", "padding", "lengths")  # These masks name no argument.
_MOST_READINGS, _MOST_REMEMBERED = 32, 1024


class Cut(NamedTuple):
    """The axes along which one tensor is split and trimmed."""

    batch_axis: int | None
    padded: tuple[tuple[int, int], ...]  # Each axis, with its place.


class Reading(NamedTuple):
    """One way to read the axes of a call's tensors that fits all of their shapes."""

    widths: tuple[int, ...]  # By place.
    cuts: dict[str, Cut]  # By path. The first is that of the model's input.


@dataclass
class AxisMemory:
    """What earlier calls have shown. It settles sizes that are equal only by chance."""

    not_batch: set[Hashable] = field(default_factory=set)  # Each is a path, a rank and an axis.
    not_padded: set[Hashable] = field(default_factory=set)
    runnable: dict[Hashable, list[int]] = field(default_factory=dict)  # Of readings in doubt.

    def note(self, batch: "PaddedBatch") -> None:
        """Record the axes that were neither split nor trimmed in a call that has worked."""
        for path, x in batch.tensors.items():
            cut = batch.cuts[path]
            padded = dict(cut.padded)
            for axis, size in enumerate(x.shape):
                if size > 1 and size != batch.count:
                    self.not_batch.add((path, x.ndim, axis))
                if size > 1 and axis not in padded and size not in batch.widths:
                    self.not_padded.add((path, x.ndim, axis))


class PaddedBatch:
    """A call's arguments, with the position of each sample in them."""

    def __init__(
        self, arguments: Arguments, tensors: dict[str, Tensor], masks: list[Mask], reading: Reading
    ) -> None:
        self.arguments, self.tensors, self.masks = arguments, tensors, masks
        self.widths, self.cuts = reading
        self.boxes: list[Box] = [
            sum(row, ()) for row in zip(*(m.boxes for m in masks), strict=True)
        ]
        self.count = len(self.boxes)
        self.whole: Box = tuple([Span(0, width) for width in self.widths])
        self._rows: dict[str, tuple[Tensor, ...]] = {}
        named = arguments.named.items()
        self._sample_lists = {name for name, x in named if self._has_item_for_each_sample(x)}

    def groups(self) -> list[list[int]]:
        """Return the rows of each group of samples that have one size and one position."""
        found: dict[Box, list[int]] = {}
        for row, box in enumerate(self.boxes):
            found.setdefault(box, []).append(row)
        return list(found.values())

    def lengths(self, row: int) -> tuple[int, ...]:
        """Return a sample's length on each padded axis."""
        return tuple([span.length for span in self.boxes[row]])

    def by_size(self) -> list[int]:
        """Return the rows, smallest first. Those of length 0 or 1, which show little, come last."""
        sizes = [self.lengths(row) for row in range(self.count)]
        return sorted(range(self.count), key=lambda row: (min(sizes[row]) < 2, sum(sizes[row])))

    def select(self, rows: list[int], box: Box | None = None) -> Arguments:
        """Return the arguments for these rows, trimmed to `box`: by default, to the first's own."""
        box = box or self.boxes[rows[0]]

        def cut(path: str, x: Any) -> Any:
            return self._cut(path, rows, box) if path in self.cuts else x

        named = dict(self.arguments.named)
        for name, value in named.items():
            if name in self.cuts:
                named[name] = self._cut(name, rows, box)
            elif isinstance(value, Padding):
                named[name] = _select_padding(value, rows, box)
            elif name in self._sample_lists:
                is_array = isinstance(value, numpy.ndarray)
                named[name] = value[rows] if is_array else type(value)([value[i] for i in rows])
            else:
                named[name] = map_values(cut, value, name)
        return Arguments(named, self.arguments.positional)

    def as_if_full(self, row: int) -> Arguments:
        """Return the arguments for one row, with masks that call its padding real."""
        selected = self.select([row], self.whole)
        for mask, places in zip(self.masks, _places_of(self.masks), strict=True):
            for name, value in self.arguments.named.items():
                if value is mask.source and isinstance(x := selected.named[name], Tensor):
                    full = selected.named[name] = torch.full_like(x, not is_inverted(mask.name))
                    for size, place in zip(
                        () if mask.widths else full.view(-1), places, strict=False
                    ):
                        size.fill_(self.widths[place])
        return selected

    def with_only(self, row: int) -> "PaddedBatch":
        """Return a batch of one sample, which keeps its padding."""
        arguments = self.select([row], self.whole)
        masks = [mask._replace(boxes=[mask.boxes[row]]) for mask in self.masks]
        reading = Reading(self.widths, self.cuts)
        return PaddedBatch(arguments, tensors_of(arguments.named), masks, reading)

    def describe(self) -> str:
        """Say which axes are split and trimmed, for an error."""
        parts = []
        for path, (batch_axis, padded) in self.cuts.items():
            axes = [] if batch_axis is None else [f"the batch on axis {batch_axis}"]
            axes += [f"padding on axis {axis}" for axis, _ in padded]
            if axes:
                parts.append(f"`{path}` {tuple(self.tensors[path].shape)} with {', '.join(axes)}")
        return "; ".join(parts)

    def _cut(self, path: str, rows: list[int], box: Box) -> Tensor:
        x, (batch_axis, padded) = self.tensors[path], self.cuts[path]
        if batch_axis is not None and len(rows) == 1 and not x.requires_grad:
            x = x.narrow(batch_axis, rows[0], 1)
        elif batch_axis is not None:
            # A tensor of indices would have to be sent to the device. And one split has one
            # backward, where each slice would make a gradient of the whole batch.
            if path not in self._rows:
                self._rows[path] = x.split(1, batch_axis)
            pieces = self._rows[path]
            x = torch.cat([pieces[row] for row in rows], batch_axis)
        for axis, place in padded:
            x = x.narrow(axis, *box[place])
        return x.contiguous() if padded else x

    def _has_item_for_each_sample(self, value: Any) -> bool:
        """Return True for a list of samples, and False for a list of batches or of settings."""
        is_mask = isinstance(value, tuple) and any(value is mask.source for mask in self.masks)
        is_sequence = isinstance(value, list) or (isinstance(value, numpy.ndarray) and value.ndim)
        if not (is_mask or is_sequence) or len(value) != self.count:
            return False
        inside = tensors_of(value).values()
        return not inside or not all(self.count in x.shape[:2] for x in inside)


def find_batch(
    model: nn.Module,
    arguments: Arguments,
    masks: list[Mask],
    dims: tuple[int, ...] | None,
    memory: AxisMemory,
    can_run: Callable[[Arguments], bool],
) -> PaddedBatch:
    """Find where the samples lie. If shapes leave a doubt, only one reading must be able to run."""
    tensors = tensors_of(arguments.named)
    if len({len(mask.boxes) for mask in masks}) > 1:
        sizes = ", ".join(f"{mask.label} has {len(mask.boxes)}" for mask in masks)
        raise ShapeError(f"The masks differ in their number of samples: {sizes}.")
    readings = _Reader(model, tensors, masks, dims, memory).readings()
    distinct: dict[Hashable, PaddedBatch] = {}
    for reading in readings:
        batch = PaddedBatch(arguments, tensors, masks, reading)
        distinct.setdefault(_effect_of(batch), batch)
        if len(distinct) > _MOST_READINGS:
            raise _in_doubt(list(distinct.values()))
    batches = list(distinct.values())
    if len(batches) == 1:
        return batches[0]
    if not batches:
        raise _disagreeing(masks)
    key = arguments.kind(), tuple(tuple(batch.cuts.items()) for batch in batches)
    if not (runnable := memory.runnable.get(key)):
        runnable = [i for i, batch in enumerate(batches) if can_run(_telling_pair(batch))]
        if len(memory.runnable) > _MOST_REMEMBERED:
            memory.runnable.clear()
        memory.runnable[key] = runnable
    # If none runs, the call raises the model's own error. Lengths prefer an axis that they fill.
    left = [batches[i] for i in runnable] or batches[:1]
    left = [batch for batch in left if _longest(batch.boxes) == batch.widths] or left
    if len(left) > 1:
        raise _in_doubt(left)
    return left[0]


class _Reader:
    """Lists the readings of a call that fit its shapes."""

    def __init__(
        self,
        model: nn.Module,
        tensors: dict[str, Tensor],
        masks: list[Mask],
        dims: tuple[int, ...] | None,
        memory: AxisMemory,
    ) -> None:
        self._model, self._tensors, self._masks = model, tensors, masks
        self._dims, self._memory = dims, memory
        self._count, self._places = len(masks[0].boxes), _places_of(masks)
        self._subjects: list[str] = []  # By mask: the path of the tensor that it describes.
        self._placements: list[list[Cut]] = []  # By mask: the ways in which it fits that tensor.
        for mask, places in zip(masks, self._places, strict=True):
            self._place(mask, places)

    def readings(self) -> Iterator[Reading]:
        """Yield each way to place the masks on their tensors, and then to cut the other tensors."""
        for own in itertools.product(*self._placements):
            batch_axes = {(p, cut.batch_axis) for p, cut in zip(self._subjects, own, strict=True)}
            if len(batch_axes) > len(set(self._subjects)):
                continue
            shapes = [self._tensors[path].shape for path in self._subjects]
            pairs = zip(shapes, own, strict=True)
            widths = tuple([shape[axis] for shape, cut in pairs for axis, _ in cut.padded])
            paths = list(dict.fromkeys([*self._subjects, *self._tensors]))
            options = [self._cuts_for(path, own, widths) for path in paths]
            for cuts in itertools.product(*options):
                yield Reading(widths, dict(zip(paths, cuts, strict=True)))

    def _place(self, mask: Mask, places: range) -> None:
        """Find the tensor that a mask describes, and the ways in which it fits."""
        paths = self._candidates(mask)
        for path in paths if mask.widths and mask.name != GIVEN else paths[:1]:
            if found := self._fitting_cuts(mask, places, path):
                self._subjects.append(path)
                self._placements.append(self._likely(path, found))
                return
        raise _misfit(mask, paths[0], self._tensors[paths[0]], self._dims_for(mask, paths[0]))

    def _candidates(self, mask: Mask) -> list[str]:
        """Return the tensors that a mask may describe: the one that it names, or else in order."""
        paths = [
            path
            for path, x in self._tensors.items()
            if x.ndim > 1 and "mask" not in _leaf(path) and _leaf(path) != "lengths"
            if x is not mask.source
        ]
        if not paths:
            raise ShapeError(
                f"{mask.label} describes the call's first tensor that has two axes or more, but "
                "there is none. Pass the padded batch as one tensor."
            )
        if mask.name == GIVEN:
            return paths
        side = _side(mask.name)
        words = () if side in _NO_SIDES else (side, side[:1])  # `key_padding_mask` names `k` too.
        named = [path for path in paths if _side(path) in words]
        return named or [p for p in paths if _side(p) not in self._other_sides(mask)] or paths

    def _other_sides(self, mask: Mask) -> set[str]:
        """Return the first words of the arguments that this mask does not describe."""
        sides = {*_OTHER_INPUTS, *(_side(other.name) for other in self._masks)}
        return sides - {_side(mask.name), *_NO_SIDES}

    def _dims_for(self, mask: Mask, path: str) -> tuple[int, ...] | None:
        if self._dims is not None and self._subjects[:1] in ([], [path]):
            return self._dims
        return mask.source._axes if isinstance(mask.source, Padding) else None

    def _fitting_cuts(self, mask: Mask, places: range, path: str) -> list[Cut]:
        """Return the ways in which a mask fits a tensor. Its batch is first, or follows the time."""
        x, dims, longest = self._tensors[path], self._dims_for(mask, path), _longest(mask.boxes)
        if dims is None:
            runs = _runs(x.ndim, len(places))
        else:
            is_valid = len(dims) == len(places) and all(-x.ndim <= a < x.ndim for a in dims)
            runs = [tuple(axis % x.ndim for axis in dims)] if is_valid else []
        return [
            Cut(batch_axis, tuple(zip(run, places, strict=True)))
            for batch_axis in (0, 1)
            for run in runs
            if x.shape[batch_axis] == self._count and batch_axis not in run
            if (batch_axis == 0 or 0 in run) and _fits(x, run, mask.widths, longest)
        ]

    def _likely(self, path: str, cuts: list[Cut]) -> list[Cut]:
        """Drop the cuts that earlier calls, or the model's own layers, speak against."""
        cuts = [cut for cut in cuts if self._is_possible(path, cut)] or cuts
        batch_first = [cut for cut in cuts if cut.batch_axis == 0]
        if batch_first and len(batch_first) < len(cuts) and not _may_be_time_first(self._model):
            return batch_first
        return cuts

    def _cuts_for(self, path: str, own: Sequence[Cut], widths: tuple[int, ...]) -> list[Cut]:
        """Return the ways to cut one tensor, once each mask has its place on its own tensor."""
        x = self._tensors[path]
        described = [i for i, subject in enumerate(self._subjects) if self._tensors[subject] is x]
        if described:
            return [self._joined([own[i] for i in described])]
        for mask, places in zip(self._masks, self._places, strict=True):
            if x is mask.source:
                return [_cut_of_mask(mask, places)]
        runs: list[tuple[tuple[int, int], ...]] = []  # Axes that have the widths of one mask.
        mirrored = []
        for mask, subject, cut in zip(self._masks, self._subjects, own, strict=True):
            if _side(path) in self._other_sides(mask) - {_side(subject)}:
                continue
            axes, own_places = zip(*cut.padded, strict=True)
            for run in dict.fromkeys([axes, *_runs(x.ndim, len(axes))]):
                if max(run) < x.ndim and _fits(x, run, [widths[p] for p in own_places], ()):
                    runs.append(tuple(zip(run, own_places, strict=True)))
            if _mirrors(path, x, self._tensors[subject], cut) and self._is_possible(path, cut):
                mirrored.append(cut)
        cuts = mirrored or self._combinations(path, runs, own[0])
        if _side(path) in _DOUBTFUL_INPUTS:
            cuts += [cut._replace(padded=()) for cut in cuts]
        return cuts

    def _combinations(
        self, path: str, runs: list[tuple[tuple[int, int], ...]], first: Cut
    ) -> list[Cut]:
        """Return each choice of a batch axis and of runs that leaves no fitting size unused."""
        x = self._tensors[path]
        runs = [run for run in runs if self._is_possible(path, Cut(None, run))]
        # A recurrent state has its layers first.
        batch_axes = [
            axis
            for axis in range(min(x.ndim, 2 if x.ndim > 2 or first.batch_axis else 1))
            if x.shape[axis] == self._count and self._is_possible(path, Cut(axis, ()))
        ]
        cuts = []
        for batch_axis, chosen in itertools.product([*batch_axes, None], _subsets(runs)):
            padded = sum(chosen, ())
            axes, places = [batch_axis, *dict(padded)], {place for _, place in padded}
            has_free_batch = batch_axis is None and any(axis not in axes for axis in batch_axes)
            has_free_run = any(
                all(axis not in axes and place not in places for axis, place in run) for run in runs
            )
            if len(set(axes)) == 1 + len(padded) and not (has_free_batch or has_free_run):
                cuts.append(Cut(batch_axis, padded))
        return cuts

    def _joined(self, cuts: list[Cut]) -> Cut:
        """Return the one cut of a tensor that several masks describe."""
        boxes = [box for mask in self._masks for box in zip(*mask.boxes, strict=True)]
        padded: dict[int, int] = {}
        for axis, place in (pair for cut in cuts for pair in cut.padded):
            if boxes[padded.setdefault(axis, place)] != boxes[place]:
                raise _disagreeing(self._masks)
        return Cut(cuts[0].batch_axis, tuple(padded.items()))

    def _is_possible(self, path: str, cut: Cut) -> bool:
        rank, memory = self._tensors[path].ndim, self._memory
        return (path, rank, cut.batch_axis) not in memory.not_batch and not any(
            (path, rank, axis) in memory.not_padded for axis, _ in cut.padded
        )


def _places_of(masks: list[Mask]) -> list[range]:
    ends = itertools.accumulate((len(mask.boxes[0]) for mask in masks), initial=0)
    return [range(start, stop) for start, stop in itertools.pairwise(ends)]


def _cut_of_mask(mask: Mask, places: range) -> Cut:
    """Return the cut of a mask itself. Lengths are only split."""
    axes = [axis for axis, size in enumerate(mask.source.shape) if axis and size != 1]
    return Cut(0, tuple(zip(axes, places, strict=False)) if mask.widths else ())


def _leaf(path: str) -> str:
    return path.rpartition(".")[2]


def _side(path: str) -> str:
    """Return the first word of a name. `src_key_padding_mask` describes `src`."""
    return _leaf(path).partition("_")[0]


def _runs(rank: int, count: int) -> list[tuple[int, ...]]:
    """Return each run of `count` axes in a row."""
    return [tuple(range(first, first + count)) for first in range(rank - count + 1)]


def _subsets(items: list[Any]) -> Iterable[tuple[Any, ...]]:
    sizes = range(len(items) + 1)
    return itertools.chain.from_iterable(itertools.combinations(items, n) for n in sizes)


def _fits(
    x: Tensor, axes: Sequence[int], widths: Sequence[int] | None, longest: Sequence[int]
) -> bool:
    """Return True if the axes have these widths. If those are unknown, they must hold `longest`."""
    if widths is None:
        return all(x.shape[axis] >= n for axis, n in zip(axes, longest, strict=True))
    return all(x.shape[axis] == n for axis, n in zip(axes, widths, strict=True))


def _mirrors(path: str, x: Tensor, subject: Tensor, cut: Cut) -> bool:
    """Return True if `x` has a value for each position of `subject`, laid out in the same way."""
    axes = [cut.batch_axis or 0, *dict(cut.padded)]
    if max(axes) >= x.ndim or any(x.shape[axis] != subject.shape[axis] for axis in axes):
        return False
    widths = [x.shape[axis] for axis, _ in cut.padded]
    if "mask" in _leaf(path):  # In a square batch, it may be a mask for each pair of tokens.
        return sum(size in widths for size in x.shape) == len(widths)
    others = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return x.shape == subject.shape or not any(size in widths for size in others)


def _may_be_time_first(model: nn.Module) -> bool:
    return any(getattr(module, "batch_first", True) is False for module in model.modules())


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


def _telling_pair(batch: PaddedBatch) -> Arguments:
    """Return copies of the largest padded sample, on which a wrong reading is likely to fail."""
    padded = [row for row in range(batch.count) if batch.boxes[row] != batch.whole]
    row = max(padded or [0], key=lambda row: sum(batch.lengths(row)))
    count = next(n for n in itertools.count(2) if n not in (batch.count, *batch.lengths(row)))
    return batch.select([row] * count)


def _longest(boxes: list[Box]) -> tuple[int, ...]:
    return tuple([max([span.length for span in spans]) for spans in zip(*boxes, strict=True)])


def _select_padding(padding: Padding, rows: list[int], box: Box) -> Padding:
    """Return the `Padding` of these rows, once they are trimmed."""
    selected, shape = copy.copy(padding), [len(rows), *padding._shape[1:]]
    for axis, span in zip(padding._axes, box, strict=False):
        shape[axis] = span.length
    if isinstance(padding.sizes, list):
        selected.sizes = [padding.sizes[row] for row in rows]
    selected._shape = tuple(shape)
    return selected


def _misfit(mask: Mask, path: str, x: Tensor, dims: tuple[int, ...] | None) -> ShapeError:
    sizes = f"widths {mask.widths}" if mask.widths else f"sizes of up to {_longest(mask.boxes)}"
    hint = " For token ids, return ids != pad_id." if mask.name == GIVEN else ""
    return ShapeError(
        f"{mask.label} gives {len(mask.boxes)} samples with {sizes}. That does not fit "
        f"{'' if dims is None else f'axes {dims} of '}`{path}`, of shape {tuple(x.shape)}.\n"
        "Pass mask= a function that returns each sample's sizes in that tensor, and dims= its "
        f"padded axes.{hint}"
    )


def _disagreeing(masks: list[Mask]) -> ShapeError:
    return ShapeError(
        f"{' and '.join(mask.label for mask in masks)} disagree about the padding of one tensor. "
        "Pass mask= a function that returns the one that describes it."
    )


def _in_doubt(batches: list[PaddedBatch]) -> ShapeError:
    return ShapeError(
        "The shapes of this call leave in doubt which axes hold the batch and the padding. It may "
        f"be\n    {batches[0].describe()}\nor\n    {batches[1].describe()}\n"
        "Pass dims= the input's padded axes to batch_invariant. If the doubt is about another "
        "argument, pad this batch by one more position, so that the sizes differ."
    )
