"""Crops, pads and resizes with ordinary torch operations, for any tensor and under any tracer."""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.symbolic import changed_axes, failing_unless, known
from ..._runtime.tensors import FLOATS
from ..._runtime.torch_private.shortcuts import torch_cat
from ..interpolation import gather_transposed
from .plan import AxisRule, front_of


def remap(x: Tensor, shape: Sequence[Any], rule: AxisRule, check: Tensor | None = None) -> Tensor:
    """Return `x` at another shape, perhaps as a view. Computing it fails unless `check` holds."""
    axes = changed_axes(x.shape, shape)
    sliced = axes if check is None else axes[1:]  # The first axis's indices carry the check.
    crops = [a for a in sliced if rule.mode != "nearest" and known(x.shape[a] > shape[a])]
    for axis in crops:
        x = x.narrow(axis, front_of(rule.anchor, x.shape[axis] - shape[axis]), shape[axis])
    if len(crops) == len(axes):
        return x
    dtype = x.dtype
    if rule.mode != "constant" and x.requires_grad and dtype in (torch.float16, torch.bfloat16):
        x = x.float()  # So that autograd sums the gradients of repeated elements in float32.
    # The operations below give contiguous results, so channels-last goes through them permuted.
    last = x.dim() in (4, 5) and known(x.stride(1) == 1) and not known(x.stride(-1) == 1)
    order = [0, *range(2, x.dim()), 1] if last else list(range(x.dim()))
    x = x.permute(order) if last else x
    for axis in reversed(axes):
        if axis not in crops:
            x = _remap_axis(
                x, order.index(axis), shape[axis], rule, None if axis in sliced else check
            )
    return (x.movedim(-1, 1) if last else x).to(dtype)


def source_indices(old: Any, new: Any, rule: AxisRule, device: torch.device) -> Tensor:
    """Return the old index for each new one. Those of a constant pad lie out of range."""
    index = torch.arange(new, device=device)
    zero = torch.zeros((), dtype=torch.int64, device=device)
    if rule.mode == "nearest":
        # In float32, as F.interpolate: exact arithmetic picks other elements for 26 to 22.
        return torch.minimum((index.float() * nearest_scale(old, new)).long(), zero + (old - 1))
    if rule.anchor == "center":
        index = index - torch.div(zero + (new - old), 2, rounding_mode="trunc")
    elif rule.anchor == "end":
        index = index - (new - old)
    if rule.mode == "reflect":
        period = (zero + (2 * old - 2)).clamp(min=1)
        phase = index.abs() % period
        return torch.minimum(phase, period - phase)
    return index if rule.mode == "constant" else _clamp(index, old)


def nearest_scale(old: Any, new: Any) -> Any:
    """Return `old / new`, with each size rounded to float32 first, which matters past 2^24."""
    if known(old + new > 1 << 24):
        old, new = struct.unpack("2f", struct.pack("2f", old, new))
    return old / new


def _remap_axis(x: Tensor, axis: int, new: Any, rule: AxisRule, check: Tensor | None) -> Tensor:
    old = x.shape[axis]
    if rule.mode in ("constant", "replicate") and check is None and known(new > old):
        return _pad(x, axis, new - old, rule)
    index = source_indices(old, new, rule, x.device)
    if check is not None:
        index = failing_unless(check, index)
    if rule.mode != "constant":
        return _select(x, axis, index)
    nearest = _clamp(index, old)
    inside = ((index >= 0) & (index < old)).reshape([-1] + [1] * (x.dim() - 1 - axis))
    return torch.where(inside, _select(x, axis, nearest), _constant(x, [], rule))


def _select(x: Tensor, axis: int, index: Tensor) -> Tensor:
    if x.dtype in (torch.uint16, torch.uint32, torch.uint64):  # Older torch cannot index these.
        return x.long().index_select(axis, index).to(x.dtype)
    return x.index_select(axis, index)


def _pad(x: Tensor, axis: int, gap: Any, rule: AxisRule) -> Tensor:
    def margin(edge: Any, width: Any) -> Any:  # Torch 2.6 cannot trace `list[Tensor]`.
        shape = [*x.shape[:axis], width, *x.shape[axis + 1 :]]
        if known(width == 0):
            return []
        if rule.mode == "constant":
            return [_constant(x, shape, rule)]
        return [x.narrow(axis, edge, 1).expand(shape)]

    front = front_of(rule.anchor, gap)
    if rule.mode == "constant" and x.dtype in FLOATS:  # Inductor fuses this, and not a cat.
        widths = [0, 0] * (x.dim() - 1 - axis) + [front, gap - front]
        return torch.constant_pad_nd(x, widths, rule.value)
    return concatenate([*margin(0, front), x, *margin(x.shape[axis] - 1, gap - front)], axis)


def concatenate(parts: list[Tensor], dim: int) -> Tensor:
    """Call `torch.cat` outside autocast, which on the CPU rejects the other half type."""
    kind = parts[0].device.type
    if kind == "cpu" and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return torch_cat(parts, dim)
    return torch_cat(parts, dim)


def _constant(x: Tensor, shape: list[Any], rule: AxisRule) -> Tensor:
    return torch.full(shape, rule.value, dtype=x.dtype, device=x.device)


def _clamp(index: Tensor, size: Any) -> Tensor:
    return torch.minimum(index.clamp(min=0), index.new_zeros(()) + (size - 1))


def fold(gradient: Tensor, shape: Sequence[int], rule: AxisRule) -> Tensor:
    """Return the gradient of `remap` from `shape`. Each element gathers, with no atomics."""
    total = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    for axis, size in enumerate(shape):
        if total.shape[axis] != size:
            total = _fold_axis(total, axis, size, rule)
    return total.to(gradient.dtype)


def _fold_axis(gradient: Tensor, axis: int, size: int, rule: AxisRule) -> Tensor:
    grown = gradient.shape[axis]
    if rule.mode != "nearest" and grown < size:
        return _pad(gradient, axis, size - grown, AxisRule(rule.anchor, "constant"))
    if rule.mode == "replicate":
        if size == 1:
            return gradient.sum(axis, keepdim=True)
        head = front_of(rule.anchor, grown - size) + 1
        first, middle, last = gradient.split([head, size - 2, grown - head - size + 2], axis)
        return torch_cat(
            [first.sum(axis, keepdim=True), middle, last.sum(axis, keepdim=True)], axis
        )
    sources = source_indices(size, grown, rule, gradient.device)
    return gather_transposed(gradient, axis, sources, size, most_copies(size, grown, rule))


def most_copies(old: int, new: int, rule: AxisRule) -> int:
    """Return how often the most repeated element of an axis appears, with no wait for a GPU."""
    if rule.mode == "replicate":
        return max(new - old, 0) + 1
    if rule.mode == "reflect":
        return new // max(old - 1, 1) + 1
    # Rounding to float32 moves each end of a run by under one place, or more on a huge axis.
    return -(-new // old) + 1 + (new >> 21)
