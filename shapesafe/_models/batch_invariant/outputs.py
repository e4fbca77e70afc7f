"""Finds the batch axis of each output, and pads the groups' outputs into one batch again."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.errors import ShapeError
from ..._runtime.trees import map_nested, map_values, nested, tensors_of, values_of
from .arguments import NamedArguments, Run
from .batch import PaddedBatch
from .masks import Box, is_inverted

Shapes = dict[str, tuple[int, ...]]  # By path.


class GroupResult(NamedTuple):
    """Holds what the model returned for one group of samples."""

    rows: list[int]
    tree: Any  # Each list that has an item for each sample is an array of objects here.
    values: dict[str, Any]  # By path.
    inverted: set[str]  # The paths of the masks that are True on padding.


@dataclass
class OutputLayout:
    """Says where the samples lie in the outputs of one kind of call."""

    sample_lists: set[int]  # The indices of the outermost lists that have an item for each sample.
    is_stored: bool  # Whether these are values that `forward` stores on the model.
    batch_axes: dict[str, int] = field(default_factory=dict)
    ranks: dict[str, int] = field(default_factory=dict)
    cache_settings: set[str] = field(default_factory=set)  # They are the longest sample's.
    # The outputs' shapes at some known lengths. They show which axes keep a length.
    witnesses: dict[tuple[int, ...], Shapes] = field(default_factory=dict)

    @classmethod
    def of(
        cls, one: object, two: object, lengths: tuple[int, ...], is_stored: bool = False
    ) -> "OutputLayout":
        """Learn the layout from the outputs for a sample, and for two copies of it."""
        lists = zip(nested(list, one), nested(list, two), strict=False)
        layout = cls({i for i, (a, b) in enumerate(lists) if (len(a), len(b)) == (1, 2)}, is_stored)
        singles, doubles = (values_of(layout._with_arrays(tree)) for tree in (one, two))
        cached = ids_in_caches(one)
        for path in {**singles, **doubles}:
            single, double = singles.get(path), doubles.get(path)
            if isinstance(single, int) and single == double:  # It may be a setting, as a stride is.
                continue
            if (axis := _batch_axis(single, double)) is not None:
                layout.batch_axes[path], layout.ranks[path] = axis, doubles[path].ndim
            elif id(single) in cached:
                layout.cache_settings.add(path)
            else:
                raise layout._no_batch_axis(path, double if single is None else single)
        layout.witnesses[lengths] = _shapes(doubles)
        return layout

    def fits(self, result: object) -> bool:
        """Return True if `result` has the outputs that this layout describes."""
        values = values_of(self._with_arrays(result))
        paths = {path for path, y in values.items() if not isinstance(y, int)}
        return paths == self.batch_axes.keys() | self.cache_settings

    def read(self, rows: list[int], arguments: NamedArguments, result: object) -> GroupResult:
        """Take a group's result apart, and check that each output has its batch axis."""
        tree = self._with_arrays(result)
        values = values_of(tree)
        for path, axis in self.batch_axes.items():
            y = values.get(path)
            if y is None:
                raise _differs(path)
            if len(rows) == 1 and y.ndim == self.ranks[path] - 1:  # The model called `squeeze()`.
                y = values[path] = y[(slice(None),) * axis + (None,)]
            if y.ndim != self.ranks[path] or y.shape[axis] != len(rows):
                raise self._no_batch_axis(path, y)
        masks = [x for name, x in arguments.named.items() if is_inverted(name)]
        inverted = {p for p, y in values.items() if is_inverted(p) or any(y is x for x in masks)}
        return GroupResult(rows, tree, values, inverted)

    def sample(self, group: GroupResult, index: int) -> list[Any]:
        """Return all tensors, numbers and strings that one sample of a group got."""
        found: list[Any] = []
        for path, axis in self.batch_axes.items():
            y = group.values[path]
            if _is_list(y):
                found += [*values_of(y[index]).values(), *nested(str, y[index])]
            else:
                found.append(torch.as_tensor(y).select(axis, index))
        return found

    def merge(self, batch: PaddedBatch, groups: list[GroupResult], run_trial: Run) -> Any:
        """Return the result for the whole batch, in the structure that the model gave it."""
        longest = max(groups, key=lambda group: sum(batch.lengths(group.rows[0])))
        for group in groups:
            if odd := group.values.keys() ^ longest.values.keys():
                raise _differs(min(odd))
        rows = [row for group in groups for row in group.rows]
        order = sorted(range(batch.count), key=rows.__getitem__)

        def merged(path: str, y: Any) -> Any:
            parts = [group.values[path] for group in groups]
            if path not in self.batch_axes:
                if path not in self.cache_settings and any(part != y for part in parts):
                    raise self._no_batch_axis(path, y)
                return y
            if _is_list(y):
                return numpy.concatenate(parts)[order].tolist()
            parts, axis = [*map(torch.as_tensor, parts)], self.batch_axes[path]
            samples: list[Tensor] = []
            for part in self._padded(batch, groups, path, parts, run_trial):
                samples += part.split(1, axis) if part.shape[axis] > 1 else [part]
            whole = torch.cat([samples[index] for index in order], axis)
            return whole if isinstance(y, Tensor) else whole.numpy()

        return map_values(merged, longest.tree)

    def _padded(
        self,
        batch: PaddedBatch,
        groups: list[GroupResult],
        path: str,
        parts: list[Tensor],
        run_trial: Run,
    ) -> list[Tensor]:
        """Pad each group's part of one output to the size that the whole batch has."""
        boxes = [batch.boxes[group.rows[0]] for group in groups]
        margins: list[list[int]] = [[] for _ in groups]  # As `F.pad` takes them: last axis first.
        taken: list[int] = []
        for axis in range(parts[0].ndim):
            sizes = [part.shape[axis] for part in parts]
            width, starts = max(sizes), [0] * len(sizes)
            if axis == self.batch_axes[path]:
                sizes = [width] * len(sizes)
            elif places := self._kept_places(batch, boxes, path, axis, sizes, run_trial):
                # The axes of a square sample keep their order.
                taken.append(next((place for place in places if place not in taken), places[0]))
                width, starts = batch.widths[taken[-1]], [box[taken[-1]].start for box in boxes]
            elif min(sizes) < width:
                on_left = _left_padded(batch, boxes, path, sizes)
                starts = [width - n if left else 0 for n, left in zip(sizes, on_left, strict=True)]
            for margin, start, size in zip(margins, starts, sizes, strict=True):
                margin[:0] = start, width - start - size
        fill = _padding_value(parts[0]) if path in groups[0].inverted else 0
        pairs = zip(parts, margins, strict=True)
        return [F.pad(part, margin, value=fill) if any(margin) else part for part, margin in pairs]

    def _kept_places(
        self,
        batch: PaddedBatch,
        boxes: list[Box],
        path: str,
        axis: int,
        sizes: list[int],
        run_trial: Run,
    ) -> list[int]:
        """Return the padded axes whose length this axis of an output keeps."""
        columns = list(zip(*boxes, strict=True))
        places = [p for p, spans in enumerate(columns) if [span.length for span in spans] == sizes]
        are_alike = len({(batch.widths[place], columns[place]) for place in places}) <= 1
        if are_alike and (not places or len(set(sizes)) > 1 or batch.widths[places[0]] == sizes[0]):
            return places

        # The sizes may be equal by chance, so ask for outputs at other lengths.
        def confirmed() -> list[int]:
            seen = list(self.witnesses.items())
            return [p for p in places if all(shapes[path][axis] == at[p] for at, shapes in seen)]

        left = confirmed()
        is_sure = len(left) == 1 and any(at[left[0]] != sizes[0] for at in [*self.witnesses])
        if left and not is_sure and batch.widths not in self.witnesses:
            full = self.read([0], batch.arguments, run_trial(batch.as_if([0], batch.whole)))
            self.witnesses[batch.widths] = _shapes(full.values)
        return confirmed()

    def _no_batch_axis(self, path: str, y: object) -> ShapeError:
        shape = f", of shape {tuple(y.shape)}," if isinstance(y, Tensor) else ""
        name = f"The attribute `{path}` that forward stores" if self.is_stored else _name(path)
        advice = (
            "Store or return one value for each sample. Or wrap a submodule that does not store it."
            if self.is_stored
            else "If it is a loss, wrap the encoder inside the model instead, as in "
            "shapesafe.batch_invariant(model.encoder). Or compute the loss outside the model."
        )
        return ShapeError(
            f"{name}{shape} has no batch axis, so it cannot be put together from the samples' own "
            f"results.\n{advice}"
        )

    def _with_arrays(self, result: object) -> object:
        """Turn each list of samples into an array, so that it counts as one output."""
        if not self.sample_lists:
            return result
        indices = itertools.count()

        def change(items: list[Any]) -> Any:
            is_samples = next(indices) in self.sample_lists
            return numpy.fromiter(items, object, len(items)) if is_samples else items

        return map_nested(change, list, result)


def ids_in_caches(tree: object) -> set[int]:
    """Return the id of each tensor that lies in a cache of keys and values."""
    if isinstance(tree, (Mapping, tuple)):
        parts = tree.values() if isinstance(tree, Mapping) else tree
        return {each for part in parts for each in ids_in_caches(part)}
    is_cache = type(tree).__name__.endswith("Cache")
    return set(map(id, tensors_of(tree).values())) if is_cache else set()


def _batch_axis(single: Any, double: Any) -> int | None:
    """Return the one axis that has grown from 1 to 2, or that the single sample lacks."""
    if hasattr(single, "shape") and hasattr(double, "shape"):
        for axis, size in enumerate(double.shape):
            before, after = double.shape[:axis], double.shape[axis + 1 :]
            if size == 2 and single.shape in ((*before, 1, *after), (*before, *after)):
                return axis
    return None


def _left_padded(
    batch: PaddedBatch, boxes: Sequence[Box], path: str, sizes: list[int]
) -> list[bool]:
    """Say for each group whether the input axis that these sizes follow is padded on the left."""
    sides: dict[tuple[bool, ...], bool] = {}  # Whether the sizes grow with that axis's length.
    for width, spans in zip(batch.widths, zip(*boxes, strict=True), strict=True):
        if any(span.start and sum(span) < width for span in spans):
            raise ShapeError(
                f"{_name(path)} does not keep its input's length, and a sample has padding on "
                "both sides, so its position is in doubt. Pad each sample on one side."
            )
        has_left = any(span.start for span in spans)
        side = tuple([has_left and sum(span) == width for span in spans])
        pairs = sorted({(span.length, n) for span, n in zip(spans, sizes, strict=True)})
        grows = all(a[0] < b[0] and a[1] <= b[1] for a, b in itertools.pairwise(pairs))
        sides[side] = sides.get(side, False) or grows
    fitting = [side for side, grows in sides.items() if grows or len(sides) == 1]
    if len(fitting) != 1:
        raise ShapeError(
            f"{_name(path)} does not keep an input's length, and the inputs are padded on "
            "different sides, so its side is in doubt. Pad them all on the same side."
        )
    return list(fitting[0])


def _padding_value(mask: Tensor) -> float:
    """Return what marks padding in a `*padding_mask` of this dtype."""
    return float("-inf") if mask.is_floating_point() else 1


def _is_list(y: object) -> bool:
    return isinstance(y, numpy.ndarray) and y.dtype == object


def _shapes(values: dict[str, Any]) -> Shapes:
    return {path: tuple(y.shape) for path, y in values.items() if hasattr(y, "shape")}


def _name(path: str) -> str:
    return f"The output `{path}`" if path else "The model's output"


def _differs(path: str) -> ShapeError:
    return ShapeError(
        f"{_name(path)} is there for some samples only, so their results cannot be put together. "
        "Make the model return the same outputs for each sample, or wrap the encoder inside it."
    )
