"""Checks a mask's rows where they are, and brings them to the mask's device."""

from typing import cast

import torch
from torch import Tensor

from .._runtime.eligibility import is_tracing, kernel_can_take
from .bounds import check_rows
from .plan import Rows


def admit(rows: Rows, width: int, like: Tensor | None) -> tuple[Rows, torch.device, bool]:
    """The rows on the mask's device, that device, and whether a kernel may take them."""
    tensors = tensors_of(rows)
    device = like.device if like is not None else _device_of(tensors)
    plain = kernel_can_take(*tensors)
    if plain:
        check_rows(rows, width)
    elif not is_tracing() and all(x.is_meta for x in tensors):
        check_rows(rows, width)  # Its ints, at least.
    for x in tensors:
        if x.device != device or (plain and x.is_neg()):
            return move(rows, device), device, plain and device.type != "meta"
    return rows, device, plain and (bool(tensors) or device.type != "meta")


def tensors_of(rows: Rows) -> list[Tensor]:
    return [x for x in rows if isinstance(x, Tensor)]


def move(rows: Rows, device: torch.device) -> Rows:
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
