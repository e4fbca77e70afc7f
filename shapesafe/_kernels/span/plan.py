"""Describes the mask that the span kernel writes, and the integers that it reads."""

import functools
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.fills import element_bytes

# One integer for each row of the batch, or the same for all.
Column = Tensor | int

# Farther than any width, and still safe to add to a position.
UNLIMITED = 1 << 60

# Up to these, the kernels' positions, their sums with a reach, and a row's bytes fit in 32 bits.
_MOST_POSITIONS = 1 << 26
_FARTHEST = 1 << 28
_MOST_SEQUENCE_ROWS = 1 << 30


class Rows(NamedTuple):
    lengths: Column  # With two axes, of each row's documents.
    start: Column = 0
    q_start: Column = 0
    prefix_length: Column = 0


class Pattern(NamedTuple):
    """Says which keys of its sequence a query sees. None is no limit, and causal is `right=0`."""

    pad_left: bool = False
    left: int | None = None
    right: int | None = None
    chunk: int | None = None
    left_chunks: int | None = None
    documents: int | None = None  # The columns of `lengths`, where a row holds several sequences.


class Values(NamedTuple):
    """Says what a dense mask holds inside and outside each query's keys."""

    dtype: torch.dtype
    inside: float
    outside: float
    rescue: bool  # Whether a query with no key is given one.


class SpanPlan(NamedTuple):
    """Describes a mask of `(batch, heads, queries, keys)`, as csrc/span/bindings.cpp reads it."""

    batch: int
    heads: int
    queries: int
    keys: int
    stride: int  # Of a row. Any padding past `keys` is written as `outside`.
    pattern: Pattern
    values: Values


class Constants(NamedTuple):
    """Holds what depends on no size. `Constants` in csrc/span/geometry.h explains the fields."""

    inside: int
    outside: int
    shift: int
    left: int
    right: int
    chunk: int
    chunk_reach: int
    documents: int
    pad_left: int
    rescue: int


def fits_kernels(plan: SpanPlan) -> bool:
    """Return False for the rare plans that the other backends leave to the reference."""
    _, heads, queries, keys, _, pattern, values = plan
    return (
        keys <= _MOST_POSITIONS
        and queries <= _MOST_POSITIONS
        and heads * queries <= _MOST_SEQUENCE_ROWS
        and (pattern.documents or 0) <= _MOST_POSITIONS
        and values.dtype.itemsize <= 8
    )


@functools.lru_cache(maxsize=256)
def constants_of(pattern: Pattern, values: Values) -> Constants:
    def reach(distance: int | None) -> int:
        return _FARTHEST if distance is None else min(distance, _FARTHEST)

    def repeated_bits(value: float) -> int:
        eight_bytes = element_bytes(values.dtype, value) * (8 // values.dtype.itemsize)
        return int.from_bytes(eight_bytes, sys.byteorder, signed=True)

    chunk = reach(pattern.chunk or 0)
    return Constants(
        inside=repeated_bits(values.inside),
        outside=repeated_bits(values.outside),
        shift=values.dtype.itemsize.bit_length() - 1,
        left=reach(pattern.left),
        right=reach(pattern.right),
        chunk=chunk,
        chunk_reach=reach(None if pattern.left_chunks is None else pattern.left_chunks * chunk),
        documents=-1 if pattern.documents is None else pattern.documents,
        pad_left=int(pattern.pad_left),  # Triton 3.6's interpreter takes no bool.
        rescue=int(values.rescue),
    )
