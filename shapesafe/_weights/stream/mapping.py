"""Serves requests from a private mapping of their file, for `mmap=True`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..checkpoint.contents import DataFile
from .request import Request


def map_requests(requests: Sequence[Request]) -> dict[int, Tensor]:
    """A mapped tensor, by its place in `requests`, for each that needs its bytes as they are."""
    wanted: dict[DataFile, list[tuple[int, int, int]]] = {}
    for index, request in enumerate(requests):
        entry = request.entry
        as_stored = request.dtype == entry.dtype and request.scale is None
        if entry.file is None or entry.fetch or not as_stored or 0 in request.shape:
            continue
        starts, length = request.runs()
        width = entry.dtype.itemsize
        if len(starts) == 1 and entry.offset % width == 0:
            begin = entry.offset + starts[0] * width
            wanted.setdefault(entry.file, []).append((begin, begin + length * width, index))

    mapped = {}
    for file, ranges in wanted.items():
        file.check_unchanged()
        # Torch maps by path alone, and only by one that is UTF-8.
        if not (file.is_at_path() and file.path.isprintable()):
            continue
        storage = torch.UntypedStorage.from_file(file.path, False, file.size)
        taken = 0
        for begin, end, index in sorted(ranges):
            if begin >= taken:  # Two weights over the same bytes would be tied by accident.
                tensor = torch.empty(0, dtype=requests[index].dtype, device="cpu")
                mapped[index] = tensor.set_(storage[begin:end]).resize_(requests[index].shape)
                taken = end
    return mapped
