"""Checks a mask's rows where they are, and brings them to the mask's device."""

from typing import cast

import torch
from torch import Tensor

from .._runtime.eligibility import is_tracing, kernel_can_take
from .bounds import check_rows
from .kernels.reference import assert_rows_fit
from .plan import Rows


def admit(rows: Rows, width: int, like: Tensor | None) -> tuple[Rows, torch.device, bool]:
    """The rows on the mask's device, that device, and whether a kernel may take them."""
    tensors = [x for x in rows if isinstance(x, Tensor)]
    device = like.device if like is not None else _device_of(tensors)
    plain = kernel_can_take(*tensors)
    if plain and device.type == "cpu":
        rows = _move(rows, tensors, device)  # First, so that all of them can be read.
        check_rows(rows, width)
        return rows, device, True
    if plain or (not is_tracing() and all(x.is_meta for x in tensors)):
        check_rows(rows, width)
    rows = _move(rows, tensors, device)
    if not plain:
        assert_rows_fit(rows, width, device)
    return rows, device, plain and device.type != "meta"


def _move(rows: Rows, tensors: list[Tensor], device: torch.device) -> Rows:
    if not is_tracing() and all(x.device == device and not x.is_neg() for x in tensors):
        return rows
    return cast(Rows, tuple(send(x, device) if isinstance(x, Tensor) else x for x in rows))


def send(x: Tensor, device: torch.device) -> Tensor:
    """`x` on `device`, without waiting for a GPU unless its values must come to the host."""
    if x.is_cpu and device.type == "cuda":
        # A copy from pinned memory reads it later, when the caller may have refilled it.
        x = x.clone() if kernel_can_take(x) and x.is_pinned() else x
        return x.to(device, non_blocking=True)
    return x.to(device) if is_tracing() else x.to(device).resolve_neg()


def _device_of(tensors: list[Tensor]) -> torch.device:
    """Lengths in a list must not pull starts off a GPU."""
    for x in tensors:
        if not x.is_cpu:
            return x.device
    return (tensors[0] if tensors else torch.empty(0)).device
