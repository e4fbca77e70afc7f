"""A tensor of tokens, as the rules see it: its values, and where its batch and time are."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._runtime.torch_private.tracing import version_of
from .layout import Layout
from .places import Places, Shape, padded_shape


@dataclass(eq=False)
class Batch:
    """What all the tokens that came with one mask share."""

    layout: Layout
    # Gets the result of each linear layer, embedding and product. The guards work there.
    on_projection: Callable[["Tokens"], None] | None = None
    # The origins of tensors that the model both returns and uses, as it does hidden states. These
    # pass through their padded form, so that what the caller gets is a part of the graph.
    returned: Collection[Hashable] = ()
    # Gets each operator that unpacked something, with its result.
    on_unpacking: Callable[[Any, Any], None] | None = None
    is_guarded: bool = False  # Whether that is the guard of backward.
    has_backward: bool = False  # Whether a backward pass may follow.
    has_drawn: bool = False  # Whether dropout has run on its packed tokens.
    operations: int = 0
    unpackings: int = 0
    products: int = 0  # How many multiplications each skipped pad has saved.
    alive: Any = field(default=None, repr=False)  # Weak references to its tensors, in a check.

    def may_be_saving(self) -> bool:
        """True if a hook for saved tensors may be running, which it does with no gradient."""
        return self.has_backward and not torch.is_grad_enabled()


class Tokens:
    """`data` is packed, or else *whole*: the padded tensor itself, with its true padding.

    A model's input stays whole until a linear layer or an embedding reads it. So position ids that
    count pad tokens, and a convolution over the input, see just what the padded model sees.
    """

    __slots__ = (
        "_padded",
        "_stamp",
        "batch",
        "data",
        "is_whole",
        "origin",
        "places",
        "shape",
        "was_read",
    )

    def __init__(self, batch: Batch, data: Tensor, places: Places, is_whole: bool = False) -> None:
        self.batch, self.data, self.places, self.is_whole = batch, data, places, is_whole
        self.shape: Shape = (
            tuple(data.shape) if is_whole else padded_shape(data.shape, places, batch.layout.count)
        )
        self.origin: Hashable = None  # The kind of operation that made it.
        self.was_read = False  # Whether its packed values went into another tensor.
        self._padded: Tensor | None = None
        self._stamp: Any = None

    @classmethod
    def through(cls, batch: Batch, padded: Tensor, places: Places) -> "Tokens":
        """Packed from `padded`, which stays its padded form."""
        tokens = cls(batch, batch.layout.pack(padded, places), places)
        tokens._padded, tokens._stamp = padded, tokens._now()
        return tokens

    def like(self, packed: Tensor, places: Places | None = None) -> "Tokens":
        return Tokens(self.batch, packed, places or self.places)

    def with_data(self, data: Tensor) -> "Tokens":
        tokens = Tokens(self.batch, data, self.places, self.is_whole)
        tokens.origin = self.origin
        return tokens

    def packed(self) -> Tensor:
        if self.is_whole:
            return self.batch.layout.pack(self.data, self.places)
        self.was_read = True
        return self.data

    def padded(self) -> Tensor:
        """The same tensor each time, until the values change."""
        if self.is_whole:
            return self.data
        self.batch.unpackings += 1
        if self._padded is None or self._stamp != self._now():
            self._padded, self._stamp = self.unpacked(), self._now()
        return self._padded

    def unpacked(self) -> Tensor:
        """A new tensor, unless this is whole."""
        if self.is_whole:
            return self.data
        return self.batch.layout.unpack(self.data, self.places, self.shape)

    def in_graph(self) -> "Tokens":
        """Itself, or a copy by way of its padded form if the model may return it."""
        if self.is_whole or not self.data.requires_grad or self.origin not in self.batch.returned:
            return self
        tokens = Tokens.through(self.batch, self.unpacked(), self.places)
        tokens.origin = self.origin
        return tokens

    def _now(self) -> tuple[int, bool]:
        data = self.data
        writes = self.batch.layout.writes if data.is_inference() else version_of(data)
        return writes, data.requires_grad and torch.is_grad_enabled()
