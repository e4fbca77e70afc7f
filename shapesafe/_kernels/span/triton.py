"""The span kernel in Triton.

It walks the output flat, in aligned 16-byte chunks that may cross rows, and stores 32-bit words.
So the stores are wide at any width, and one compiled kernel serves every size and dtype.
"""

# Triton reads a kernel's annotations as its own types, so kernels have none for mypy.
# mypy: allow-untyped-defs

import inspect
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from .plan import Column, Plan, Rows, constants_of, fits_kernels

# With four warps a thread writes eight chunks, which share its 64-bit divisions.
_CHUNKS = 1024
_CHECKED_ROWS = 128

takes = fits_kernels


def run(plan: Plan, rows: Rows, out: Tensor) -> None:
    constants = constants_of(plan.pattern, plan.values)
    row_bytes = plan.stride << constants.shift
    total_bytes = plan.batch * plan.heads * plan.queries * row_bytes
    programs = max(-(-total_bytes // (16 * _CHUNKS)), -(-plan.batch // _CHECKED_ROWS))
    lengths, start, q_start, prefix = rows
    if isinstance(prefix, int):
        prefix = min(prefix, plan.keys)
    columns = (lengths, start, q_start, prefix)
    _write_spans[(programs,)](
        out.view(torch.uint8),
        total_bytes,
        *(argument for column in columns for argument in _source_and_stride(column)),
        lengths.stride(-1) if isinstance(lengths, Tensor) else 0,
        *_halves(constants.inside),
        *_halves(constants.outside),
        *plan[:4],
        row_bytes,
        *constants[2:],
        1 if row_bytes % 16 == 0 else 1 + -(-15 // row_bytes),
        DOCUMENTS=constants.documents >= 0,
        CHUNKS=_CHUNKS,
        CHECKED_ROWS=_CHECKED_ROWS,
        # Without `debug` the assert is compiled away. With it, so would every sum be checked.
        debug=True,
        sanitize_overflow=False,
    )


def _source_and_stride(column: Column) -> tuple[Column, int]:
    return column, 0 if isinstance(column, int) else column.stride(0)


def _halves(bits: int) -> tuple[int, int]:
    return (bits + 2**31) % 2**32 - 2**31, bits >> 32


def _jit_for_every_size(kernel: Callable[..., None]) -> triton.JITFunction:
    """Triton would compile again whenever a number became 1, or a multiple of 16."""
    names = [name for name in inspect.signature(kernel).parameters if name.islower()]
    return triton.jit(kernel, do_not_specialize=[name for name in names if name != "out"])


@triton.jit
def _read(source, offset, mask):
    """A column is a pointer, or the constant itself."""
    if source.dtype.is_ptr():
        value = tl.load(source + offset, mask=mask, other=0).to(tl.int64)
    else:
        value = tl.where(mask, source, 0).to(tl.int64)
    return value


@triton.jit
def _clamp(value, most):
    return tl.minimum(tl.maximum(value, 0), most).to(tl.int32)


@triton.jit
def _divide(dividend, divisor):
    """Unsigned, which takes fewer instructions. Neither may be negative."""
    return (dividend.to(tl.uint32) // divisor.to(tl.uint32)).to(tl.int32)


@triton.jit
def _find_documents(
    lengths, stride, document_stride, documents, keys, row, last_row, own_row, position
):
    """Each position's document. A program's chunks lie in few rows, so it reads them in turn."""
    first = tl.zeros_like(position)
    end = tl.zeros_like(position)
    while row <= last_row:
        own_position = tl.where(own_row == row, position, -1)
        document = tl.zeros_like(row)
        begin = tl.zeros_like(keys)
        while (document < documents) & (begin < keys):
            length = tl.load(lengths + row * stride + document * document_stride).to(tl.int64)
            after = begin + _clamp(length, keys - begin)
            first = tl.where(own_position >= begin, begin, first)
            end = tl.where(own_position >= begin, after, end)
            begin = after
            document += 1
        row += 1
    return first, tl.where(position < end, end, first)


@triton.jit
def _store_chunks(
    out, size, inside_bits, inside_0, inside_1, outside_0, outside_1, CHUNKS: tl.constexpr
):
    """Stores `size` bytes, given a bit for each that says whether it is inside."""
    word = tl.arange(0, 4)[None, :]
    chunk = tl.arange(0, CHUNKS)[:, None]
    # The product moves each of four bits to the foot of its own byte.
    select = (((inside_bits >> 4 * word) & 15) * 0x00204081 & 0x01010101) * 255
    inside = tl.where(word % 2 == 0, inside_0, inside_1)
    outside = tl.where(word % 2 == 0, outside_0, outside_1)
    values = (inside & select) | (outside & ~select)
    words = out.to(tl.pointer_type(tl.int32))
    tl.store(words + chunk * 4 + word, values, mask=chunk < size // 16)
    if size % 16 != 0:
        tail = tl.sum(tl.where(chunk == size // 16, inside_bits, 0))
        byte = tl.arange(0, 16)
        low = tl.where((tail >> byte) & 1 != 0, inside_0, outside_0)
        high = tl.where((tail >> byte) & 1 != 0, inside_1, outside_1)
        value = tl.where(byte % 8 < 4, low, high) >> byte % 4 * 8
        tl.store(out + size // 16 * 16 + byte, value.to(tl.uint8), mask=byte < size % 16)


@_jit_for_every_size
def _write_spans(
    out, total_bytes,
    lengths, lengths_stride, start, start_stride, q_start, q_start_stride, prefix, prefix_stride,
    document_stride, inside_0, inside_1, outside_0, outside_1,
    batch, heads, queries, keys, row_bytes, shift,
    left, right, chunk, chunk_reach, documents, pad_left, rescue, rows_in_chunk,
    DOCUMENTS: tl.constexpr, CHUNKS: tl.constexpr, CHECKED_ROWS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    if program * CHECKED_ROWS < batch:
        checked = program * CHECKED_ROWS + tl.arange(0, CHECKED_ROWS)
        exists = checked < batch
        room = keys - _read(start, checked * start_stride, exists)
        offset = _read(q_start, checked * q_start_stride, exists)
        fits = (room >= 0) & (room <= keys) & (offset >= 0) & (offset <= keys)
        fits &= _read(prefix, checked * prefix_stride, exists) >= 0
        column = tl.zeros_like(program)
        while column < tl.abs(documents):  # It is -1 for one sequence a row.
            taken = _read(lengths, checked * lengths_stride + column * document_stride, exists)
            fits &= (taken >= 0) & (taken <= room)
            room -= taken
            column += 1
        tl.device_assert(fits, "shapesafe: a length or a start does not fit the mask's width")

    first_byte = program * (16 * CHUNKS)
    if first_byte < total_bytes:
        # Past the program's first byte every offset is relative to it, and so fits in 32 bits.
        size = tl.minimum(total_bytes - first_byte, 16 * CHUNKS).to(tl.int32)
        sequence_rows = heads * queries
        first_row = first_byte // row_bytes
        first_sequence = first_row // sequence_rows
        column_base = (first_byte - first_row * row_bytes).to(tl.int32)
        row_base = (first_row - first_sequence * sequence_rows).to(tl.int32)
        last_row = row_base + _divide(column_base + size - 1, row_bytes)
        last_sequence = first_sequence + _divide(last_row, sequence_rows)

        byte = column_base + tl.arange(0, CHUNKS)[:, None] * 16
        row = _divide(byte, row_bytes)
        row_offset = row * row_bytes - byte
        row += row_base
        inside_bits = tl.zeros_like(byte)
        while rows_in_chunk > 0:
            sequence = first_sequence + _divide(row, sequence_rows)
            position = row - _divide(row, queries) * queries
            if DOCUMENTS:
                first, end = _find_documents(
                    lengths, lengths_stride, document_stride, documents, keys,
                    first_sequence, last_sequence, sequence, position,
                )  # fmt: skip
                prefix_end = first
            else:
                real = row <= last_row
                length = _clamp(_read(lengths, sequence * lengths_stride, real), keys)
                first = _clamp(_read(start, sequence * start_stride, real), keys - length)
                first = tl.where(pad_left != 0, keys - length, first)
                end = first + length
                position += _clamp(_read(q_start, sequence * q_start_stride, real), keys)
                prefix_end = first + _clamp(_read(prefix, sequence * prefix_stride, real), length)
            lo = tl.maximum(first, position - left)
            hi = tl.minimum(end, position + right + 1)
            if chunk != 0:
                own = first + _divide(tl.maximum(position - first, 0), chunk) * chunk
                own = tl.where(position < first, first - chunk, own)
                lo = tl.maximum(lo, own - chunk_reach)
                hi = tl.minimum(hi, own + chunk)
            hi = tl.maximum(hi, prefix_end)
            empty = hi <= lo
            lo = tl.where(empty, tl.where(position < keys, position, 0), lo)
            hi = tl.where(empty, lo + rescue, hi)
            before_hi = 1 << _clamp(row_offset + (hi << shift), 16)
            inside_bits |= before_hi - (1 << _clamp(row_offset + (lo << shift), 16))
            row += 1
            row_offset += row_bytes
            rows_in_chunk -= 1
        _store_chunks(
            out + first_byte, size, inside_bits, inside_0, inside_1, outside_0, outside_1, CHUNKS
        )
