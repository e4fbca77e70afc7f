"""Checks a mask's rows where they are, and brings them to the mask's device."""

import torch
from torch import Tensor

from .._kernels.span.plan import Rows
from .._kernels.span.reference import checked_rows
from .._runtime.tensors import is_capturing, kernel_can_take
from .._runtime.torch_private.tracing import is_tracing
from .bounds import check_rows
from .plan import Spans


def admit(rows: Rows, batch: int, width: int, like: Tensor | None) -> Spans:
    tensors = [x for x in rows if isinstance(x, Tensor)]
    device = like.device if like is not None else _device_of(tensors)
    for_kernel = kernel_can_take(*tensors)
    if for_kernel and device.type == "cpu":
        rows = _move(rows, tensors, device)  # First, so that all of them can be read.
        check_rows(rows, width)
        return Spans(rows, batch, width, device, for_kernel)
    if for_kernel or (not is_tracing() and all(x.is_meta for x in tensors)):
        check_rows(rows, width)
    rows = _move(rows, tensors, device)
    if not for_kernel:
        rows = checked_rows(rows, width, device)
    return Spans(rows, batch, width, device, for_kernel and device.type != "meta")


def _move(rows: Rows, tensors: list[Tensor], device: torch.device) -> Rows:
    if not is_tracing() and all(x.device == device and not x.is_neg() for x in tensors):
        return rows
    return Rows(*[send(x, device) if isinstance(x, Tensor) else x for x in rows])


def send(x: Tensor, device: torch.device) -> Tensor:
    """`x` on `device`, without waiting for a GPU unless its values must come to the host."""
    if x.is_cpu and device.type == "cuda":
        if not is_tracing() and is_capturing(device):
            raise RuntimeError(
                "A CUDA graph is being captured, and these values are on the host, in a list or a "
                "CPU tensor. A replay would copy them from memory that has been freed. Put them "
                "in a GPU tensor before the capture, and keep Packing's pack and unpack out of it."
            )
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
