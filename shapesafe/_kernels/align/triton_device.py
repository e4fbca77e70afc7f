"""The align kernel's Triton code. Data moves as integers, and no size is compiled in."""

import triton
import triton.language as tl

WORD_BIAS = tl.constexpr(1 << 60)

# The places of an axis's words. Axes come innermost first.
SIZE, MAGIC, MAGIC_SHIFT, SOURCE_SIZE, STRIDE, SHIFT, SCALE = map(tl.constexpr, range(7))


@triton.jit
def _read(word: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    return ((word >> 1) - WORD_BIAS).to(tl.int64 if WIDE else tl.int32)


@triton.jit
def _divide(
    dividend: tl.tensor, divisor: tl.tensor, magic: tl.tensor, shift: tl.tensor, WIDE: tl.constexpr
) -> tl.tensor:
    if WIDE:
        quotient = dividend // _read(divisor, True)
    else:
        unsigned = dividend.to(tl.uint32)
        high = tl.umulhi(unsigned, tl.zeros_like(unsigned) + _read(magic, True).to(tl.uint32))
        quotient = ((high + unsigned) >> _read(shift, False).to(tl.uint32)).to(tl.int32)
    return quotient


@triton.jit
def _split(index: tl.tensor, axis: tl.tuple, WIDE: tl.constexpr) -> tl.tuple:
    """The index on the axes outside this one, and on this one."""
    outer = _divide(index, axis[SIZE], axis[MAGIC], axis[MAGIC_SHIFT], WIDE)
    return outer, index - outer * _read(axis[SIZE], WIDE)


@triton.jit
def _nearest(i: tl.tensor, axis: tl.tuple, limit: tl.tensor) -> tl.tensor:
    scale = _read(axis[SCALE], False).to(tl.float32, bitcast=True)
    return tl.minimum((i.to(tl.float32) * scale).to(i.dtype), limit - 1)


@triton.jit
def _map(i: tl.tensor, axis: tl.tuple, MODE: tl.constexpr, WIDE: tl.constexpr) -> tl.tuple:
    """The offset of output index `i` in the source, and whether it lies inside."""
    old = _read(axis[SOURCE_SIZE], WIDE)
    j = i - _read(axis[SHIFT], WIDE)
    if MODE == "nearest":
        j = tl.where(axis[SIZE] == axis[SOURCE_SIZE], i, _nearest(i, axis, old))
    elif MODE == "replicate":
        j = tl.minimum(tl.maximum(j, 0), old - 1)
    elif MODE == "reflect":
        period = tl.maximum(2 * old - 2, 1)
        phase = tl.abs(j) % period
        j = tl.minimum(phase, period - phase)
    return j * _read(axis[STRIDE], WIDE), (j >= 0) & (j < old)


@triton.jit
def _locate(element: tl.tensor, axes: tl.tuple, MODE: tl.constexpr, WIDE: tl.constexpr) -> tl.tuple:
    """An element's column, the offset of its source row, and whether there is such a row."""
    rest, column = _split(element, axes[0], WIDE)
    offset = tl.zeros_like(element)
    inside = offset == 0
    for a in tl.static_range(1, len(axes)):
        rest, i = _split(rest, axes[a], WIDE)
        step, here = _map(i, axes[a], MODE, WIDE)
        offset += step
        inside &= here
    return column, offset, inside


@triton.jit
def _widen(bits: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    if NUMBER == "bfloat16":
        value = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif NUMBER == "float16":
        value = bits.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = bits.to(tl.float32 if NUMBER == "float32" else tl.float64, bitcast=True)
    return value


@triton.jit
def _narrow(value: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    if NUMBER == "bfloat16":  # In integers, since the interpreter's own cast truncates.
        wide = value.to(tl.int32, bitcast=True)
        rounded = (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16
        bits = tl.where(value != value, 0x7FC0, rounded).to(tl.int16)
    elif NUMBER == "float16":
        bits = value.to(tl.float16).to(tl.int16, bitcast=True)
    else:
        bits = value.to(tl.int32 if NUMBER == "float32" else tl.int64, bitcast=True)
    return bits


@triton.jit
def gather(
    out: tl.tensor,
    inputs: tl.tuple,
    layout: tl.tuple,
    fill_words: tl.tuple,
    spans: tl.tuple,
    axes: tl.tuple,
    MODE: tl.constexpr,
    NUMBER: tl.constexpr,
    WIDE: tl.constexpr,
    CHUNKS: tl.constexpr,
    LANES: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """Copies the sources, or with a NUMBER adds them. Only a chunk's two ends are located."""
    count, length = _read(layout[0], WIDE), _read(layout[1], WIDE)
    fill = (_read(fill_words[0], True) | (_read(fill_words[1], True) << 32)).to(
        out.dtype.element_ty
    )
    start = tl.program_id(0).to(count.dtype) * (CHUNKS * LANES)
    lane = tl.arange(0, LANES)[None, :]
    first = start + tl.arange(0, CHUNKS)[:, None] * LANES
    flat = first + lane
    last = tl.minimum(first + (LANES - 1), count - 1)
    head_outer = _divide(first, layout[1], layout[2], layout[3], WIDE)
    tail_outer = _divide(last, layout[1], layout[2], layout[3], WIDE)
    result = tl.zeros((CHUNKS, LANES), out.dtype.element_ty)
    for s in tl.static_range(len(inputs)):
        begin, owned = _read(spans[s][0], WIDE), _read(spans[s][1], WIDE)
        head = first - head_outer * length - begin
        tail = last - tail_outer * length - begin
        has_head, has_tail = (head >= 0) & (head < owned), (tail >= 0) & (tail < owned)
        head_column, head_row, head_inside = _locate(head_outer * owned + head, axes[s], MODE, WIDE)
        tail_column, tail_row, tail_inside = _locate(tail_outer * owned + tail, axes[s], MODE, WIDE)
        in_head = has_head & (head_column + lane < _read(axes[s][0][SIZE], WIDE))
        column = tl.where(in_head, head_column + lane, tail_column - (last - flat))
        mine = (in_head | (has_tail & (column >= 0))) & (flat < count)
        step, inside = _map(column, axes[s][0], MODE, WIDE)
        inside &= tl.where(in_head, head_inside, tail_inside)
        address = inputs[s] + (tl.where(in_head, head_row, tail_row) + step)
        value = tl.load(address, mask=mine & inside, other=fill)
        if NUMBER != "" and s == 1:
            value = _narrow(_widen(result, NUMBER) + _widen(value, NUMBER), NUMBER)
        result = tl.where(mine, value, result)
    if not WHOLE:
        place = head_outer * (_read(layout[4], WIDE) - length) + _read(layout[5], WIDE) + flat
        tl.store(out + place, result, mask=flat < count)
    elif start + CHUNKS * LANES <= count:  # A mask would make every store a scalar one.
        tl.store(out + flat, result)
    else:
        tl.store(out + flat, result, mask=flat < count)


@triton.jit
def fold(
    out: tl.tensor,
    inputs: tl.tuple,
    layout: tl.tuple,
    axes: tl.tuple,
    candidates: tl.tuple,
    MODE: tl.constexpr,
    NUMBER: tl.constexpr,
    WIDE: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Each output looks at a small box of inputs, and sums those that were copies of it."""
    count = _read(layout[0], WIDE)
    flat = tl.program_id(0).to(count.dtype) * CHUNKS + tl.arange(0, CHUNKS)
    total = tl.zeros((CHUNKS,), tl.float64 if NUMBER == "float64" else tl.float32)
    steps = _read(layout[1], True)
    while steps > 0:
        steps -= 1
        box, rest, offset, mine = steps, flat, tl.zeros_like(flat), flat < count
        for a in tl.static_range(len(axes)):
            size, grown = _read(axes[a][SIZE], WIDE), _read(axes[a][SOURCE_SIZE], WIDE)
            shift = _read(axes[a][SHIFT], WIDE)
            rest, i = _split(rest, axes[a], WIDE)
            step = (box % _read(candidates[a], True)).to(flat.dtype)
            box //= _read(candidates[a], True)
            if MODE == "nearest":
                scale = _read(axes[a][SCALE], False).to(tl.float32, bitcast=True)
                guess = (i.to(tl.float32) / scale - 0.5).to(flat.dtype)
                j = tl.where(size == grown, i, guess + step)
                mine &= (size == grown) | (_nearest(j, axes[a], size) == i)
            else:
                j = tl.where(i == 0, 0, i - shift) + step
                mine &= tl.minimum(tl.maximum(j + shift, 0), size - 1) == i
            mine &= (j >= 0) & (j < grown)
            offset += j * _read(axes[a][STRIDE], WIDE)
        total += _widen(tl.load(inputs[0] + offset, mask=mine, other=0), NUMBER)
    tl.store(out + flat, _narrow(total, NUMBER), mask=flat < count)
