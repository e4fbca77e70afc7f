"""Serves requests from a private mapping of their file, for `mmap=True`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..checkpoint import DataFile
from .regions import runs
from .request import Request


def map_requests(
    requests: Sequence[Request], shapes: Sequence[tuple[int, ...]]
) -> dict[int, Tensor]:
    """A mapped tensor, by its place in `requests`, for each that needs its bytes as they are."""
    wanted: dict[DataFile, list[tuple[int, int, int]]] = {}
    for slot, request in enumerate(requests):
        entry = request.entry
        as_stored = request.dtype == entry.dtype and request.scale is None
        if entry.file is None or not as_stored or 0 in shapes[slot]:
            continue
        region = request.region or tuple((0, size) for size in entry.shape)
        starts, length = runs(entry.shape, region)
        width = entry.dtype.itemsize
        if len(starts) == 1 and entry.offset % width == 0:
            begin = entry.offset + starts[0] * width
            wanted.setdefault(entry.file, []).append((begin, begin + length * width, slot))

    mapped = {}
    for file, ranges in wanted.items():
        file.check_unchanged()
        if not file.is_at_path():  # It was replaced or deleted, and can now only be read.
            continue
        storage = torch.UntypedStorage.from_file(file.path, False, file.size)
        taken = 0
        for begin, end, slot in sorted(ranges):
            if begin >= taken:  # Two weights over the same bytes would be tied by accident.
                tensor = torch.empty(0, dtype=requests[slot].dtype, device="cpu")
                mapped[slot], taken = tensor.set_(storage[begin:end]).resize_(shapes[slot]), end
    return mapped
