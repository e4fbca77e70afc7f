"""`fast_resize`: gives a model's own `F.interpolate` calls to the kernels."""

import math
import struct
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._align import fit
from ..._kernels.align.plan import is_channels_last
from ..._runtime.tensors import FLOATS, kernel_can_take

_LINEAR_RANKS = {"linear": 3, "bilinear": 4, "trilinear": 5}


def fast_interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    """`F.interpolate`, or None for a call that stays with torch, as every wrong one does."""
    if antialias or not kernel_can_take(input) or input.dtype not in FLOATS or not input.numel():
        return None
    is_nearest = mode == "nearest" and align_corners is None and 3 <= input.dim() <= 5
    if not (is_nearest or _LINEAR_RANKS.get(mode) == input.dim()):
        return None
    if is_nearest and input.dtype == torch.float64:  # There torch may pick other elements.
        return None
    if align_corners not in (None, True, False) or (size is None) == (scale_factor is None):
        return None
    old = tuple(input.shape[2:])
    if size is None:
        ignores_scale = bool(recompute_scale_factor or align_corners)
        new = _scaled(old, _for_each_axis(scale_factor, len(old), (int, float)), ignores_scale)
    else:
        new = () if recompute_scale_factor else _for_each_axis(size, len(old), (int,))
    if not new or min(new) < 1:
        return None
    if torch.is_autocast_enabled(input.device.type):
        one = input.new_zeros([1] * input.dim())
        input = input.to(F.interpolate(one, 1, mode=mode).dtype)
    if new == old:  # Torch copies too, but its backward still interpolates.
        last = torch.channels_last if input.dim() == 4 else torch.channels_last_3d
        is_last = is_channels_last(input.shape, input.stride())
        return input.clone(memory_format=last if is_last else torch.contiguous_format)
    resize = "nearest" if is_nearest else "linear"
    return fit(input, new, resize=resize, align_corners=bool(align_corners))


def _for_each_axis(given: Any, count: int, kinds: tuple[type, ...]) -> tuple[Any, ...]:
    """Empty unless it is one plain number, or one for each axis."""
    values = tuple(given) if isinstance(given, (list, tuple)) else (given,) * count
    return values if len(values) == count and all(type(x) in kinds for x in values) else ()


def _scaled(
    old: tuple[int, ...], scales: tuple[float, ...], ignores_scale: bool
) -> tuple[int, ...]:
    """The new sizes. Empty where torch would map by a scale that is not the ratio of the sizes."""
    new = []
    for size, scale in zip(old, scales, strict=False):
        if not 1 <= size * scale < 1 << 31:
            return ()
        new.append(math.floor(size * scale))
        same_float32 = struct.pack("f", 1 / scale) == struct.pack("f", size / new[-1])
        if not (ignores_scale or (new[-1] == size * scale and same_float32)):
            return ()
    return tuple(new)
