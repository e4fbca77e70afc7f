"""`pad` and `collate` bring tensors to a valid size, and `Padding` undoes that."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.errors import ShapeError
from .._runtime.fills import Number
from .._runtime.symbolic import known
from .._runtime.trees import map_values, tensors_of
from .api import fit
from .collator import Collator, Fills, Ints, Members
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
    """Records what `pad` or `collate` added. Only they make one.

    Attributes:
        sizes: The sizes before padding. After `collate`, a list with those of each sample.

    Examples:
        >>> padded, padding = pad(torch.ones(1, 3, 50, 70), 32)
        >>> padding.crop(padded[:, :, ::4, ::4], scale=1 / 4).shape
        torch.Size([1, 3, 13, 18])
    """

    _members: Members | None = None  # After a `collate` of tuples or dicts.

    def __init__(
        self,
        sizes: Ints | list[Ints],
        shape: Sequence[int],
        device: torch.device,
        axes: Ints,
        members: Members | None = None,
    ) -> None:
        self.sizes = sizes
        self._shape, self._device, self._axes = tuple(shape), device, axes
        self._members = members

    def crop(self, y: Any, scale: Ratios = 1, offset: Ratios = 0, dims: Axes | None = None) -> Any:
        """Return the part of an output that belongs to the real input.

        After `collate`, a tensor becomes a list with one tensor for each sample.

        Args:
            y: What a model made of the padded tensor, or a tuple, list or dict of such tensors.
                The result has the same structure. A member stays as it is if `collate` did not
                pad it, or if it has too few axes to be padded, as a loss has.
            scale: Its scale. Its size is `ceil(scale * n + offset)` for an input of size `n`.
            offset: The constant in that formula.
            dims: Its axes. The default is the input's, or its last ones if its rank differs.

        Raises:
            ShapeError: A tensor does not have that size.
        """
        if isinstance(y, Tensor):
            return self._crop_tensor(y, scale, offset, dims, "shape")
        if not tensors_of(y):
            raise TypeError(f"crop() takes tensors, and this {type(y).__name__} holds none.")
        least_rank = len(self._axes) + isinstance(self.sizes, list)

        def crop_member(path: str, x: Any) -> Any:
            if getattr(x, "ndim", 0) < least_rank:
                return x
            _check_tensor("crop", x)
            shape, axes = (self._members or {}).get(path, ((), ()))
            if shape != x.shape:
                return self._crop_tensor(x, scale, offset, dims, f"member {path} of shape")
            if not axes:
                return x
            return self._crop_tensor(x, scale, offset, axes, f"member {path} of shape")

        return map_values(crop_member, y)

    def mask(self, scale: Ratios = 1, offset: Ratios = 0) -> Tensor:
        """Return a `(batch, *sizes)` mask that is True on the real positions of an output.

        `scale` and `offset` are the output's, as in `crop`.
        """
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

    def _crop_tensor(
        self, y: Tensor, scale: Ratios, offset: Ratios, dims: Axes | None, title: str
    ) -> Tensor | list[Tensor]:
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
                f"crop got {title} {tuple(y.shape)}, but with scale={scale} and offset={offset} "
                f"the padded {self._shape} gives {tuple(expected)} on axes {axes}. Pass this "
                "output's own scale= and offset=, and dims= if its axes are elsewhere."
            )
        if not isinstance(self.sizes, list):
            return crop_end(y, axes, scales, self.sizes)
        if 0 in axes or y.shape[0] != len(self.sizes):
            raise ShapeError(
                f"crop got {title} {tuple(y.shape)}, but axis 0 must be a batch of "
                f"{len(self.sizes)}."
            )
        inner = [axis - 1 for axis in axes]
        return [crop_end(x, inner, scales, n) for x, n in zip(y, self.sizes, strict=True)]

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

    Returns:
        The padded tensor, and a `Padding` that crops a model's output.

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
    return padded, Padding(sizes, padded.shape, padded.device, axes)


def collate(
    tensors: Sequence[Any],
    rule: SizeRule | int | Sequence[int] = 1,
    *,
    dims: Axes | None = None,
    fill: Fills = 0,
) -> tuple[Any, Padding]:
    """Stack samples of different sizes, each padded at its end to one valid size.

    It can be a `DataLoader`'s `collate_fn`. A sample is a tensor, or a tuple, list or dict, and the
    batch has the same structure. A sample's first tensor gives its sizes. Other tensors that end
    in those sizes, or have them on the same axes, are padded alike. The other members go to torch's
    `default_collate`. Samples may be nested, and NumPy arrays count as tensors.

    Only sizes decide what is padded. If every sequence has 10 steps, a vector of 10 classes is
    padded too.

    Args:
        tensors: The samples. They have no batch axis.
        rule: A `SizeRule`, whose own `dims` count the batch axis, or a multiple.
        dims: The first tensor's axes to pad. The default is the rule's, or else all but the first,
            or the only one. So `(H, W)` and `(H, W, C)` need `dims=(0, 1)`.
        fill: A number, "replicate" or "reflect", or a tuple or dict with one for each member.
            An integer or bool member that needs padding must have its own, since 0 is a class.
            A floating member that is left out, or is None, gets 0. So do samples that are plain
            tensors, of any dtype.

    Returns:
        The batch, and a `Padding`. It works with workers and `pin_memory=True`.

    Raises:
        ShapeError: The samples differ in a way that padding does not fix, as lists of boxes do.
            Or the rule does not fit them.
        ValueError: A member needs its own fill, or `fill` does not match the samples.

    Examples:
        >>> batch, padding = collate([torch.ones(3, 5, 7), torch.ones(3, 9, 4)], 4)
        >>> batch.shape, padding.sizes
        (torch.Size([2, 3, 12, 8]), [(5, 7), (9, 4)])
        >>> pairs = [(torch.ones(3, 1, n), torch.full((1, n), 7)) for n in (1, 2)]
        >>> (images, labels), padding = collate(pairs, fill=(0, -100))
        >>> labels.tolist()
        [[[7, -100]], [[7, 7]]]
    """
    if not isinstance(tensors, (list, tuple)) or not tensors:
        raise TypeError("collate() takes a list of one or more tensors, tuples or dicts.")
    rule = rule if isinstance(rule, SizeRule) else SizeRule(rule)
    collator = Collator(rule, parse_dims(dims), fill)
    batch = collator.collate(tensors, (), fill)
    first = collator.first
    if first is None:
        raise TypeError(
            f"collate() takes tensors, and found none with an axis to pad in a sample of type "
            f"{type(tensors[0]).__name__}. Make the dataset return tensors."
        )
    shape, axes = collator.members[first.name]
    return batch, Padding(first.sizes, shape, first.device, axes, collator.members)


def crop_end(
    y: Tensor, axes: Sequence[int], scales: Sequence[Scale], sizes: Sequence[int]
) -> Tensor:
    """Crop `y` to the sizes of the output for an input of `sizes`."""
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


def _check_tensor(function: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{function}() takes tensors, not {type(x).__name__}.")
