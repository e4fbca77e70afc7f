"""Gives Triton kernels their shared arithmetic: floats as integers, addresses and division."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def widen(bits: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    """Return the value, in at least float32, of the bits of a `NUMBER`, such as "bfloat16"."""
    if NUMBER == "bfloat16":
        value = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif NUMBER == "float16":
        value = bits.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = bits.to(tl.float32 if NUMBER == "float32" else tl.float64, bitcast=True)
    return value


@triton.jit
def narrow(value: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    """Return the bits of the nearest `NUMBER`, with ties to even."""
    if NUMBER == "bfloat16" and _IS_INTERPRETED:  # Its own cast truncates.
        wide = value.to(tl.int32, bitcast=True)
        rounded = (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16
        bits = tl.where(value != value, 0x7FC0, rounded).to(tl.int16)
    elif NUMBER == "bfloat16" or NUMBER == "float16":
        bits = value.to(tl.float16 if NUMBER == "float16" else tl.bfloat16).to(
            tl.int16, bitcast=True
        )
    else:
        bits = value.to(tl.int32 if NUMBER == "float32" else tl.int64, bitcast=True)
    return bits


@triton.jit
def unsigned(index: tl.tensor) -> tl.tensor:
    return index.to(tl.uint64 if index.dtype == tl.int64 else tl.uint32)


@triton.jit
def addresses_of(pointer: tl.tensor, offset: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Return the addresses of single elements, or of rows of LANES that start on 16 bytes."""
    if LANES == 1:
        addresses = pointer + offset
    else:
        addresses = tl.multiple_of(pointer + offset[:, None], (16, 16)) + tl.arange(0, LANES)
    return addresses


class Divisor(NamedTuple):
    """Divides by a multiplication and a shift, as csrc/runtime/divisor.h does.

    Its fields are integers on the host, and scalars in a kernel.
    """

    minus_size: Any  # Saves a negation for each remainder.
    magic: Any
    shift: Any


def divisor(size: int, bits: int) -> Divisor:
    """Return the `Divisor` that divides signed integers of this many bits by `size`."""
    if size == 1:  # No multiplier of this width divides by one, so take (n + 1) * (2^bits - 1).
        return Divisor(-1, -1, 0)
    shift = (size - 1).bit_length() - 1
    magic = -(-(1 << bits + shift) // size)
    return Divisor(-size, magic - (1 << bits), shift)


@triton.jit
def divide(dividend: tl.tensor, by: Divisor, MAY_BE_ONE: tl.constexpr = True) -> tl.tuple:
    """Return the quotient and the remainder of a dividend that is not negative.

    Without MAY_BE_ONE it saves an instruction, and only zero may be divided by one.
    """
    n = unsigned(dividend + (by.minus_size == -1).to(dividend.dtype) if MAY_BE_ONE else dividend)
    high = tl.umulhi(n, tl.zeros_like(n) + by.magic.to(n.dtype))
    quotient = (high >> by.shift.to(n.dtype)).to(dividend.dtype)
    return quotient, dividend + quotient * by.minus_size
