"""Lists the readings of a call's axes that fit its shapes. `axes.py` chooses among them."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ..._align import Padding
from ..._runtime.errors import ShapeError
from .batch import Cut, places_of
from .masks import GIVEN, Box, Mask
from .memory import AxisMemory

# An argument whose name starts with one of these is another input, with a mask of its own.
_OTHER_INPUTS = ("decoder", "tgt", "memory", "pixel")
# These are another input in cross-attention, and the same one in self-attention.
_DOUBTFUL_INPUTS = ("query", "q", "context")
_NO_SIDES = ("attention", "padding", "lengths")  # These masks name no argument.


class AxisReader:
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
        self._count, self._places = len(masks[0].boxes), places_of(masks)
        self.subjects: list[str] = []  # By mask: the path of the tensor that it describes.
        self._placements: list[list[Cut]] = []  # By mask: the ways in which it fits that tensor.
        for mask, places in zip(masks, self._places, strict=True):
            self._place(mask, places)

    def readings(self) -> Iterator[tuple[tuple[int, ...], dict[str, Cut]]]:
        """Yield each way to place the masks on their tensors, and then to cut the other tensors."""
        for own in itertools.product(*self._placements):
            batch_axes = {(p, cut.batch_axis) for p, cut in zip(self.subjects, own, strict=True)}
            if len(batch_axes) > len(set(self.subjects)):
                continue
            shapes = [self._tensors[path].shape for path in self.subjects]
            pairs = zip(shapes, own, strict=True)
            widths = tuple([shape[axis] for shape, cut in pairs for axis, _ in cut.padded])
            paths = list(dict.fromkeys([*self.subjects, *self._tensors]))
            options = [self._cuts_for(path, own, widths) for path in paths]
            for cuts in itertools.product(*options):
                yield widths, dict(zip(paths, cuts, strict=True))

    def _place(self, mask: Mask, places: range) -> None:
        """Find the tensor that a mask describes, and the ways in which it fits."""
        paths = self._candidates(mask)
        for path in paths if mask.widths and mask.name != GIVEN else paths[:1]:
            if found := self._fitting_cuts(mask, places, path):
                self.subjects.append(path)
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
        if self._dims is not None and self.subjects[:1] in ([], [path]):
            return self._dims
        return mask.source._axes if isinstance(mask.source, Padding) else None

    def _fitting_cuts(self, mask: Mask, places: range, path: str) -> list[Cut]:
        """Return the ways in which a mask fits a tensor. The batch may follow the time."""
        x, dims, longest = (
            self._tensors[path],
            self._dims_for(mask, path),
            longest_sizes(mask.boxes),
        )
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
        described = [i for i, subject in enumerate(self.subjects) if self._tensors[subject] is x]
        if described:
            return [self._joined([own[i] for i in described])]
        for mask, places in zip(self._masks, self._places, strict=True):
            if x is mask.source:
                return [_cut_of_mask(mask, places)]
        runs: list[tuple[tuple[int, int], ...]] = []  # Axes that have the widths of one mask.
        mirrored = []
        for mask, subject, cut in zip(self._masks, self.subjects, own, strict=True):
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
        subsets = [each for n in range(len(runs) + 1) for each in itertools.combinations(runs, n)]
        for batch_axis, chosen in itertools.product([*batch_axes, None], subsets):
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
                raise disagreeing_error(self._masks)
        return Cut(cuts[0].batch_axis, tuple(padded.items()))

    def _is_possible(self, path: str, cut: Cut) -> bool:
        rank, memory = self._tensors[path].ndim, self._memory
        return (path, rank, cut.batch_axis) not in memory.not_batch and not any(
            (path, rank, axis) in memory.not_padded for axis, _ in cut.padded
        )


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
    # In a square batch, it may be a mask or a bias for each pair of tokens.
    is_like_ids = not x.is_floating_point() and x.dtype != torch.bool
    if "mask" in _leaf(path) or not (is_like_ids or (x.ndim > 2 and x.shape == subject.shape)):
        return sum(size in widths for size in x.shape) == len(widths)
    others = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return x.shape == subject.shape or not any(size in widths for size in others)


def _may_be_time_first(model: nn.Module) -> bool:
    return any(getattr(module, "batch_first", True) is False for module in model.modules())


def longest_sizes(boxes: list[Box]) -> tuple[int, ...]:
    return tuple([max([span.length for span in spans]) for spans in zip(*boxes, strict=True)])


def _misfit(mask: Mask, path: str, x: Tensor, dims: tuple[int, ...] | None) -> ShapeError:
    sizes = (
        f"widths {mask.widths}" if mask.widths else f"sizes of up to {longest_sizes(mask.boxes)}"
    )
    hint = " For token ids, return ids != pad_id." if mask.name == GIVEN else ""
    return ShapeError(
        f"{mask.label} gives {len(mask.boxes)} samples with {sizes}. That does not fit "
        f"{'' if dims is None else f'axes {dims} of '}`{path}`, of shape {tuple(x.shape)}.\n"
        "Pass mask= a function that returns each sample's sizes in that tensor, and dims= its "
        f"padded axes.{hint}"
    )


def disagreeing_error(masks: list[Mask]) -> ShapeError:
    return ShapeError(
        f"{' and '.join(mask.label for mask in masks)} disagree about the padding of one tensor. "
        "Pass mask= a function that returns the one that describes it."
    )
