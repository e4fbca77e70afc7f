"""Describes how each of a model's outputs follows the input's size, and crops it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..._align.pad_collate import crop_end
from ..._align.size_rule import Scale, SizeRule, matching_axes
from ..._runtime.symbolic import known
from ..._runtime.trees import map_values, values_of
from .arguments import Sizes

Shapes = dict[str, Sizes | None]  # By path. An output that is no tensor has None.


class OutputAxis(NamedTuple):
    """Says which axis of the input one axis of an output follows, and at what scale."""

    axis: int
    place: int  # Of the input's axis that it follows.
    scale: Scale


class Output(NamedTuple):
    """Describes one output: its rank, and the axes that follow the input."""

    rank: int | None  # None if it is no tensor.
    axes: tuple[OutputAxis, ...]
    is_tangled: bool  # Whether an axis changes, but not with one axis of the input.

    def fits(self, shape: Sequence[int] | None, sizes: Sizes) -> bool:
        """Return True if an input of `sizes` gives this shape, which is None for no tensor."""
        if shape is None:
            return self.rank is None
        return self.rank == len(shape) and not any(
            known(shape[each.axis] != each.scale.at(sizes[each.place])) for each in self.axes
        )

    def has_places(self, places: Sequence[int]) -> bool:
        """Return True if it has an axis for each of these places, so that it can be cropped."""
        return all(any(True for each in self.axes if each.place == place) for place in places)


Outputs = dict[str, Output]  # By path.


def describes(outputs: Outputs, shapes: Shapes, sizes: Sizes) -> bool:
    """Return True if each of these shapes is the one that an input of `sizes` gives."""
    return all(path in outputs and outputs[path].fits(x, sizes) for path, x in shapes.items())


def shapes_of(result: object) -> Shapes:
    """Return the shape of each output in a model's result."""
    values = values_of(result)
    return {path: tuple(x.shape) if isinstance(x, Tensor) else None for path, x in values.items()}


def stated_output(
    rule: SizeRule, shape: Sizes | None, axes: tuple[int, ...], rank: int, valid: Sizes
) -> Output:
    """Describe an output under a rule that the user wrote, for an input of this rank."""
    if shape is None:
        return Output(None, (), False)
    own = matching_axes(axes, rank, len(shape)) or ()
    scales = scales_of(rule, len(axes))
    stated = tuple([OutputAxis(axis, place, scales[place]) for place, axis in enumerate(own)])
    is_batch = 0 in own and 0 not in axes
    fits = not is_batch and Output(len(shape), stated, False).fits(shape, valid)
    return Output(len(shape), stated if fits else (), False)


def scales_of(rule: SizeRule, count: int) -> tuple[Scale, ...]:
    """Return the rule's scale for each of `count` axes."""
    return rule._scales * (count // len(rule._scales))


def crop_outputs(result: object, outputs: Outputs, sizes: Sizes) -> object:
    """Return `result`, with each of `outputs` cropped to what an input of `sizes` gives."""

    def crop(path: str, y: Tensor) -> Tensor:
        if path not in outputs:
            return y
        own = outputs[path].axes
        return crop_end(
            y, [a.axis for a in own], [a.scale for a in own], [sizes[a.place] for a in own]
        )

    return map_values(crop, result)
