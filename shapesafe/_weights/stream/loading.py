"""Turns requests into tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..checkpoint import Entry, scale_layout
from ..errors import MaterializeError
from .request import Request


def load(
    requests: Sequence[Request],
    *,
    device: torch.device | str = "cpu",
    mmap: bool = False,
    progress: bool | None = None,
) -> list[Tensor]:
    """A new contiguous tensor on `device` for each request, in order."""
    return [_load_one(request).to(device) for request in requests]


def _read(name: str, entry: Entry) -> Tensor:
    if entry.file is None:
        assert entry.tensor is not None
        return entry.tensor.detach().cpu()
    data = torch.empty(entry.nbytes, dtype=torch.uint8, device="cpu")
    if entry.file.read_into(data.numpy().data, entry.offset) != entry.nbytes:
        raise MaterializeError(f"Short read: {entry.file.name} ends inside '{name}'.")
    if not entry.nbytes:
        return torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
    return data.view(entry.dtype).view(entry.shape)


def _load_one(request: Request) -> Tensor:
    value = _read(request.name, request.entry)
    if request.scale is not None:
        rows, columns, high, wide = scale_layout(request.name, request.entry, request.scale)
        grid = _read(request.name, request.scale).float()
        grid = grid.reshape(-1, -(-rows // high), -(-columns // wide))
        grid = grid.repeat_interleave(high, 1)[:, :rows].repeat_interleave(wide, 2)[..., :columns]
        value = value.float() * grid.reshape(value.shape)
    for axis, (offset, length) in enumerate(request.region or ()):
        value = value.narrow(axis, offset, length)
    if request.dtype.is_floating_point and value.dtype != request.dtype:
        size = value.double().abs()
        if (size.isfinite() & (size > torch.finfo(request.dtype).max)).any():
            raise MaterializeError(f"'{request.name}' is out of the range of {request.dtype}.")
    return value.to(request.dtype, copy=True, memory_format=torch.contiguous_format)
