"""Defines the resize kernel in Triton. csrc/resize/threads.h explains its groups and boxes.

Data moves as integers, and no size, rank or alignment is compiled in.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.triton_numbers import Divisor, addresses_of, divide, narrow, widen

# The sizes of a group of planes, but for 1.
MANY_PLANES, FEW_PLANES = tl.constexpr(16), tl.constexpr(2)


class Kept(NamedTuple):
    by: Divisor  # Of the groups along it.
    source_stride: int
    out_stride: int
    members: int
    last: int  # The last group overlaps the one before, so that no member needs a mask.


class Resized(NamedTuple):
    """Describes a resized axis. The map's fields are those of `Map` in csrc/resize/geometry.h."""

    by: Divisor  # Of its size in the output.
    source_stride: int
    out_stride: int
    step: Divisor
    unit: Divisor
    origin: int
    end: int
    outputs: int
    most_taps: int


class Groups(NamedTuple):
    """Numbers the groups of outputs. The axes are the digits of that number, from the lowest."""

    total: Any
    lanes: Kept
    resized: tuple[Resized, ...]
    resized_rank: int
    batch: tuple[Kept, ...]
    batch_rank: int
    members: int  # Zero where a group is a chunk.
    source_stride: int  # From one member to the next.
    out_stride: int


@triton.jit
def _place(number: tl.tensor, source: tl.tensor, out: tl.tensor, axis: Kept) -> tl.tuple:
    number, digit = divide(number, axis.by)
    i = tl.minimum(digit * axis.members, axis.last)
    return number, source + i * axis.source_stride, out + i * axis.out_stride


@triton.jit
def _count_below(at: tl.tensor, axis: Resized) -> tl.tensor:
    below, _ = divide(tl.maximum(at - axis.origin, 0) - axis.step.minus_size - 1, axis.step)
    return tl.minimum(below, axis.outputs)


@triton.jit
def _find_side(i: tl.tensor, axis: Resized, TRANSPOSED: tl.constexpr) -> tl.tuple:
    """Return the first tap, the number of taps, and the position that they are weighed from."""
    unit = -axis.unit.minus_size
    if TRANSPOSED:
        own = i * unit
        first = tl.where(i == 0, 0, _count_below(own - unit + 1, axis))
        count = tl.where(own == axis.end, axis.outputs, _count_below(own + unit, axis)) - first
    else:
        position = tl.minimum(tl.maximum(axis.origin - i * axis.step.minus_size, 0), axis.end)
        first, past = divide(position, axis.unit)
        count, own = 1 + (past != 0).to(i.dtype), position
    return first, count, own


@triton.jit
def _weight(
    tap: tl.tensor, own: tl.tensor, axis: Resized, WIDE: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    if TRANSPOSED:
        at = tl.minimum(tl.maximum(axis.origin - tap * axis.step.minus_size, 0), axis.end)
    else:
        at = -tap * axis.unit.minus_size
    return 1 + tl.abs((at - own).to(WIDE)) * (1 / axis.unit.minus_size.to(WIDE))


@triton.jit
def _sum_boxes(
    data: tl.tensor,
    members: tl.tensor,
    box: tl.tuple,
    axes: tl.tuple,
    NUMBER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Sum each thread's box, in as many steps as the plan's largest. `members` has the shape."""
    origin, firsts, counts, owns = box
    total = widen(tl.zeros_like(members).to(data.dtype.element_ty), NUMBER)
    i = tl.zeros_like(axes[2].most_taps)
    while i < axes[2].most_taps:  # Triton 3.6's interpreter has no `range` of a tensor.
        of_plane = _weight(firsts[2] + i, owns[2], axes[2], total.dtype, TRANSPOSED)
        j = tl.zeros_like(i)
        while j < axes[1].most_taps:
            of_line = of_plane * _weight(firsts[1] + j, owns[1], axes[1], total.dtype, TRANSPOSED)
            line = origin + i * axes[2].source_stride + j * axes[1].source_stride
            length = tl.where((i < counts[2]) & (j < counts[1]), counts[0], 0)
            k = tl.zeros_like(i)
            while k < axes[0].most_taps:
                inside = k < length
                weight = of_line * _weight(firsts[0] + k, owns[0], axes[0], total.dtype, TRANSPOSED)
                offset = tl.where(inside, line + k * axes[0].source_stride, 0)
                if LANES > 1:
                    bits = tl.load(addresses_of(data, offset, LANES))
                    inside, weight = inside[:, None], weight[:, None]
                else:
                    bits = tl.load((data + members + offset).ravel()).reshape(members.shape)
                weight = tl.zeros_like(total) + weight
                total = tl.where(inside, tl.fma(widen(bits, NUMBER), weight, total), total)
                k += 1
            j += 1
        i += 1
    return narrow(total, NUMBER)


@triton.jit
def _write_planes(
    out: tl.tensor,
    data: tl.tensor,
    box: tl.tuple,
    groups: Groups,
    NUMBER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> None:
    member = tl.arange(0, MEMBERS)[:, None] + tl.zeros_like(box[0])
    members = member * groups.source_stride
    sums = _sum_boxes(data, members, box, groups.resized, NUMBER, TRANSPOSED, 1)
    tl.store((out + member * groups.out_stride).ravel(), sums.ravel())


@triton.jit
def resize(
    out: tl.tensor,
    data: tl.tensor,
    offset: tl.tensor,
    groups: Groups,
    NUMBER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(groups.total.dtype) * GROUPS + tl.arange(0, GROUPS)
    number = tl.minimum(number, groups.total - 1)  # Spare threads write what the last one does.
    zeros = tl.zeros_like(number)
    number, source, to = _place(number, zeros, zeros + offset, groups.lanes)
    firsts, counts, owns = (), (), ()
    for a in tl.static_range(3):
        first, count, own = zeros, zeros + 1, zeros
        if a < groups.resized_rank:
            number, i = divide(number, groups.resized[a].by)
            first, count, own = _find_side(i, groups.resized[a], TRANSPOSED)
            source += first * groups.resized[a].source_stride
            to += i * groups.resized[a].out_stride
        firsts, counts, owns = firsts + (first,), counts + (count,), owns + (own,)  # type: ignore[assignment]  # noqa: RUF005
    for a in tl.static_range(len(groups.batch)):
        if a < groups.batch_rank:
            number, source, to = _place(number, source, to, groups.batch[a])
    box = source, firsts, counts, owns
    if groups.members == 0:
        lanes = tl.zeros((GROUPS, LANES), tl.int32)
        chunks = _sum_boxes(data, lanes, box, groups.resized, NUMBER, TRANSPOSED, LANES)
        tl.store(addresses_of(out, to, LANES), chunks)
    elif groups.members == MANY_PLANES:
        _write_planes(out + to, data, box, groups, NUMBER, TRANSPOSED, MANY_PLANES)
    elif groups.members == FEW_PLANES:
        _write_planes(out + to, data, box, groups, NUMBER, TRANSPOSED, FEW_PLANES)
    else:
        _write_planes(out + to, data, box, groups, NUMBER, TRANSPOSED, 1)
