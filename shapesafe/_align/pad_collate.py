"""`pad` and `collate` bring tensors to a valid size, and `Padding` undoes that."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.errors import ShapeError
from .._runtime.fills import Number
from .._runtime.symbolic import known
from .api import cat, fit
from .options import Axes
from .size_rule import (
    Ratio,
    Scale,
    SizeRule,
    axes_of,
    matching_axes,
    parse_dims,
    parse_ratios,
    scales_for,
)

Ratios = Ratio | Sequence[Ratio]


class Padding:
    """What `pad` or `collate` added. Only they make one.

    Attributes:
        sizes: The sizes before padding. After `collate`, a list with those of each tensor.

    Examples:
        >>> padded, padding = pad(torch.ones(1, 3, 50, 70), 32)
        >>> padding.crop(padded[:, :, ::4, ::4], scale=1 / 4).shape
        torch.Size([1, 3, 13, 18])
    """

    def __init__(self, sizes: Any, padded: Tensor, axes: tuple[int, ...]) -> None:
        self.sizes = sizes
        self._shape, self._device, self._axes = tuple(padded.shape), padded.device, axes

    def crop(
        self, y: Tensor, scale: Ratios = 1, offset: Ratios = 0, dims: Axes | None = None
    ) -> Any:
        """The part of an output that belongs to the real input. After `collate`, a list of them.

        Args:
            y: What a model made of the padded tensor.
            scale: Its scale. Its size is `ceil(scale * n + offset)` for an input of size `n`.
            offset: The constant in that formula.
            dims: Its axes. The default is the input's, or its last ones if its rank differs.

        Raises:
            ShapeError: `y` does not have that size.
        """
        _check_tensor("crop", y)
        scales = self._scales(scale, offset)
        if dims is None:
            axes = matching_axes(self._axes, len(self._shape), y.dim()) or ()
        else:
            axes = axes_of(y.shape, parse_dims(dims))
        expected = [s.at(self._shape[axis]) for s, axis in zip(scales, self._axes, strict=True)]
        if len(axes) != len(expected) or any(
            known(y.shape[axis] != size) for axis, size in zip(axes, expected, strict=True)
        ):
            raise ShapeError(
                f"crop got shape {tuple(y.shape)}, but with scale={scale} and offset={offset} the "
                f"padded {self._shape} gives {tuple(expected)} on axes {axes}. Pass this output's "
                "own scale= and offset=, and dims= if its axes are elsewhere."
            )
        if not isinstance(self.sizes, list):
            return crop_end(y, axes, scales, self.sizes)
        if 0 in axes or y.shape[0] != len(self.sizes):
            raise ShapeError(
                f"crop got shape {tuple(y.shape)}, but axis 0 must be a batch of {len(self.sizes)}."
            )
        inner = [axis - 1 for axis in axes]
        return [crop_end(x, inner, scales, n) for x, n in zip(y, self.sizes, strict=True)]

    def mask(self, scale: Ratios = 1, offset: Ratios = 0) -> Tensor:
        """`(batch, *sizes)`, True on real positions, for an output of that `scale` and `offset`."""
        batch, count = 1 if 0 in self._axes else self._shape[0], len(self._axes)
        rows = self.sizes if isinstance(self.sizes, list) else [self.sizes]
        mask = torch.ones([batch] + [1] * count, dtype=torch.bool, device=self._device)
        for place, each in enumerate(self._scales(scale, offset)):
            real = torch.tensor([each.at(row[place]) for row in rows], device=self._device)
            width = each.at(self._shape[self._axes[place]])
            if known(width < 0):
                raise ShapeError(
                    f"With scale={scale} and offset={offset}, the padded {self._shape} gives a "
                    f"size of {width}. Pass the scale and offset of the model's output."
                )
            inside = torch.arange(width, device=self._device) < real[:, None]
            mask = mask & inside.view(
                len(rows), *[width if i == place else 1 for i in range(count)]
            )
        return mask

    def _scales(self, scale: Ratios, offset: Ratios) -> tuple[Scale, ...]:
        parsed = parse_ratios("scale", scale), parse_ratios("offset", offset)
        return scales_for(*parsed, len(self._axes))

    def __repr__(self) -> str:
        return f"Padding({self.sizes} on axes {self._axes} of {self._shape})"


def pad(
    x: Tensor,
    rule: SizeRule | int | Sequence[int],
    *,
    dims: Axes | None = None,
    fill: Number | str = 0,
) -> tuple[Tensor, Padding]:
    """Pad `x` at its end, to the next valid size.

    Args:
        x: The tensor. At a valid size it is returned itself.
        rule: A `SizeRule`, or a multiple.
        dims: The axes to pad. The default is the rule's, or axis 2 and up from rank 4.
        fill: A number, "replicate" or "reflect".

    Raises:
        ShapeError: The axes are unclear, or the rule does not fit `x`.

    Examples:
        >>> pad(torch.ones(1, 3, 50, 70), 32)[0].shape
        torch.Size([1, 3, 64, 96])
    """
    _check_tensor("pad", x)
    rule = rule if isinstance(rule, SizeRule) else SizeRule(rule)
    axes = axes_of(x.shape, rule.dims if dims is None else parse_dims(dims))
    sizes = tuple([x.shape[axis] for axis in axes])
    padded = fit(x, rule.next(sizes), dims=axes, anchor="start", fill=fill)
    return padded, Padding(sizes, padded, axes)


def collate(
    tensors: Sequence[Tensor],
    rule: SizeRule | int | Sequence[int] = 1,
    *,
    dims: Axes | None = None,
    fill: Number | str = 0,
) -> tuple[Tensor, Padding]:
    """Stack tensors of different sizes, each padded at its end to one valid size.

    Args:
        tensors: They have no batch axis.
        rule: A `SizeRule`, whose own `dims` count the batch axis, or a multiple.
        dims: The tensors' axes to pad. The default is the rule's, or else all but the first, or
            the only one.
        fill: A number, "replicate" or "reflect".

    Raises:
        ShapeError: The tensors differ on another axis, or the rule does not fit them.

    Examples:
        >>> batch, padding = collate([torch.ones(3, 5, 7), torch.ones(3, 9, 4)], 4)
        >>> batch.shape, padding.sizes
        (torch.Size([2, 3, 12, 8]), [(5, 7), (9, 4)])
    """
    if not isinstance(tensors, (list, tuple)) or not tensors:
        raise TypeError("collate() takes a list of one or more tensors.")
    for x in tensors:
        _check_tensor("collate", x)
    rule = rule if isinstance(rule, SizeRule) else SizeRule(rule)
    shapes = [x.shape for x in tensors]
    axes = _collated_axes(shapes, rule, parse_dims(dims))
    columns = [[shape[axis] for shape in shapes] for axis in axes]
    sizes, target = list(zip(*columns, strict=True)), rule.next([max(each) for each in columns])
    outer = tuple([axis + 1 for axis in axes])
    rows = [x.unsqueeze(0) for x in tensors]
    if not isinstance(fill, str):  # The align kernel makes no data of an empty tensor.
        rows = [x if x.numel() else _filled(x, outer, fill) for x in rows]
    batch = cat(rows, 0, size=target, dims=outer, anchor="start", fill=fill, tolerance=math.inf)
    return batch, Padding(sizes, batch, outer)


def _collated_axes(
    shapes: Sequence[torch.Size], rule: SizeRule, dims: tuple[int, ...] | None
) -> tuple[int, ...]:
    first = shapes[0]
    if dims is None and rule.dims is not None:
        dims = tuple([axis - (axis > 0) for axis in rule.dims])
    axes = axes_of(first, dims or tuple(range(1, len(first))) or (0,))
    kept = [axis for axis in range(len(first)) if axis not in axes]
    for i, shape in enumerate(shapes):
        differs = len(shape) != len(first)
        for axis in kept:
            differs = differs or shape[axis] != first[axis]
        if differs:
            raise ShapeError(
                f"Tensors 0 and {i} have shapes {tuple(first)} and {tuple(shape)}, but may differ "
                f"only on axes {axes}. To pad other axes, name them: dims=0 for (T, C)."
            )
    return axes


def _filled(x: Tensor, axes: tuple[int, ...], fill: Number) -> Tensor:
    """Return one position of fill that still leads back to the empty `x`, for its gradient."""
    filled = x.new_full([1 if axis in axes else n for axis, n in enumerate(x.shape)], fill)
    return torch.cat([x.flatten(), filled.flatten()]).view(filled.shape)


def crop_end(
    y: Tensor, axes: Sequence[int], scales: Sequence[Scale], sizes: Sequence[Any]
) -> Tensor:
    """`y` at the sizes that an input of `sizes` gives."""
    kept = [scale.at(size) for scale, size in zip(scales, sizes, strict=True)]
    if any(
        known(size < 0) or (known(size == 0) and known(n > 0))
        for size, n in zip(kept, sizes, strict=True)
    ):
        raise ShapeError(
            f"An input of sizes {tuple(sizes)} is too small: its output would have sizes "
            f"{tuple(kept)}. The model uses up a border, so give it a larger input."
        )
    return fit(y, kept, dims=tuple(axes), anchor="start")


def _check_tensor(function: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{function}() takes tensors, not {type(x).__name__}.")
