"""Says which positions of a batch are computed, and moves values between padded and packed form.

Packed values have the padded tensor's axes, with a batch of one and all kept tokens as its time.
So `(B, H, T, d)` is held as `(1, H, N, d)`, and `(B * T, F)` as `(N, F)`. A tensor's *places* say
where its batch and time are among its axes.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]


class Place(NamedTuple):
    """Says where the batch or the time lies within an axis of `outer * size * inner` positions."""

    axis: int  # Negative, so that broadcasting leaves it alone.
    size: int
    inner: int = 1


Places = tuple[Place, ...]  # The time's, and then the batch's unless there is only one row.


class RunPadded(RuntimeError):
    """Signals that a call must run padded. The message completes the sentence "The model ..."."""


class Layout:
    """Chooses the positions to compute: the real tokens of one batch, in order, and these pads:

    - column 0, and each pad just before a real token, which CLS and a causal loss read;
    - all of a row that has no real token, since whatever reads that row reads its padding;
    - a stand-in for each row: the first of its other pads, whose value they all take.
    """

    def __init__(self, real: Tensor, device: torch.device) -> None:
        """Lay out the mask `real`, which is a bool `(batch, width)` on the host."""
        self.real = real
        self.batch, self.width = real.shape
        kept = (real | ~real.any(1, keepdim=True)).contiguous()
        kept[:, 0] = True
        kept[:, :-1] |= real[:, 1:]
        self.skipped = ~kept  # With the stand-ins.
        is_stand_in = self.skipped & (self.skipped.cumsum(1) == 1)
        kept |= is_stand_in
        self.kept = kept
        self.counts: list[int] = kept.sum(1).tolist()
        self.count = sum(self.counts)
        slots = kept.view(-1).cumsum(0).view_as(kept) - 1
        self.stand_ins = slots[is_stand_in].to(device)
        self.positions = kept.view(-1).nonzero()[:, 0].to(device)
        self.rows, self.columns = self.positions // self.width, self.positions % self.width
        self.slots = slots.where(kept, (slots * is_stand_in).sum(1, True)).view(-1).to(device)
        # On a GPU a launch for each sequence would cost more than the padding does.
        self.by_sequence = device.type == "cpu"
        self.writes = 0  # Counts changes in place, for tensors that have no version.
        self.visible_keys: dict[Hashable, Any] = {}

    def pack(self, padded: Tensor, places: Places) -> Tensor:
        """Return the kept positions of a tensor that has, or broadcasts to, these places."""
        rank = max(padded.ndim, *(-place.axis for place in places))
        shape = [1] * (rank - padded.ndim) + list(padded.shape)
        sizes, axes = _factors(shape, places)
        batch, width = sizes[axes[0]], sizes[axes[1]]
        if batch == width == 1:
            return padded
        grid = padded.reshape(sizes).movedim(axes, (0, 1))
        if batch == 1:
            tokens = _take(grid[0], self.columns)
        elif width == 1:
            tokens = _take(grid[:, 0], self.rows)
        elif grid.requires_grad or grid.stride(0) == self.width * grid.stride(1):
            tokens = _take(grid.flatten(0, 1), self.positions)
        else:  # To flatten it would copy the padding too.
            tokens = grid[self.rows.to(grid.device), self.columns.to(grid.device)]
        for place in places:
            shape[place.axis] = -(-shape[place.axis] // place.size)
        shape[places[0].axis] *= self.count
        return tokens[None].movedim((0, 1), axes).reshape(shape)

    def unpack(self, packed: Tensor, places: Places, shape: Shape) -> Tensor:
        """Return a new padded tensor, in which each skipped pad holds its row's stand-in."""
        grid = _take(self.by_token(packed, places, shape), self.slots).unflatten(0, self.real.shape)
        padded = _from_grid(grid, places, shape).reshape(shape)
        return padded.contiguous() if packed.is_contiguous() else padded

    def with_real_tokens_on_pads(self, padded: Tensor, places: Places) -> Tensor:
        """Return a copy in which the skipped pads hold real tokens from all over the batch."""
        real = self.real.flatten().nonzero()[:, 0]
        own = torch.arange(self.real.numel(), device="cpu")
        sources = torch.where(self.skipped.flatten(), real[own % len(real)], own)
        grid = _take(_grid(padded, places).flatten(0, 1), sources).unflatten(0, self.real.shape)
        return _from_grid(grid, places, padded.shape).reshape(padded.shape)

    def unpack_gradient(self, gradient: Tensor, places: Places) -> Tensor:
        """Return the gradient of `unpack`'s input. A stand-in gets the sum over its pads."""
        sums = added_up(_grid(gradient, places).flatten(0, 1), self.slots, self.count)
        shape = packed_shape(gradient.shape, places, self.count)
        return _from_grid(sums[None], places, gradient.shape).reshape(shape)

    def by_token(self, packed: Tensor, places: Places, shape: Shape) -> Tensor:
        """Return a view of packed values whose first axis is the kept tokens."""
        sizes, axes = _factors(shape, places)
        sizes[axes[0]], sizes[axes[1]] = 1, self.count
        return packed.reshape(sizes).movedim(axes, (0, 1))[0]

    def at_stand_ins(self, packed: Tensor, places: Places, shape: Shape) -> Tensor:
        """Return a copy of the stand-ins' values, one after another."""
        return _take(self.by_token(packed, places, shape), self.stand_ins)

    def is_on_real_tokens(self, marks: Tensor, places: Places) -> bool:
        """Return True if a padded tensor is nonzero on any real token."""
        return bool((_grid(marks, places).flatten(2).any(2).cpu() & self.real).any())


def spread(mask: Tensor, places: Places, shape: Sequence[int]) -> Tensor:
    """Broadcast a `(batch, time)` mask to a tensor of this shape."""
    sizes, axes = _factors(shape, places)
    grid = mask.view(*mask.shape, *[1] * (len(sizes) - 2))
    return grid.movedim((0, 1), axes).expand(sizes).reshape(shape)


def _grid(padded: Tensor, places: Places) -> Tensor:
    """Return the tensor with the batch and the time as its first two axes."""
    sizes, axes = _factors(padded.shape, places)
    return padded.reshape(sizes).movedim(axes, (0, 1))


def _from_grid(grid: Tensor, places: Places, shape: Sequence[int]) -> Tensor:
    """Move the first two axes back to where a tensor of this shape has the batch and the time."""
    return grid.movedim((0, 1), _factors(shape, places)[1])


def _take(x: Tensor, index: Tensor) -> Tensor:
    index = index.to(x.device)
    return _Take.apply(x, index) if x.requires_grad else x.index_select(0, index)


def added_up(x: Tensor, index: Tensor, count: int) -> Tensor:
    return x.new_zeros(count, *x.shape[1:]).index_add_(0, index.to(x.device), x)


class _Take(torch.autograd.Function):
    """Selects rows without saving a tensor, so that a checkpoint need not repeat it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.count = index, x.shape[0]
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return added_up(gradient, ctx.index, ctx.count), None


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


def _factors(shape: Sequence[int], places: Places) -> tuple[list[int], tuple[int, int]]:
    """Return a shape in which the batch and the time have axes of their own, and those axes.

    An axis of size 1 gives factors of 1.
    """
    sizes, found = [1], [0, 0]  # That first axis is the batch, if no place is.
    outermost_first = sorted(enumerate(places), key=lambda pair: -pair[1].inner)
    for axis, rest in enumerate(shape, -len(shape)):
        for which, place in outermost_first:
            if place.axis == axis:
                size, inner = (1, 1) if rest == 1 else (place.size, place.inner)
                sizes += [rest // (size * inner), size]
                found[which], rest = len(sizes) - 1, inner
        sizes.append(rest)
    return sizes, (found[1], found[0])


def after_reshape(places: Places, old: Sequence[int], new: Sequence[int]) -> Places | None:
    """Return the places in the new shape, or None if it cuts through the batch or the time."""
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
