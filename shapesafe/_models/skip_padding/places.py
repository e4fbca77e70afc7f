"""Where a tensor's batch and time are, among its axes, and where a view moves them.

Packed values have the padded tensor's axes, with a batch of one and all kept tokens as its time.
So `(B, H, T, d)` is held as `(1, H, N, d)`, and `(B * T, F)` as `(N, F)`.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Place(NamedTuple):
    """The batch or the time, as one factor of an axis. The axis is `outer * size * inner` long."""

    axis: int  # Negative, so that broadcasting leaves it alone.
    size: int
    inner: int = 1


Places = tuple[Place, ...]  # The time's, and then the batch's unless there is only one row.


class Factors(NamedTuple):
    """A shape in which the batch and the time are axes of their own."""

    sizes: list[int]
    batch_at: int
    time_at: int


def leading_places(shape: Sequence[int], time_first: bool) -> Places:
    time_axis, batch_axis = (0, 1) if time_first else (1, 0)
    return plain_places(shape, batch_axis, time_axis)


def plain_places(shape: Sequence[int], batch_axis: int, time_axis: int) -> Places:
    time, batch = (Place(axis - len(shape), shape[axis]) for axis in (time_axis, batch_axis))
    return (time,) if batch.size == 1 else (time, batch)


def padded_shape(packed: Sequence[int], places: Places, count: int) -> Shape:
    shape = list(packed)
    shape[places[0].axis] //= count
    for place in places:
        shape[place.axis] *= place.size
    return tuple(shape)


def packed_shape(padded: Sequence[int], places: Places, count: int) -> Shape:
    shape = list(padded)
    for place in places:
        shape[place.axis] //= place.size
    shape[places[0].axis] *= count
    return tuple(shape)


def factors_of(shape: Sequence[int], places: Places) -> Factors:
    """An axis of size 1, which broadcasts, gives factors of size 1."""
    sizes, found = [1], [0, 0]  # That first axis is the batch, if no place is.
    outermost_first = sorted(enumerate(places), key=lambda pair: -pair[1].inner)
    for axis, rest in enumerate(shape, -len(shape)):
        for which, place in outermost_first:
            if place.axis == axis:
                size, inner = (1, 1) if rest == 1 else (place.size, place.inner)
                sizes += [rest // (size * inner), size]
                found[which], rest = len(sizes) - 1, inner
        sizes.append(rest)
    return Factors(sizes, batch_at=found[1], time_at=found[0])


def after_reshape(places: Places, old: Sequence[int], new: Sequence[int]) -> Places | None:
    """None if the new shape cuts through the batch or the time."""
    moved = []
    for axis, size, inner in places:
        step = inner * math.prod(old[len(old) + axis + 1 :])  # Between two of its positions.
        below = 1
        for new_axis in range(-1, -len(new) - 1, -1):
            above = below * new[new_axis]
            if step and above and step % below == 0 and above % (step * size) == 0:
                moved.append(Place(new_axis, size, step // below))
                break
            below = above
        else:
            return None
    return tuple(moved)


def after_removing(places: Places, axes: Collection[int]) -> Places:
    return tuple(p._replace(axis=p.axis + sum(axis > p.axis for axis in axes)) for p in places)


def after_inserting(places: Places, axis: int) -> Places:
    return tuple(p._replace(axis=p.axis - (p.axis <= axis)) for p in places)


def touches(places: Places, axes: Collection[int]) -> bool:
    return any(place.axis in axes for place in places)


def negative(axis: int, rank: int) -> int:
    return axis - rank if axis >= 0 else axis
