"""Walks over the samples of a `collate`, and pads and stacks each member in turn."""

import copy
import math
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils.data import default_collate

from .._runtime.errors import ShapeError
from .._runtime.fills import Number
from .api import cat
from .size_rule import SizeRule, axes_of, matching_axes

Ints = tuple[int, ...]
Fills = Number | str | Sequence[Any] | Mapping[Any, Any]
# For each tensor in a batch of tuples or dicts, by its dotted path: its shape and its padded axes.
Members = dict[str, tuple[Ints, Ints]]


class _FirstTensor(NamedTuple):
    """Describes the member that decides the padding. Its axes do not count the batch axis."""

    name: str
    shapes: list[torch.Size]
    device: torch.device
    axes: Ints
    sizes: list[Ints]  # Of each sample, on those axes.
    target: Ints


class Collator:
    """Runs one call of `collate`. It visits the same member of all samples at once."""

    def __init__(self, rule: SizeRule, dims: Ints | None, fill: Fills) -> None:
        self._rule, self._dims = rule, dims
        self._fill_is_shared = not _is_container(fill)
        self._default_fill: Any = fill if self._fill_is_shared else 0
        self.first: _FirstTensor | None = None
        self.members: Members = {}

    def collate(self, values: Sequence[Any], path: tuple[Any, ...], fill: Any) -> Any:
        """Return the batch for the member at `path`, given its value in each sample."""
        name, value = ".".join([str(key) for key in path]), values[0]
        _check_same_structure(values, name)
        if _is_container(value):
            return self._collate_container(values, path, _fills_by_key(value, fill, name))
        if _is_container(fill):
            raise ValueError(f"{_title(name)} takes one fill, not {fill!r}.")
        if _is_array(value):
            tensors = [x if isinstance(x, Tensor) else torch.as_tensor(x) for x in values]
            return self._collate_tensors(tensors, name, fill)
        try:
            return default_collate(list(values))
        except TypeError as error:
            raise TypeError(f"{_title(name)} cannot be collated: {error}") from None

    def _collate_container(
        self, values: Sequence[Any], path: tuple[Any, ...], fills: dict[Any, Any]
    ) -> Any:
        value, members = values[0], {}
        for place, (key, fill) in enumerate(fills.items()):
            column = [each[key if isinstance(each, Mapping) else place] for each in values]
            members[key] = self.collate(column, (*path, key), fill)
        if isinstance(value, MutableMapping):
            batch = copy.copy(value)
            batch.update(members)
            return batch
        if isinstance(value, Mapping):
            return members
        if hasattr(value, "_fields"):
            return type(value)(*members.values())
        return tuple(members.values()) if isinstance(value, tuple) else list(members.values())

    def _collate_tensors(self, tensors: list[Tensor], name: str, fill: Any) -> Tensor:
        shapes = [x.shape for x in tensors]
        if self.first is None and len(shapes[0]):
            self.first = self._read_first(name, shapes, tensors[0].device)
        first = self.first
        axes = _axes_padded_alike(name, shapes, first) if first else ()
        _check_other_axes(name, shapes, axes, first)
        outer = tuple([axis + 1 for axis in axes])
        if first and axes:
            batch = _stack(tensors, outer, first.target, self._fill_for(tensors, name, fill, first))
        else:
            batch = default_collate(tensors)
        self.members[name] = tuple(batch.shape), outer
        return batch

    def _read_first(
        self, name: str, shapes: list[torch.Size], device: torch.device
    ) -> _FirstTensor:
        dims = self._dims
        if dims is None and self._rule.dims is not None:
            dims = tuple([axis - (axis > 0) for axis in self._rule.dims])
        axes = axes_of(shapes[0], dims or tuple(range(1, len(shapes[0]))) or (0,))
        if other := _first_that_differs(shapes, axes):
            raise ShapeError(
                f"{_two_shapes(name, shapes, other)}, but may differ only on axes {axes}. To pad "
                "other axes, name them: dims=0 for (T, C), or dims=(0, 1) for (H, W) or (H, W, C)."
            )
        columns = [[shape[axis] for shape in shapes] for axis in axes]
        target = self._rule.next([max(each) for each in columns])
        return _FirstTensor(name, shapes, device, axes, list(zip(*columns, strict=True)), target)

    def _fill_for(
        self, tensors: list[Tensor], name: str, fill: Any, first: _FirstTensor
    ) -> Number | str:
        """Return a member's fill. Raise if the member holds classes, and has no fill of its own."""
        if not name or (fill is not None and not self._fill_is_shared):
            return fill
        dtype = tensors[0].dtype
        if dtype.is_floating_point or dtype.is_complex:
            return self._default_fill
        if _needs_padding(first):
            raise ValueError(
                f"{_title(name)} is {dtype} and needs padding, so it needs a fill of its own: 0 "
                "may be a class or a token. Give fill= the samples' structure, as in "
                "fill=(0, -100) or fill={'label': -100}. For a label, use the loss's ignore_index."
            )
        return 0


def _is_container(value: object) -> bool:
    return not isinstance(value, Tensor) and isinstance(value, (tuple, list, Mapping))


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) or (
        isinstance(value, numpy.ndarray) and value.dtype.kind not in "OSU"
    )


def _keys(container: Any) -> list[Any]:
    if isinstance(container, Mapping):
        return list(container)
    return list(getattr(container, "_fields", range(len(container))))


def _title(name: str) -> str:
    return f"Member {name} of a sample" if name else "A sample"


def _two_shapes(name: str, shapes: Sequence[torch.Size], other: int) -> str:
    subject = f"In member {name}, samples" if name else "Tensors"
    return f"{subject} 0 and {other} have shapes {tuple(shapes[0])} and {tuple(shapes[other])}"


def _needs_padding(first: _FirstTensor) -> bool:
    return any(sizes != first.target for sizes in first.sizes)


def _check_same_structure(values: Sequence[Any], name: str) -> None:
    """Raise if one member is of another kind, or has other keys, in some sample."""

    def structure(value: object) -> object:
        if _is_array(value):
            return "array"
        return set(_keys(value)) if _is_container(value) else None

    def describe(value: Any) -> str:
        if isinstance(value, Mapping):
            return f"has the keys {list(value)}"
        length = f" of length {len(value)}" if _is_container(value) else ""
        return f"is of type {type(value).__name__}{length}"

    expected = structure(values[0])
    for i, value in enumerate(values):
        if structure(value) != expected:
            raise TypeError(
                f"{_title(name)} {describe(values[0])} in sample 0, but {describe(value)} in "
                f"sample {i}. collate() takes tensors, and samples of one structure."
            )


def _fills_by_key(container: Any, fill: Any, name: str) -> dict[Any, Any]:
    """Return the fill for each key of a container, or None where `fill` gives none."""
    keys = _keys(container)
    if not _is_container(fill):
        return dict.fromkeys(keys, fill)
    if isinstance(fill, Mapping):
        if all(key in keys for key in fill):
            return {key: fill.get(key) for key in keys}
    elif len(fill) == len(keys) and not isinstance(container, Mapping):
        return dict(zip(keys, fill, strict=True))
    form = "a dict with some of those keys"
    if not isinstance(container, Mapping):
        form = f"a tuple of {len(keys)}, with None for a member that needs none"
    raise ValueError(
        f"{_title(name)} has the members {keys}, but its fill is {fill!r}. Pass {form}."
    )


def _axes_padded_alike(name: str, shapes: list[torch.Size], first: _FirstTensor) -> Ints:
    """Return the axes on which a member has the first tensor's sizes in every sample, if any.

    They are its last axes, or the same axes as the first tensor's, as for a second `(T, C)`.
    """
    if name == first.name or shapes == first.shapes:
        return first.axes
    rank, in_order = len(shapes[0]), sorted(first.axes)
    last = tuple([rank - len(in_order) + in_order.index(axis) for axis in first.axes])
    same = matching_axes(first.axes, len(first.shapes[0]), rank)
    found = [
        axes
        for axes in dict.fromkeys([last, same])
        if axes and min(axes) >= 0
        if all(len(shape) == rank for shape in shapes)
        if [tuple([shape[axis] for axis in axes]) for shape in shapes] == first.sizes
    ]
    if len(found) > 1 and _needs_padding(first):
        raise ShapeError(
            f"{_title(name)} has shape {tuple(shapes[0])}, so either its axes {found[0]} or its "
            f"axes {found[1]} may be those to pad. Put the padded axes last in every member."
        )
    return found[0] if found else ()


def _first_that_differs(shapes: Sequence[torch.Size], axes: Ints) -> int | None:
    """Return the first sample whose shape differs from sample 0's outside `axes`."""
    first = shapes[0]
    kept = [axis for axis in range(len(first)) if axis not in axes]
    for i, shape in enumerate(shapes):
        differs = len(shape) != len(first)
        for axis in kept:
            differs = differs or shape[axis] != first[axis]
        if differs:
            return i
    return None


def _check_other_axes(
    name: str, shapes: list[torch.Size], axes: Ints, first: _FirstTensor | None
) -> None:
    """Raise if a member's shapes differ where the first tensor's padding does not reach."""
    if first and name == first.name:
        return
    if other := _first_that_differs(shapes, axes):
        reason = "."
        if first:
            reason = (
                f". Only axes that have the sizes of the first tensor, member {first.name}, are "
                f"padded: {first.sizes[0]} and {first.sizes[other]}. Put the tensor to pad first, "
                "and give every other member its sizes or one fixed shape."
            )
        raise ShapeError(_two_shapes(name, shapes, other) + reason)


def _stack(tensors: list[Tensor], axes: Ints, target: Ints, fill: Number | str) -> Tensor:
    """Stack tensors, padded to `target` on the batch's `axes`."""
    rows = [x.unsqueeze(0) for x in tensors]
    if not isinstance(fill, str):  # The align kernel makes no data of an empty tensor.
        rows = [x if x.numel() else _filled(x, axes, fill) for x in rows]
    return cat(rows, 0, size=target, dims=axes, anchor="start", fill=fill, tolerance=math.inf)


def _filled(x: Tensor, axes: Ints, fill: Number) -> Tensor:
    """Return one position of fill that still leads back to the empty `x`, for its gradient."""
    filled = x.new_full([1 if axis in axes else n for axis, n in enumerate(x.shape)], fill)
    return torch.cat([x.flatten(), filled.flatten()]).view(filled.shape)
