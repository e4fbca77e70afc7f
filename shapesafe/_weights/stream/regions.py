"""Finds the contiguous runs that make up a region of a tensor."""

from __future__ import annotations

from ..checkpoint import printable
from .request import Request


def region_shape(request: Request) -> tuple[int, ...]:
    """The shape of what `request` asks for."""
    shape, region = request.entry.shape, request.region
    if region is None:
        return shape
    # An empty shard may start anywhere: the last rank's often starts past the end.
    fits = len(region) == len(shape) and all(
        length == 0 or 0 <= offset < offset + length <= size
        for (offset, length), size in zip(region, shape, strict=True)
    )
    if not fits:
        raise ValueError(
            f"The region {region} is not an (offset, length) inside each axis of "
            f"'{printable(request.name)}', whose shape is {shape}."
        )
    return tuple(length for _, length in region)


def runs(shape: tuple[int, ...], region: tuple[tuple[int, int], ...]) -> tuple[list[int], int]:
    """The flat index at which each run of a non-empty region starts, and the length of a run."""
    starts, length, stride = [0], 1, 1
    for size, (offset, count) in zip(reversed(shape), reversed(region), strict=True):
        if length == stride:  # Every later axis is whole, so this one extends the run.
            starts, length = [offset * stride], count * stride
        else:
            starts = [i * stride + s for i in range(offset, offset + count) for s in starts]
        stride *= size
    return starts, length
