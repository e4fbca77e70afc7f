"""Resizes in plain PyTorch, as the reference, the fallback, and what a tracer records."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..interpolation import gather_transposed, interpolate, interpolate_transposed, write_in_pieces
from .plan import ResizePlan


def run(plan: ResizePlan, out: Tensor, source: Tensor) -> None:
    place = out.as_strided(plan.shape, plan.strides, out.storage_offset() + plan.offset)
    resize = transposed if plan.transposed else resized
    write_in_pieces(place, source.detach(), partial(resize, align_corners=plan.align_corners))


def resized(x: Tensor, shape: Sequence[Any], align_corners: bool) -> Tensor:
    """Resize in at least float32, since torch's half-precision kernels round their weights."""
    return interpolate(_widened(x), shape, "linear", align_corners)


def transposed(gradient: Tensor, shape: Sequence[int], align_corners: bool) -> Tensor:
    """Return the gradient of resizing from `shape`, in at least float32."""
    total = _widened(gradient)
    if not total.is_cuda:  # There torch's own scatters, with atomics.
        return interpolate_transposed(total, shape, "linear", align_corners)
    return gathered(total, shape, align_corners)


def gathered(total: Tensor, shape: Sequence[int], align_corners: bool) -> Tensor:
    """Return the same gradient with no atomics, so that a GPU gives the same bits each time."""
    for axis, (n, m) in enumerate(zip(shape, total.shape, strict=True)):
        if n == m:
            continue
        step, origin, unit = (n - 1, 0, max(m - 1, 1)) if align_corners else (2 * n, n - m, 2 * m)
        position = (torch.arange(m, device=total.device) * step + origin).clamp(0, (n - 1) * unit)
        before = position // unit
        share = (position % unit).to(total.dtype).view(-1, *[1] * (total.dim() - 1 - axis)) / unit
        most = 2 * m // max(n - 1, 1) + 2
        after = (before + 1).clamp(max=n - 1)
        total = gather_transposed(total * (1 - share), axis, before, n, most) + gather_transposed(
            total * share, axis, after, n, most
        )
    return total


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()
