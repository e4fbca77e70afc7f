"""Defines the align kernel in Triton. Data moves as integers, and no size is compiled in.

Nor is a rank or an alignment. Those are tested as the kernel runs, and since a whole program takes
the same branch, a test costs a thread a few instructions, however many elements it has.

Single elements are loaded and stored through tensors of one axis. Given two, Triton 3.6 and 3.8
share them among threads in different ways, and pass addresses through shared memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.triton_numbers import Divisor, addresses_of, divide, narrow, unsigned, widen

# An axis that is shorter than this has groups of one.
PLANE_GROUP = tl.constexpr(16)


class Axis(NamedTuple):
    by: Divisor  # Of its size in the output.
    source_size: int
    stride: int
    map: Any  # The shift. For nearest the scale, and in a fold the scale and its inverse.


class DeviceOperand(NamedTuple):
    axes: tuple[Axis, ...]  # From the innermost out, then those of size 1, then any past `rank`.
    rank: Any
    has_chunks: int  # Whether each aligned 16 bytes of its output come from an aligned 16.


class Destination(NamedTuple):
    """Says where a source's elements go: from `begin` on, in pieces with a gap after each."""

    elements: int
    begin: int
    piece: Divisor
    gap: int


class Groups(NamedTuple):
    """Groups a fold's outputs that share a box, as csrc/align/fold_threads.h explains."""

    total: int
    by_stride: Divisor  # In the output, of the unchanged axis that groups lie on.
    by_groups: Divisor  # The groups along it.
    size: int
    source_stride: int


@triton.jit
def _map(i: tl.tensor, axis: Axis, MODE: tl.constexpr) -> tl.tensor:
    """Return the source index of output index `i`. It is out of range where the constant goes."""
    last = axis.source_size - 1
    if MODE == "nearest":
        j = tl.minimum((i.to(tl.float32) * axis.map).to(i.dtype), last)
    elif MODE == "replicate":
        j = tl.minimum(tl.maximum(i - axis.map, 0), last)
    elif MODE == "reflect":
        period = tl.maximum(2 * last, 1)
        phase = tl.abs(i - axis.map) % period
        j = tl.minimum(phase, period - phase)
    else:
        j = i - axis.map
    return j


@triton.jit
def _locate(element: tl.tensor, source: DeviceOperand, MODE: tl.constexpr) -> tl.tensor:
    """Return an element's offset in the source, or a negative number for the constant."""
    offset = tl.zeros_like(element)
    for a in tl.static_range(len(source.axes)):
        axis = source.axes[a]
        if a < source.rank:
            element, i = divide(element, axis.by, MAY_BE_ONE=False)
            if axis.by.minus_size == -axis.source_size:
                offset += i * axis.stride
            else:
                i = _map(i, axis, MODE)
                offset += i * axis.stride
                if MODE == "constant":
                    inside = unsigned(i) < unsigned(axis.source_size)
                    offset = tl.where(inside, offset, -1 << offset.dtype.int_bitwidth - 1)
    return offset


@triton.jit
def _read(
    mapped: tl.tensor,
    dense: tl.tensor,
    source: DeviceOperand,
    fill: tl.tuple,
    element: tl.tensor,
    MODE: tl.constexpr,
    NUMBER: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    if MODE == "":
        values = tl.load(addresses_of(dense, element, LANES))
    else:
        offset = _locate(element, source, MODE)
        if MODE == "constant":
            bits = fill[0].to(tl.uint32).to(tl.int64) | fill[1].to(tl.int64) << 32
            inside = offset >= 0 if LANES == 1 else offset[:, None] >= 0
            values = tl.load(
                addresses_of(mapped, offset, LANES), inside, bits.to(mapped.dtype.element_ty)
            )
        else:
            values = tl.load(addresses_of(mapped, offset, LANES))
    if NUMBER != "":
        others = tl.load(addresses_of(dense, element, LANES))
        values = narrow(widen(values, NUMBER) + widen(others, NUMBER), NUMBER)
    return values


@triton.jit
def _place_of(element: tl.tensor, place: Destination) -> tl.tensor:
    return place.begin + element + divide(element, place.piece)[0] * place.gap


@triton.jit
def _write(
    out: tl.tensor,
    mapped: tl.tensor,
    dense: tl.tensor,
    source: DeviceOperand,
    fill: tl.tuple,
    place: Destination,
    start: tl.tensor,
    MODE: tl.constexpr,
    NUMBER: tl.constexpr,
    CHUNKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Write one program's elements: of `mapped`, or with no MODE of `dense`, or their sum."""
    first = start + tl.arange(0, CHUNKS) * LANES
    stores_chunks = (place.begin | place.piece.minus_size | place.gap) & LANES - 1 == 0
    stores_chunks &= start + CHUNKS * LANES <= place.elements
    if stores_chunks & ((source.has_chunks != 0) | (MODE == "")):
        chunks = _read(mapped, dense, source, fill, first, MODE, NUMBER, LANES)
        tl.store(addresses_of(out, _place_of(first, place), LANES), chunks)
    else:
        # Neighbouring threads read neighbours, and trade them if each is to store a chunk.
        element = tl.minimum(start + tl.arange(0, CHUNKS * LANES), place.elements - 1)
        values = _read(mapped, dense, source, fill, element, MODE, NUMBER, 1)
        if stores_chunks:
            tl.store(
                addresses_of(out, _place_of(first, place), LANES), values.reshape(CHUNKS, LANES)
            )
        else:
            exists = tl.arange(0, CHUNKS * LANES) < place.elements - start
            tl.store(out + _place_of(element, place), values, mask=exists)


@triton.jit
def gather(
    out: tl.tensor,
    mapped: tl.tensor,
    dense: tl.tensor,
    source: DeviceOperand,
    fill: tl.tuple,
    mapped_place: Destination,
    dense_place: Destination,
    MODE: tl.constexpr,
    NUMBER: tl.constexpr,
    CHUNKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Read one source through its maps, and one that lies as its part of the output does.

    The first programs copy the one, and the rest the other. With a NUMBER, each adds the two.
    """
    BLOCK: tl.constexpr = CHUNKS * LANES
    start = tl.program_id(0).to(source.rank.dtype) * BLOCK
    if start < mapped_place.elements:
        _write(out, mapped, dense, source, fill, mapped_place, start, MODE, NUMBER, CHUNKS, LANES)
    elif NUMBER == "":
        start -= tl.cdiv(mapped_place.elements, BLOCK) * BLOCK
        _write(out, mapped, dense, source, fill, dense_place, start, "", "", CHUNKS, LANES)


@triton.jit
def _first_copy(i: tl.tensor, axis: Axis, MODE: tl.constexpr) -> tl.tensor:
    """Return the first source position that output `i` of a fold sums. See fold_threads.h."""
    if MODE == "nearest":
        place = i.to(tl.float32)
        guess = (place * axis.map[1] + 0.5).to(i.dtype)
        j = guess + (guess.to(tl.float32) * axis.map[0] < place).to(i.dtype)
    else:
        j = tl.where(i == -axis.by.minus_size, axis.source_size, tl.maximum(i - axis.map, 0))
        j = tl.where(i == 0, 0, j)
    return tl.minimum(j, axis.source_size)


@triton.jit
def _find_box(element: tl.tensor, source: DeviceOperand, MODE: tl.constexpr) -> tl.tuple:
    """Return where an output's copies start, and their count and stride on three axes."""
    origin = tl.zeros_like(element)
    counts = origin + 1, origin + 1, origin + 1
    strides = source.rank * 0, source.rank * 0, source.rank * 0
    for a in tl.static_range(len(source.axes)):
        axis = source.axes[a]
        if a < source.rank:
            element, i = divide(element, axis.by, MAY_BE_ONE=False)
            if axis.by.minus_size != -axis.source_size:
                end = _first_copy(i + 1, axis, MODE)
                i = _first_copy(i, axis, MODE)
                counts = end - i, counts[0], counts[1]
                strides = axis.stride, strides[0], strides[1]
            origin += i * axis.stride
    return origin, counts, strides


@triton.jit
def _sum_boxes(
    data: tl.tensor,
    element: tl.tensor,
    members: tl.tensor,
    source: DeviceOperand,
    MODE: tl.constexpr,
    NUMBER: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Sum each thread's own box, in as many steps as the program's largest takes.

    `members` has the shape of the sums. Without chunks, it holds their offsets from the box.
    """
    origin, counts, strides = _find_box(element, source, MODE)
    copies = counts[0] * counts[1] * counts[2]
    origin = tl.where(copies > 0, origin, 0)  # A thread that is done reads here, and adds nothing.
    total = widen(tl.zeros_like(members).to(data.dtype.element_ty), NUMBER)
    i, j, k = tl.zeros_like(origin), tl.zeros_like(origin), tl.zeros_like(origin)
    steps = tl.max(copies)
    step = tl.zeros_like(steps)
    while step < steps:  # Triton 3.6's interpreter has no `range` of a tensor.
        inside = step < copies
        offset = tl.where(inside, i * strides[2] + j * strides[1] + k * strides[0], 0)
        if LANES > 1:
            bits, inside = tl.load(addresses_of(data, origin + offset, LANES)), inside[:, None]
        else:
            bits = tl.load((data + (origin + members) + offset).ravel()).reshape(members.shape)
        total = tl.where(inside, total + widen(bits, NUMBER), total)
        step += 1
        k += 1
        j, k = tl.where(k == counts[0], j + 1, j), tl.where(k == counts[0], 0, k)
        i, j = tl.where(j == counts[1], i + 1, i), tl.where(j == counts[1], 0, j)
    return narrow(total, NUMBER)


@triton.jit
def _fold_planes(
    out: tl.tensor,
    data: tl.tensor,
    source: DeviceOperand,
    groups: Groups,
    group: tl.tensor,
    MODE: tl.constexpr,
    NUMBER: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> None:
    rest, inner = divide(group, groups.by_stride)
    outer, along = divide(rest, groups.by_groups)
    # The last group overlaps the one before, so that no member needs a mask.
    plane = tl.minimum(along * MEMBERS, groups.size - MEMBERS)
    first = (outer * groups.size + plane) * -groups.by_stride.minus_size + inner
    member = tl.arange(0, MEMBERS)[:, None] + tl.zeros_like(group)
    sums = _sum_boxes(data, first, member * groups.source_stride, source, MODE, NUMBER, 1)
    tl.store((out + (first - member * groups.by_stride.minus_size)).ravel(), sums.ravel())


@triton.jit
def fold(
    out: tl.tensor,
    data: tl.tensor,
    source: DeviceOperand,
    groups: Groups,
    MODE: tl.constexpr,
    NUMBER: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Sum, for each output, the box of inputs that were its copies. A group shares one box."""
    group = tl.program_id(0).to(source.rank.dtype) * GROUPS + tl.arange(0, GROUPS)
    group = tl.minimum(group, groups.total - 1)  # Spare threads write what the last one does.
    if source.has_chunks != 0:
        lanes = tl.zeros((GROUPS, LANES), tl.int32)
        chunks = _sum_boxes(data, group * LANES, lanes, source, MODE, NUMBER, LANES)
        tl.store(addresses_of(out, group * LANES, LANES), chunks)
    elif groups.size >= PLANE_GROUP:
        _fold_planes(out, data, source, groups, group, MODE, NUMBER, PLANE_GROUP)
    else:
        _fold_planes(out, data, source, groups, group, MODE, NUMBER, 1)
