"""Runs a span plan in Triton.

It walks the output flat, in aligned 16-byte chunks that may cross rows, and stores 32-bit words.
So the stores are wide at any width, and one compiled kernel serves every size and dtype.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.triton_launch import Long, Variant, prepare
from ..._runtime.triton_numbers import Divisor, divide, divisor
from .plan import Column, Constants, Rows, SpanPlan, constants_of, fits_kernels

# With four warps a thread writes eight chunks, which share its 64-bit divisions.
_CHUNKS = 1024
_CHECKED_ROWS = 128

takes = fits_kernels


class _Column(NamedTuple):
    source: Any  # An address, or the constant itself.
    stride: Any
    size: Any  # Of an integer, in bytes. It is negative if they have no sign, and 0 for a constant.


class _Sizes(NamedTuple):
    total_bytes: Long
    batch: Long
    keys: int
    rows_in_chunk: int
    wide_by_row: Divisor  # A row's bytes.
    wide_by_sequence: Divisor  # A sequence's rows.
    by_row: Divisor
    by_sequence: Divisor
    by_queries: Divisor
    by_chunk: Divisor


def run(plan: SpanPlan, rows: Rows, out: Tensor) -> None:
    lengths, start, q_start, prefix = rows
    if isinstance(prefix, int):
        prefix = min(prefix, plan.keys)
    document_stride = lengths.stride(-1) if isinstance(lengths, Tensor) else 0
    columns = map(_describe, (lengths, start, q_start, prefix))
    _prepare(plan, out.device)(out.data_ptr(), *columns, document_stride)


def _describe(column: Column) -> tuple[int, int, int]:
    if isinstance(column, int):
        return column, 0, 0
    dtype = column.dtype
    return column.data_ptr(), column.stride(0), dtype.itemsize * (1 if dtype.is_signed else -1)


@functools.lru_cache(maxsize=256)
def _prepare(plan: SpanPlan, device: torch.device) -> Callable[..., None]:
    constants = constants_of(plan.pattern, plan.values)
    row_bytes, sequence_rows = plan.stride << constants.shift, plan.heads * plan.queries
    total_bytes = plan.batch * sequence_rows * row_bytes
    sizes = _Sizes(
        Long(total_bytes),
        Long(plan.batch),
        plan.keys,
        1 if row_bytes % 16 == 0 else 1 + -(-15 // row_bytes),
        *(Divisor(*map(Long, divisor(n, 64))) for n in (row_bytes, sequence_rows)),
        *(divisor(n, 32) for n in (row_bytes, sequence_rows, plan.queries, constants.chunk or 1)),
    )
    pattern = constants._replace(inside=Long(constants.inside), outside=Long(constants.outside))
    arguments = "*u8", *[_Column("i64", "i64", "i32")] * 4, "i64"
    blocks = constants.documents >= 0, _CHUNKS, _CHECKED_ROWS
    programs = max(-(-total_bytes // (16 * _CHUNKS)), -(-plan.batch // _CHECKED_ROWS))
    variant = Variant(_write_spans, arguments, "i32", blocks, asserts=True)
    return prepare(variant, device, programs, sizes, pattern)


@triton.jit
def _load(column: _Column, index: tl.tensor, INTEGER: tl.constexpr) -> tl.tensor:
    return tl.load(column.source.to(tl.pointer_type(INTEGER)) + index).to(tl.int64)


@triton.jit
def _read(column: _Column, index: tl.tensor) -> tl.tensor:
    """Read a column whose type is not compiled in. A uint64 past int64 reads as negative."""
    size = tl.abs(column.size)
    if size == 0:
        value = tl.zeros_like(index) + column.source
    elif size > 4:
        value = _load(column, index, tl.int64)
    else:
        if size > 2:
            value = _load(column, index, tl.int32)
        elif size > 1:
            value = _load(column, index, tl.int16)
        else:
            value = _load(column, index, tl.int8)
        value &= tl.where(column.size < 0, (1 << 8 * size.to(tl.int64)) - 1, -1)
    return value


@triton.jit
def _clamp(value: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0), most).to(tl.int32)


@triton.jit
def _check_rows(
    row: tl.tensor,
    lengths: _Column,
    start: _Column,
    q_start: _Column,
    prefix: _Column,
    document_stride: tl.tensor,
    keys: tl.tensor,
    documents: tl.tensor,
) -> None:
    room = keys - _read(start, row * start.stride)
    offset = _read(q_start, row * q_start.stride)
    fits = (room >= 0) & (room <= keys) & (offset >= 0) & (offset <= keys)
    fits &= _read(prefix, row * prefix.stride) >= 0
    document = tl.zeros_like(document_stride)
    while document < tl.abs(documents):  # It is -1 for one sequence a row.
        taken = _read(lengths, row * lengths.stride + document * document_stride)
        fits &= (taken >= 0) & (taken <= room)
        room -= taken
        document += 1
    tl.device_assert(fits, "shapesafe: a length or a start does not fit the mask's width")


@triton.jit
def _find_documents(
    lengths: _Column,
    document_stride: tl.tensor,
    documents: tl.tensor,
    keys: tl.tensor,
    row: tl.tensor,
    last_row: tl.tensor,
    own_row: tl.tensor,
    position: tl.tensor,
) -> tl.tuple:
    """Return each position's document, reading the program's few rows in turn."""
    first = tl.zeros_like(position)
    end = tl.zeros_like(position)
    while row <= last_row:
        own_position = tl.where(own_row == row, position, -1)
        document = tl.zeros_like(row)
        begin = tl.zeros_like(keys)
        while (document < documents) & (begin < keys):
            length = _read(lengths, row * lengths.stride + document * document_stride)
            after = begin + _clamp(length, keys - begin)
            first = tl.where(own_position >= begin, begin, first)
            end = tl.where(own_position >= begin, after, end)
            begin = after
            document += 1
        row += 1
    return first, tl.where(position < end, end, first)


@triton.jit
def _keys_of(
    position: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    prefix_end: tl.tensor,
    sizes: _Sizes,
    pattern: Constants,
) -> tl.tuple:
    """Return the keys `[lo, hi)` that a query sees, of its sequence's `[first, end)`."""
    lo = tl.maximum(first, position - pattern.left)
    hi = tl.minimum(end, position + pattern.right + 1)
    if pattern.chunk != 0:
        own = first + divide(tl.maximum(position - first, 0), sizes.by_chunk)[0] * pattern.chunk
        own = tl.where(position < first, first - pattern.chunk, own)
        lo = tl.maximum(lo, own - pattern.chunk_reach)
        hi = tl.minimum(hi, own + pattern.chunk)
    hi = tl.maximum(hi, prefix_end)
    empty = hi <= lo
    lo = tl.where(empty, tl.where(position < sizes.keys, position, 0), lo)
    return lo, tl.where(empty, lo + pattern.rescue, hi)


@triton.jit
def _store_chunks(
    out: tl.tensor,
    size: tl.tensor,
    inside_bits: tl.tensor,
    pattern: Constants,
    CHUNKS: tl.constexpr,
) -> None:
    """Store `size` bytes, given a bit for each that says whether it is inside."""
    inside_0, inside_1 = tl.cast(pattern.inside, tl.int32), tl.cast(pattern.inside >> 32, tl.int32)
    outside_0, outside_1 = (
        tl.cast(pattern.outside, tl.int32),
        tl.cast(pattern.outside >> 32, tl.int32),
    )
    word = tl.arange(0, 4)[None, :]
    chunk = tl.arange(0, CHUNKS)[:, None]
    # The product moves each of four bits to the foot of its own byte.
    select = (((inside_bits >> 4 * word) & 15) * 0x00204081 & 0x01010101) * 255
    inside = tl.where(word % 2 == 0, inside_0, inside_1)
    outside = tl.where(word % 2 == 0, outside_0, outside_1)
    values = (inside & select) | (outside & ~select)
    tl.store(out.to(tl.pointer_type(tl.int32)) + chunk * 4 + word, values, mask=chunk < size // 16)
    if size % 16 != 0:
        tail = tl.sum(tl.where(chunk == size // 16, inside_bits, 0))
        byte = tl.arange(0, 16)
        low = tl.where((tail >> byte) & 1 != 0, inside_0, outside_0)
        high = tl.where((tail >> byte) & 1 != 0, inside_1, outside_1)
        value = tl.where(byte % 8 < 4, low, high) >> byte % 4 * 8
        tl.store(out + size // 16 * 16 + byte, value.to(tl.uint8), mask=byte < size % 16)


@triton.jit
def _write_spans(
    out: tl.tensor,
    lengths: _Column,
    start: _Column,
    q_start: _Column,
    prefix: _Column,
    document_stride: tl.tensor,
    sizes: _Sizes,
    pattern: Constants,
    DOCUMENTS: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHECKED_ROWS: tl.constexpr,
) -> None:
    program, keys = tl.program_id(0).to(tl.int64), sizes.keys
    if program * CHECKED_ROWS < sizes.batch:
        checked = tl.minimum(program * CHECKED_ROWS + tl.arange(0, CHECKED_ROWS), sizes.batch - 1)
        _check_rows(
            checked, lengths, start, q_start, prefix, document_stride, keys, pattern.documents
        )

    first_byte = program * (16 * CHUNKS)
    if first_byte < sizes.total_bytes:
        # Past the program's first byte every offset is relative to it, and so fits in 32 bits.
        size = tl.minimum(sizes.total_bytes - first_byte, 16 * CHUNKS).to(tl.int32)
        first_row, column_base = divide(first_byte, sizes.wide_by_row)
        first_sequence, row_base = divide(first_row, sizes.wide_by_sequence)
        column_base, row_base = column_base.to(tl.int32), row_base.to(tl.int32)
        last_row = row_base + divide(column_base + size - 1, sizes.by_row)[0]
        last_sequence = first_sequence + divide(last_row, sizes.by_sequence)[0]

        row, column = divide(column_base + tl.arange(0, CHUNKS)[:, None] * 16, sizes.by_row)
        row += row_base
        inside_bits = tl.zeros_like(row)
        rows_left = sizes.rows_in_chunk
        while rows_left > 0:
            sequence = first_sequence + divide(tl.minimum(row, last_row), sizes.by_sequence)[0]
            position = divide(row, sizes.by_queries)[1]
            if DOCUMENTS:
                first, end = _find_documents(
                    lengths, document_stride, pattern.documents, keys,
                    first_sequence, last_sequence, sequence, position,
                )  # fmt: skip
                prefix_end = first
            else:
                length = _clamp(_read(lengths, sequence * lengths.stride), keys)
                first = _clamp(_read(start, sequence * start.stride), keys - length)
                first = tl.where(pattern.pad_left != 0, keys - length, first)
                end = first + length
                position += _clamp(_read(q_start, sequence * q_start.stride), keys)
                prefix_end = first + _clamp(_read(prefix, sequence * prefix.stride), length)
            lo, hi = _keys_of(position, first, end, prefix_end, sizes, pattern)
            before_hi = 1 << _clamp((hi << pattern.shift) - column, 16)
            inside_bits |= before_hi - (1 << _clamp((lo << pattern.shift) - column, 16))
            row += 1
            rows_left -= 1
            column += sizes.by_row.minus_size
        _store_chunks(out + first_byte, size, inside_bits, pattern, CHUNKS)
