"""Holds a tensor of tokens as the rules see it: its values, and where its batch and time are."""

import weakref
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from ..._runtime.model_copy import has_storage
from ..._runtime.torch_private.dispatch import no_subclass_function
from ..._runtime.torch_private.tracing import version_of
from ..._runtime.trees import map_nested
from .guard import BackwardGuard
from .layout import Layout, Places, padded_shape


class Unpacking(NamedTuple):
    """Records an operator that got padded tokens in a check, with its results."""

    module: nn.Module | None
    operator: str
    results: list[Tensor]


@dataclass(eq=False)
class Batch:
    """Holds the layout and the counts that all the tokens of one mask share."""

    layout: Layout
    # The origins of tensors that the model both returns and uses, as it does hidden states. These
    # pass through their padded form, so that what the caller gets is a part of the graph.
    returned: Collection[Hashable] = ()
    guard: BackwardGuard | None = None
    has_backward: bool = False  # Whether a backward pass may follow.
    has_drawn: bool = False  # Whether dropout has run on its packed tokens.
    is_exposed: bool = False  # Whether code with no rule has seen the stand-ins.
    # In a check: each `x[:, 0]`, a copy of it, and `layout.writes` at that time.
    first_columns: list[tuple[Tensor, Tensor, int]] = field(default_factory=list)
    operations: int = 0
    unpackings: int = 0
    products: int = 0  # How many multiplications each skipped pad has saved.
    # Only a check sets these. A short check sets the last in the real pass too.
    noise: "numpy.random.Generator | None" = None  # For the stand-ins.
    log: list[Unpacking] | None = None
    alive: list[weakref.ref[Tensor]] | None = None  # Each packed tensor that was made.

    def may_be_saving(self) -> bool:
        """Return True if a hook for saved tensors may be running. It runs with no gradient."""
        return self.has_backward and not torch.is_grad_enabled()


class Tokens:
    """Holds a tensor's kept tokens in `data`, or the whole tensor while it `is_still_padded`.

    A model's input stays padded until a linear layer or an embedding reads it. So position ids that
    count pad tokens, and a convolution over the input, see just what the padded model sees.
    """

    origin: Hashable = None  # The kind of operation that made it.
    was_read = False  # Whether its packed values went into another tensor.
    _padded: Tensor | None = None
    _stamp: tuple[int, bool] | None = None  # What `_now` gave when `_padded` was made.

    def __init__(
        self, batch: Batch, data: Tensor, places: Places, is_still_padded: bool = False
    ) -> None:
        self.batch, self.data, self.places = batch, data, places
        self.is_still_padded = is_still_padded
        shape, count = data.shape, batch.layout.count
        self.shape = tuple(shape) if is_still_padded else padded_shape(shape, places, count)

    def like(self, data: Tensor, places: Places | None = None) -> "Tokens":
        """Return the tokens that an operator made from these. They are packed if these are."""
        return Tokens(self.batch, data, places or self.places, self.is_still_padded)

    def with_data(self, data: Tensor) -> "Tokens":
        tokens = Tokens(self.batch, data, self.places, self.is_still_padded)
        tokens.origin = self.origin
        return tokens

    def with_padded(self, padded: Tensor) -> "Tokens":
        """Return new tokens that are made from `padded`, and keep it as their padded form."""
        if self.is_still_padded:
            return self.with_data(padded)
        tokens = self.like(self.batch.layout.pack(padded, self.places))
        tokens._padded, tokens._stamp = padded, tokens._now()
        return tokens

    def values(self) -> Tensor:
        """Return the data, packed or still padded, for an operator to read."""
        self.was_read = not self.is_still_padded
        return self.data

    def packed(self) -> Tensor:
        """Return the values of the kept tokens."""
        if self.is_still_padded:
            return self.batch.layout.pack(self.data, self.places)
        return self.values()

    def padded(self) -> Tensor:
        """Return the padded form for the model to read."""
        if not self.is_still_padded:
            self.batch.unpackings += 1
            self.batch.is_exposed = True
        return self.padded_cached()

    def padded_cached(self) -> Tensor:
        """Return the padded form, which is the same tensor each time until the values change."""
        if self.is_still_padded:
            return self.data
        if self._padded is None or self._stamp != self._now():
            padded = self.batch.layout.unpack(self.data, self.places, self.shape)
            self._padded, self._stamp = padded, self._now()
        return self._padded

    def padded_fresh(self) -> Tensor:
        """Return the padded form as a new tensor, unless the tokens are still padded."""
        if self.is_still_padded:
            return self.data
        self.batch.is_exposed = True
        return self.batch.layout.unpack(self.data, self.places, self.shape)

    def in_graph(self) -> "Tokens":
        """Return the tokens, by way of their padded form if the model may return them."""
        may_be_returned = self.data.requires_grad and self.origin in self.batch.returned
        if self.is_still_padded or not may_be_returned:
            return self
        tokens = self.with_padded(self.padded_fresh())
        tokens.origin = self.origin
        return tokens

    def guard_or_add_noise(self) -> None:
        """Let the guard of backward watch the stand-ins, or put a check's noise on them."""
        batch, data = self.batch, self.data
        if batch.guard is not None and data.requires_grad:
            batch.guard.watch(batch.layout, data, self.places, self.shape)
        elif batch.noise is not None and data.is_floating_point() and data.numel():
            rows = batch.layout.by_token(data := data.detach(), self.places, self.shape)
            stand_ins = batch.layout.stand_ins.to(rows.device)
            noise = batch.noise.standard_normal((len(stand_ins), *rows.shape[1:]), numpy.float32)
            rows[stand_ins] = torch.from_numpy(noise).to(rows) * (4 * data.abs().mean() + 0.01)

    def _now(self) -> tuple[int, bool]:
        data = self.data
        writes = self.batch.layout.writes if data.is_inference() else version_of(data)
        return writes, data.requires_grad and torch.is_grad_enabled()


def as_padded(tree: object) -> Any:
    """Return a value or a container, with all tokens in it padded for the model to read."""
    return map_nested(Tokens.padded, Tokens, tree)


class Snapshot:
    """Tells whether an ordinary tensor has been changed in place since now."""

    def __init__(self, x: Tensor) -> None:
        self._x = x
        self._before = self._now()

    def is_stale(self) -> bool:
        before, now = self._before, self._now()
        if isinstance(before, Tensor) and isinstance(now, Tensor):
            return not torch.equal(before, now)
        return bool(before != now)

    def _now(self) -> Tensor | int | None:
        """Return the tensor's version. One from inference mode has none, so copy its bits."""
        if not self._x.is_inference():
            return version_of(self._x)
        if not has_storage(self._x):
            return None
        with no_subclass_function():
            # An axis that was expanded repeats one slice.
            x = self._x[tuple(slice(None if step else 1) for step in self._x.stride())]
            bits = x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        return bits if len(bits) % 8 else bits.view(torch.int64)  # Those compare faster.
