"""Runs torch's own interpolation on any one to three axes, for the kernels' references."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.symbolic import changed_axes
from .._runtime.tensors import FRESH_BYTES

_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}
# A piece should stay in the cache, but be worth the calls that it takes.
_FEWEST_PIECES, _LEAST_PIECE_BYTES, _PIECE_BYTES = 4, 128 << 10, 2 << 20


def interpolate(x: Tensor, shape: Sequence[Any], mode: str, align_corners: bool | None) -> Tensor:
    """Resize `x` to `shape`, which may be symbolic. Only "linear" takes `align_corners`."""

    def resize(images: Tensor, sizes: list[Any]) -> Tensor:
        name = _LINEAR_MODES[len(sizes)] if mode == "linear" else mode
        return F.interpolate(images, sizes, mode=name, align_corners=align_corners)

    return _as_images(resize, x, shape)


def interpolate_transposed(
    gradient: Tensor, shape: Sequence[int], mode: str, align_corners: bool | None
) -> Tensor:
    """Return the gradient of `interpolate` from `shape`."""

    def resize(images: Tensor, sizes: list[int]) -> Tensor:
        name = _LINEAR_MODES[len(sizes)] if mode == "linear" else mode
        backward = getattr(torch.ops.aten, f"upsample_{name}{len(sizes)}d_backward")
        corners = () if align_corners is None else (align_corners,)
        return backward(images, images.shape[2:], [*images.shape[:2], *sizes], *corners)

    return _as_images(resize, gradient, shape)


def _as_images(
    resize: Callable[[Tensor, list[Any]], Tensor], x: Tensor, shape: Sequence[Any]
) -> Tensor:
    """Call `resize` with a batch axis, a channel axis, and then the axes that change."""
    axes = changed_axes(x.shape, shape)
    if axes[0] >= 2 and x.dim() <= 5:
        return resize(x, [(shape if a in axes else x.shape)[a] for a in range(2, x.dim())])
    last = list(range(x.dim() - len(axes), x.dim()))
    moved = x.permute([axis for axis in range(x.dim()) if axis not in axes] + axes)
    sizes, lead = [shape[axis] for axis in axes], moved.shape[: last[0]]
    images = moved.reshape([1, math.prod(lead), *moved.shape[last[0] :]])
    return resize(images, sizes).reshape([*lead, *sizes]).movedim(last, axes)


def gather_transposed(gradient: Tensor, axis: int, sources: Tensor, size: int, most: int) -> Tensor:
    """Return the gradient of `index_select(axis, sources)` from `size`, with no atomics.

    No index appears more than `most` times.
    """
    sources, order = sources.sort(stable=True)
    bounds = torch.searchsorted(sources, torch.arange(size + 1, device=gradient.device))
    trailing = [-1] + [1] * (gradient.dim() - 1 - axis)
    total = gradient.new_zeros(())
    for copy in range(most):
        place = bounds[:-1] + copy
        part = gradient.index_select(axis, order[place.clamp(max=len(order) - 1)])
        total = total + torch.where((place < bounds[1:]).reshape(trailing), part, 0)
    return total


def write_in_pieces(out: Tensor, x: Tensor, resize: Callable[[Tensor, Any], Tensor]) -> None:
    """Do `out.copy_(resize(x, out.shape))`, with temporaries of a fraction of the size."""
    count = min(out.nbytes // _LEAST_PIECE_BYTES, max(_FEWEST_PIECES, out.nbytes // _PIECE_BYTES))
    if not out.is_cpu:
        count = 1  # Elsewhere each piece would cost launches, and no cache would hold it.
    elif x.dim() > 3 and x.stride(1) == 1 and x.itemsize >= 4 and out.nbytes < FRESH_BYTES:
        count = 1  # In channels-last, torch's threads share out the batch.
    kept = [a for a in range(x.dim()) if count > 1 and x.shape[a] == out.shape[a] > 1]
    if not kept:
        out.copy_(resize(x, out.shape))
        return
    strides = out.stride()
    axis = max(kept, key=lambda a: (strides[a] > 1, min(x.shape[a], count), strides[a]))
    for to, piece in zip(out.chunk(count, axis), x.chunk(count, axis), strict=True):
        to.copy_(resize(piece, to.shape))
