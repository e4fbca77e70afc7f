"""Cuts samples out of a padded batch, given the batch axis and the padded axes of each argument.

A padded axis is known by its place: its index among all axes of all the call's masks.
"""

import copy
import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ..._align import Padding
from ..._runtime.trees import map_values, tensors_of
from .arguments import NamedArguments
from .masks import Box, Mask, Span, is_inverted
from .memory import Findings


class Cut(NamedTuple):
    """Names the axes along which one tensor is split and trimmed."""

    batch_axis: int | None
    padded: tuple[tuple[int, int], ...]  # Each axis, with its place.


class Reading(NamedTuple):
    """Describes one way to read the axes of a call's tensors that fits all of their shapes."""

    widths: tuple[int, ...]  # By place.
    cuts: dict[str, Cut]  # By path.
    sample_lists: set[str]  # The paths of the lists that have an item for each sample.
    subjects: list[str]  # By mask: the path of the tensor that it describes.


class PaddedBatch:
    """Holds a call's arguments, with the position of each sample in them."""

    def __init__(
        self,
        arguments: NamedArguments,
        tensors: dict[str, Tensor],
        masks: list[Mask],
        reading: Reading,
    ) -> None:
        self.arguments, self.tensors, self.masks = arguments, tensors, masks
        self.widths, self.cuts, self.sample_lists, self.subjects = reading
        self.boxes: list[Box] = [
            sum(row, ()) for row in zip(*(m.boxes for m in masks), strict=True)
        ]
        self.count = len(self.boxes)
        self.whole: Box = tuple([Span(0, width) for width in self.widths])
        self.has_padding = any(box != self.whole for box in self.boxes)
        # Matches whose trials all failed. They are not tried again if the call works.
        self.untried: dict[Hashable, Findings] = {}
        self._rows: dict[str, tuple[Tensor, ...]] = {}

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

    def select(self, rows: list[int], box: Box | None = None) -> NamedArguments:
        """Return the arguments for these rows, trimmed to `box`: by default, to the first's own."""
        box = box or self.boxes[rows[0]]
        named = {name: self._select(name, x, rows, box) for name, x in self.arguments.named.items()}
        return NamedArguments(named, self.arguments.positional)

    def as_if(self, rows: list[int], box: Box) -> NamedArguments:
        """Return the arguments for these rows, trimmed to `box`, with masks that call it real."""
        selected = self.select(rows, box)
        for mask, places in zip(self.masks, places_of(self.masks), strict=True):
            for name, value in self.arguments.named.items():
                if value is mask.source:
                    widths = [box[place].length for place in places]
                    selected.named[name] = _filled(mask, selected.named[name], widths)
        return selected

    def with_only(self, row: int) -> "PaddedBatch":
        """Return a batch of one sample, which keeps its padding."""
        arguments = self.select([row], self.whole)
        masks = [mask._replace(boxes=[mask.boxes[row]]) for mask in self.masks]
        reading = Reading(self.widths, self.cuts, self.sample_lists, self.subjects)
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

    def _select(self, path: str, value: Any, rows: list[int], box: Box) -> Any:
        if path in self.cuts:
            return self._cut(path, rows, box)
        if path in self.sample_lists:
            is_array = isinstance(value, numpy.ndarray)
            return value[rows] if is_array else type(value)([value[row] for row in rows])
        if isinstance(value, Padding):
            return _select_padding(value, rows, box)
        if type(value) is dict and value:
            return {key: self._select(f"{path}.{key}", x, rows, box) for key, x in value.items()}
        return map_values(
            lambda p, x: self._cut(p, rows, box) if p in self.cuts else x, value, path
        )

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


def places_of(masks: list[Mask]) -> list[range]:
    """Return the places of each mask's axes."""
    ends = itertools.accumulate((len(mask.boxes[0]) for mask in masks), initial=0)
    return [range(start, stop) for start, stop in itertools.pairwise(ends)]


def _filled(mask: Mask, value: Any, widths: list[int]) -> Any:
    """Return a mask or lengths as they would be if each sample filled these widths."""
    if isinstance(value, (list, tuple)) and not mask.widths:
        return type(value)([tuple(widths) if numpy.ndim(value[0]) else widths[0]] * len(value))
    if not isinstance(value, Tensor):
        return value
    full = torch.full_like(value, not is_inverted(mask.name))
    for index, width in enumerate(() if mask.widths else widths):
        full.view(len(full), -1)[:, index].fill_(width)
    return full


def _select_padding(padding: Padding, rows: list[int], box: Box) -> Padding:
    """Return the `Padding` of these rows, once they are trimmed."""
    selected, shape = copy.copy(padding), [len(rows), *padding._shape[1:]]
    for axis, span in zip(padding._axes, box, strict=False):
        shape[axis] = span.length
    if isinstance(padding.sizes, list):
        selected.sizes = [padding.sizes[row] for row in rows]
    selected._shape = tuple(shape)
    return selected


def holds_padding(batch: PaddedBatch, path: str, x: Tensor) -> bool:
    """Return True if `x` holds one value or vector on the padding, and has no more of its own."""
    batch_axis, padded = batch.cuts[path]
    if batch_axis is None:
        x, batch_axis = x[..., None].expand(*x.shape, batch.count), x.ndim
    axes, places = zip(*padded, strict=True)
    x = x.movedim((batch_axis, *axes), tuple(range(1 + len(axes))))[..., None].flatten(
        1 + len(axes)
    )
    real = torch.zeros(x.shape[:-1], dtype=torch.bool, device="cpu")
    for row, box in zip(real, batch.boxes, strict=True):
        row[tuple([slice(box[place].start, sum(box[place])) for place in places])] = True
    if real.all():
        return False
    # A lone position always equals itself, so it must hold one value and not a vector.
    pads = x[~real]
    fill = pads[0] if len(pads) > 1 else pads[0, :1]
    if (is_set := (x != fill).any(-1))[~real].any():
        return False
    # A second input that is shorter in each row holds that value only at its ends.
    on_left = [axis for axis, p in enumerate(places, 1) if any(b[p].start for b in batch.boxes)]
    steps = (is_set.flip(on_left).int().diff(dim=axis) for axis in range(1, real.ndim))
    return torch.equal(is_set, real) or any((step > 0).any() for step in steps)
