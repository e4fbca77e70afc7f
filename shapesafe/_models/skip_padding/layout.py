"""Which positions of a padded batch are computed, and the moves between padded and packed."""

from typing import Any

import torch
from torch import Tensor

from .places import Places, Shape, factors_of


class RunPadded(RuntimeError):
    """Why a model cannot skip its padding. It completes the sentence "The model ..."."""


class Layout:
    """The real tokens of one batch are kept, in order, and so are these pads:

    - column 0, and each pad just before a real token, which CLS and a causal loss read;
    - all of a row that has no real token, since whatever reads that row reads its padding;
    - a stand-in for each row: the first of its other pads, whose value they all take.
    """

    def __init__(self, real: Tensor, device: torch.device) -> None:
        """`real` is a bool `(batch, width)` on the host."""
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
        self.attention_plans: dict[Any, Any] = {}

    def pack(self, padded: Tensor, places: Places) -> Tensor:
        """The kept positions of a tensor that has, or broadcasts to, these places."""
        rank = max(padded.ndim, *(-place.axis for place in places))
        shape = [1] * (rank - padded.ndim) + list(padded.shape)
        sizes, batch_at, time_at = factors_of(shape, places)
        if sizes[batch_at] == sizes[time_at] == 1:
            return padded
        grid = padded.reshape(sizes).movedim((batch_at, time_at), (0, 1))
        if sizes[batch_at] == 1:
            tokens = take(grid[0], self.columns)
        elif sizes[time_at] == 1:
            tokens = take(grid[:, 0], self.rows)
        elif grid.requires_grad or grid.stride(0) == self.width * grid.stride(1):
            tokens = take(grid.flatten(0, 1), self.positions)
        else:  # To flatten it would copy the padding too.
            tokens = grid[self.rows.to(grid.device), self.columns.to(grid.device)]
        for place in places:
            shape[place.axis] = -(-shape[place.axis] // place.size)
        shape[places[0].axis] *= self.count
        return tokens[None].movedim((0, 1), (batch_at, time_at)).reshape(shape)

    def unpack(self, packed: Tensor, places: Places, shape: Shape) -> Tensor:
        _, batch_at, time_at = factors_of(shape, places)
        grid = take(self.by_token(packed, places, shape), self.slots).unflatten(0, self.real.shape)
        padded = grid.movedim((0, 1), (batch_at, time_at)).reshape(shape)
        return padded.contiguous() if packed.is_contiguous() else padded

    def unpack_gradient(self, gradient: Tensor, places: Places) -> Tensor:
        """The gradient of `unpack`'s input: a stand-in gets the sum of those it stood for."""
        sizes, batch_at, time_at = factors_of(gradient.shape, places)
        shares = gradient.reshape(sizes).movedim((batch_at, time_at), (0, 1)).flatten(0, 1)
        sums = _added_up(shares, self.slots, self.count)
        return sums[None].movedim((0, 1), (batch_at, time_at))

    def by_token(self, packed: Tensor, places: Places, shape: Shape) -> Tensor:
        """A view of packed values whose first axis is the kept tokens."""
        sizes, batch_at, time_at = factors_of(shape, places)
        sizes[batch_at], sizes[time_at] = 1, self.count
        return packed.reshape(sizes).movedim((batch_at, time_at), (0, 1))[0]

    def at_stand_ins(self, packed: Tensor, places: Places, shape: Shape) -> Tensor:
        """Return a copy of the stand-ins' values, one after another."""
        return self.by_token(packed, places, shape).index_select(
            0, self.stand_ins.to(packed.device)
        )


def take(x: Tensor, index: Tensor) -> Tensor:
    index = index.to(x.device)
    return _Take.apply(x, index) if x.requires_grad else x.index_select(0, index)


def _added_up(x: Tensor, index: Tensor, count: int) -> Tensor:
    return x.new_zeros(count, *x.shape[1:]).index_add_(0, index.to(x.device), x)


class _Take(torch.autograd.Function):
    """Unlike `index_select` it saves no tensor, so checkpointing need not see it run again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.count = index, x.shape[0]
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _added_up(gradient, ctx.index, ctx.count), None
