"""What the span kernel is to write: plain data, with no tensor in it."""

import functools
import math
import struct
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# One integer for each row of the batch, or the same for all.
Column = Tensor | int
# lengths, start, q_start and prefix_length. A plain tuple: a named one takes a microsecond to make.
Rows = tuple[Column, Column, Column, Column]

# A few lengths on the host are read into a list to be checked. A kernel takes that list as it is,
# which is quicker than asking the tensor for its pointer, and needs no copy to be safe from change.
ListedRows = tuple[list[int], int, int, int]
MOST_LISTED = 96

# Farther than any width, and still safe to add to a position.
UNLIMITED = 1 << 60

# Up to here, the kernels' positions and a row's bytes fit in 32 bits.
_MOST_POSITIONS = 1 << 26
_MOST_SEQUENCE_ROWS = 1 << 30


class Pattern(NamedTuple):
    """Which of its sequence's keys a query sees. None is no limit, and causal is `right=0`."""

    pad_left: bool = False
    left: int | None = None
    right: int | None = None
    chunk: int | None = None
    left_chunks: int | None = None
    documents: int | None = None  # The columns of `lengths`, where a row holds several sequences.


PAD_RIGHT, PAD_LEFT = Pattern(), Pattern(pad_left=True)


class Layout(NamedTuple):
    """As `Layout` in csrc/span/geometry.h, which explains the fields."""

    inside: int
    outside: int
    batch: int
    heads: int
    queries: int
    keys: int
    row_bytes: int
    shift: int
    left: int
    right: int
    chunk: int
    chunk_reach: int
    documents: int
    pad_left: int
    rescue: int


class Request(NamedTuple):
    """A dense mask of `shape`, which is `(batch, heads, queries, keys)` regrouped."""

    shape: tuple[int, ...]
    batch: int
    heads: int
    queries: int
    pattern: Pattern
    dtype: torch.dtype
    inside: float
    outside: float
    rescue: bool  # Whether a query with no key is given one.


@dataclass(frozen=True, slots=True)
class SpanPlan:
    request: Request
    storage_shape: tuple[int, ...]  # The shape, with each row's padding.
    storage_strides: tuple[int, ...]
    dtype: torch.dtype
    padded: bool
    layout: Layout
    packed: bytes


@functools.lru_cache(maxsize=2048)
def plan_spans(request: tuple, aligned: bool) -> SpanPlan | None:
    """The plan for a `Request`'s fields, or None for the rare one that no kernel takes."""
    request = Request(*request)
    shape, batch, heads, queries, pattern, dtype, inside, outside, rescue = request
    keys, width = shape[-1], dtype.itemsize
    if (
        0 in shape
        or width > 8
        or max(keys, queries, pattern.documents or 0) > _MOST_POSITIONS
        or heads * queries > _MOST_SEQUENCE_ROWS
    ):
        return None
    stride = _aligned_width(keys, dtype) if aligned else keys
    reach = keys + queries
    chunk = min(pattern.chunk or 0, reach)
    layout = Layout(
        _repeated_bits(inside, dtype),
        _repeated_bits(outside, dtype),
        batch,
        heads,
        queries,
        keys,
        stride * width,
        width.bit_length() - 1,
        reach if pattern.left is None else min(pattern.left, reach),
        reach if pattern.right is None else min(pattern.right, reach),
        chunk,
        reach if pattern.left_chunks is None else min(pattern.left_chunks * chunk, reach),
        -1 if pattern.documents is None else pattern.documents,
        int(pattern.pad_left),  # Triton 3.6's interpreter takes no bool.
        int(rescue),
    )
    packed = struct.pack("=3q12i", *layout)
    stored = (*shape[:-1], stride)
    strides = tuple(math.prod(stored[axis + 1 :]) for axis in range(len(stored)))
    return SpanPlan(request, stored, strides, dtype, stride != keys, layout, packed)


def with_tensors(rows: Rows | ListedRows) -> Rows:
    lengths, start, q_start, prefix = rows
    if isinstance(lengths, list):
        return torch.tensor(lengths, dtype=torch.int64, device="cpu"), start, q_start, prefix
    return lengths, start, q_start, prefix


def _aligned_width(keys: int, dtype: torch.dtype) -> int:
    """A row stride of whole 16 bytes and 8 elements, which GPU attention takes without a copy."""
    multiple = max(8, 16 // dtype.itemsize)
    return (keys + multiple - 1) // multiple * multiple


@functools.lru_cache(maxsize=128)
def _repeated_bits(value: float, dtype: torch.dtype) -> int:
    eight_bytes = torch.full((8 // dtype.itemsize,), value, dtype=dtype, device="cpu")
    return int(eight_bytes.view(torch.int64))
