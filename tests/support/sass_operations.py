"""What each sm_90 instruction computes, as `operation(machine, flags, *operands)`.

NVIDIA lists these instructions, but does not define them. What shows that they are right here is
that whole kernels give the reference's bits.
"""

import functools
import operator
import re

import numpy as np
import torch

WORD = 0xFFFFFFFF
OPERATIONS = {}

_COMPARE = {name.upper(): getattr(operator, name) for name in ("lt", "le", "eq", "ne", "ge", "gt")}
_SIZES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


def operation(*names):
    return lambda function: OPERATIONS.update(dict.fromkeys(names, function))


def _integer(m, flags, operand):
    values = m.read(operand) & WORD
    return values if "U32" in flags else values.astype(np.int32).astype(np.int64)


def _pair(m, operand):
    return m.read(operand) + (m.read(operand, 1) << 32)


def _write_pair(m, register, values):
    m.write(register, values)
    m.write(register, values >> 32, 1)


def _split(m, operands):
    """The predicates that carry out, the other operands, and the sum of those that carry in."""
    is_predicate = [bool(re.match(r"!?U?P[\dT]", x)) for x in operands]
    first = is_predicate.index(False)
    rest = [x for x, is_one in zip(operands, is_predicate, strict=True) if not is_one]
    return operands[:first], rest, sum(m.test(x) * 1 for x in operands[first + len(rest) :])


def _write_sum(m, register, carries, total):
    m.write(register, total)
    for i, carry in enumerate(carries):
        m.write(carry, total >> 32 > i)


@operation("MOV", "S2R", "S2UR", "R2UR")
def _(m, flags, to, a):
    m.write(to, m.read(a))


@operation("CS2R")
def _(m, flags, to, a):
    _write_pair(m, to, m.read(a))


@operation("IADD3", "VIADD")
def _(m, flags, to, *operands):
    carries, terms, carry = _split(m, operands)
    _write_sum(m, to, carries, sum(map(m.read, terms)) + carry)


@operation("IMAD")
def _(m, flags, to, *operands):
    carries, (a, b, c), carry = _split(m, operands)
    product = _integer(m, flags, a) * _integer(m, flags, b)
    if not {"WIDE", "HI"} & {*flags}:
        return m.write(to, product + m.read(c) + carry)
    total = product + _pair(m, c) + carry
    if "WIDE" in flags:
        _write_pair(m, to, total)
    else:
        m.write(to, total >> 32)
    for predicate in carries:
        m.write(predicate, total.view(np.uint64) < product.view(np.uint64))


@operation("LEA")
def _(m, flags, to, *operands):
    carries, (a, b, *high, shift), carry = _split(m, operands)
    plain = a.lstrip("-~")
    value = m.read(plain) | m.read(high[0]) << 32 if high else _integer(m, flags, plain)
    shifted = value << m.read(shift) >> 32 * ("HI" in flags) & WORD
    shifted = shifted if a == plain else (shifted ^ WORD) + (a[0] == "-")
    _write_sum(m, to, carries, shifted + m.read(b) + carry)


@operation("SHF")
def _(m, flags, to, low, shift, high):
    bits = 64 if {"U64", "S64"} & {*flags} else 32
    by = m.read(shift) % bits if "W" in flags else np.minimum(m.read(shift), bits)
    value = m.read(low) | m.read(high) << 32
    if "L" in flags:
        value = value << by
    elif {"S32", "S64"} & {*flags}:
        value = value >> by
    else:
        value = (value.view(np.uint64) >> by.view(np.uint64)).view(np.int64)
    m.write(to, value >> 32 * ("HI" in flags))


@operation("SGXT")
def _(m, flags, to, a, bits):
    value, sign = m.read(a) & (1 << m.read(bits)) - 1, 1 << m.read(bits) >> 1
    m.write(to, value if "U32" in flags else (value ^ sign) - sign)


@operation("IABS")
def _(m, flags, to, a):
    m.write(to, abs(_integer(m, flags, a)))


def _extreme(m, flags, to, values, least):
    value = np.where(m.test(least), np.min(values, 0), np.max(values, 0))
    m.write(to, np.maximum(value, 0) if "RELU" in flags else value)


@operation("VIMNMX", "VIMNMX3")
def _(m, flags, to, *operands):
    _extreme(m, flags, to, [_integer(m, flags, x) for x in operands[:-1]], operands[-1])


@operation("VIADDMNMX")
def _(m, flags, to, a, b, c, least):
    total = (m.read(a) + m.read(b)).astype(np.uint32 if "U32" in flags else np.int32)
    _extreme(m, flags, to, [total, _integer(m, flags, c)], least)


def _look_up(table, a, b, c):
    rows = [i for i in range(8) if int(table, 16) >> i & 1]
    terms = ((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in rows)
    return functools.reduce(operator.or_, terms, a ^ a)


@operation("LOP3")
def _(m, flags, *operands):
    *predicates, to, a, b, c, table, _ = operands
    value = _look_up(table, *map(m.read, (a, b, c))) & WORD
    m.write(to, value)
    for predicate in predicates:
        m.write(predicate, value != 0)


@operation("PLOP3")
def _(m, flags, to, unused, a, b, c, table, unused_table):
    m.write(to, _look_up(table, *map(m.test, (a, b, c))))


@operation("P2R")
def _(m, flags, to, all_predicates, a, mask):
    bits = sum(m.test(f"P{i}") << i for i in range(7))
    m.write(to, m.read(a) & ~m.read(mask) | bits & m.read(mask))


@operation("PRMT")
def _(m, flags, to, a, selector, b):
    pool, value = m.read(a) | m.read(b) << 32, 0
    for i in range(4):
        choice = m.read(selector) >> 4 * i
        byte = pool >> 8 * (choice & 7) & 255
        value = value | np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * i
    m.write(to, value)


@operation("SEL")
def _(m, flags, to, a, b, predicate):
    m.write(to, np.where(m.test(predicate), m.read(a), m.read(b)))


def _set_predicate(m, flags, to, result, other):
    m.write(
        to,
        result | m.test(other)
        if "OR" in flags
        else result ^ m.test(other)
        if "XOR" in flags
        else result & m.test(other),
    )


@operation("ISETP")
def _(m, flags, to, unused, a, b, other, low_words=None):
    a, b = _integer(m, flags, a), _integer(m, flags, b)
    result = _COMPARE[flags[0]](a, b)
    _set_predicate(
        m, flags, to, np.where(a == b, m.test(low_words), result) if low_words else result, other
    )


def _float(m, operand):
    if re.match(r"[-+]?(\d|INF|QNAN)", operand):
        return np.full(m.lanes, float(operand.replace("Q", "")), np.float32)
    values = m.read(operand.strip("-|")).astype(np.uint32).view(np.float32)
    values = abs(values) if "|" in operand else values
    return -values if operand[0] == "-" else values


def _write_float(m, to, values):
    m.write(to, values.astype(np.float32).view(np.uint32))


def _pack(flags, high, low):
    dtype = torch.bfloat16 if "BF16" in flags else torch.float16
    if high.dtype == float:  # Torch would round twice.
        high, low = np.float16(high), np.float16(low)
    high, low = (
        torch.from_numpy(x).to(dtype).view(torch.int16).long().numpy() for x in (high, low)
    )
    return high << 16 | low & 0xFFFF


@operation("FADD")
def _(m, flags, to, a, b):
    _write_float(m, to, _float(m, a) + _float(m, b))


@operation("FMUL")
def _(m, flags, to, a, b):
    _write_float(m, to, _float(m, a) * _float(m, b))


@operation("FFMA")
def _(m, flags, to, a, b, c):
    _write_float(m, to, _float(m, a).astype(float) * _float(m, b) + _float(m, c))


@operation("DADD")
def _(m, flags, to, a, b):
    _write_pair(m, to, (_pair(m, a).view(np.float64) + _pair(m, b).view(np.float64)).view(np.int64))


@operation("FSEL")
def _(m, flags, to, a, b, predicate):
    _write_float(m, to, np.where(m.test(predicate), _float(m, a), _float(m, b)))


@operation("FSETP")
def _(m, flags, to, unused, a, b, other):
    a, b, test = _float(m, a), _float(m, b), flags[0]
    unordered = np.isnan(a) | np.isnan(b)
    ordered = test == "NUM" if test in ("NAN", "NUM") else _COMPARE[test[:2]](a, b)
    _set_predicate(m, flags, to, np.where(unordered, test.endswith(("U", "NAN")), ordered), other)


@operation("MUFU")
def _(m, flags, to, a):
    assert flags == ["RCP"]
    _write_float(m, to, 1 / _float(m, a))


@operation("I2F", "I2FP")
def _(m, flags, to, a):
    _write_float(m, to, _pair(m, a) if {"S64", "U64"} & {*flags} else _integer(m, flags, a))


@operation("F2I")
def _(m, flags, to, a):
    assert "TRUNC" in flags
    if {"S64", "U64"} & {*flags}:
        return _write_pair(m, to, _float(m, a).astype(np.uint64).view(np.int64))
    least = 0 if "U32" in flags else -(2**31)
    m.write(
        to, np.nan_to_num(_float(m, a).astype(float)).clip(least, least + WORD).astype(np.int64)
    )


@operation("F2FP")
def _(m, flags, to, high, low):
    assert flags[1:] == ["F32", "PACK_AB"]
    m.write(to, _pack(flags, _float(m, high), _float(m, low)))


def _half_pairs(m, operands):
    """Each operand's high and low half. A constant is written as two numbers."""
    for operand in (operands := iter(operands)):
        if "R" not in operand:
            yield np.array([_float(m, operand), _float(m, next(operands))], float)
            continue
        register, _, order = operand.lstrip("-").partition(".")
        words = [m.read(register) >> 16 * int(half[1]) for half in (order or "H1_H0").split("_")]
        values = np.array(words).astype(np.uint16).view(np.float16).astype(float)
        yield -values if operand[0] == "-" else values


@operation("HADD2", "HFMA2")
def _(m, flags, to, *operands):
    assert {*flags} <= {"F32", "MMA"}
    *factors, term = _half_pairs(m, operands)
    high, low = np.prod(factors, 0) + term
    if "F32" in flags:
        return _write_float(m, to, low)
    m.write(to, _pack(flags, high, low))


@operation("LDC", "LDG", "LDS")
def _(m, flags, to, address):
    size = next((_SIZES[x] for x in flags if x in _SIZES), 4)
    memory, offsets = m.places(address, size)
    sign = 1 << 8 * size - 1 if {"S8", "S16"} & {*flags} else 0
    for word in range(-(-size // 4)):
        m.write(to, (m.gather(memory, offsets + 4 * word, min(size, 4)) ^ sign) - sign, word)


@operation("STG", "STS")
def _(m, flags, address, a):
    size = next((_SIZES[x] for x in flags if x in _SIZES), 4)
    memory, offsets = m.places(address, size)
    for word in range(-(-size // 4)):
        m.scatter(memory, offsets + 4 * word, min(size, 4), m.read(a, word))


def _matrix_rows(m, flags, address):
    """Thread 8i + r names row r of matrix i, and thread t holds word t % 4 of row t / 4."""
    assert "M88" in flags
    memory, rows = m.places(address, 16)
    by_lane = np.zeros(m.lanes, np.int64)
    by_lane[m.active] = rows
    for i in range(int(flags[-1]) if flags[-1] in "24" else 1):
        offsets = by_lane[m.lane // 32 * 32 + 8 * i + m.lane % 32 // 4] + m.lane % 4 * 4
        yield i, memory, offsets[m.active]


@operation("STSM")
def _(m, flags, address, a):
    for word, memory, offsets in _matrix_rows(m, flags, address):
        m.scatter(memory, offsets, 4, m.read(a, word))


@operation("SHFL")
def _(m, flags, unused, to, a, lane, clamp):
    assert (flags, clamp) == (["BFLY"], "0x1f")
    m.write(to, m.read(a)[m.lane ^ m.read(lane)])


@operation("REDUX")
def _(m, flags, to, a):
    reduce = {"MAX": np.max, "SUM": np.sum}[flags[0]]
    m.write(to, reduce(_integer(m, flags, a).reshape(-1, 32), 1).repeat(32))
