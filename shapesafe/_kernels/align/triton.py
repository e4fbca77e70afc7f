"""The align kernel in Triton: turns a plan into launches."""

import math
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.tensors import FLOATS
from . import triton_device
from .layout import Axis, Source, period_of, sources_of
from .plan import Plan
from .remap import most_copies, nearest_scale

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Each source adds its own code to the kernel, and its work to every chunk.
_LAUNCH_SOURCES = 4
_CHUNKS = 256  # Of one program: two for each of its 128 threads.

# Every output of a fold takes as many steps as the busiest. Past this, the reference is quicker.
_MOST_FOLD_STEPS = 256

# From here up, indices take 64 bits. A reflection doubles a size, so it is half of int32's range.
WIDE_FROM = 1 << 30


class _Launch(NamedTuple):
    programs: int
    operands: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


def takes(plan: Plan) -> bool:
    if __name__ not in plan.prepared:
        plan.prepared[__name__] = _prepare(plan)
    return plan.prepared[__name__] is not None


def run(plan: Plan, out: Tensor, tensors: Sequence[Tensor]) -> None:
    takes(plan)
    integer = _INTEGERS[plan.dtype.itemsize]
    kernel = triton_device.fold if plan.op == "fold" else triton_device.gather
    for launch in plan.prepared[__name__]:
        inputs = tuple([tensors[i].view(integer) for i in launch.operands])
        kernel[(launch.programs,)](out.view(integer), inputs, *launch.arguments, **launch.constants)


def _prepare(plan: Plan) -> list[_Launch] | None:
    sources, total = sources_of(plan), math.prod(plan.shape)
    if not sources:
        return []
    # Triton has no type as wide as complex128.
    if plan.dtype.itemsize > 8 or (plan.op != "copy" and plan.dtype not in FLOATS):
        return None
    reach = max(total, *(_reach(source) for source in sources))
    number = "" if plan.op == "copy" else str(plan.dtype).removeprefix("torch.")
    constants = {"MODE": plan.rule.mode, "NUMBER": number, "WIDE": reach >= WIDE_FROM}
    constants["CHUNKS"] = _CHUNKS
    if plan.op == "fold":
        axes = sources[0].axes[::-1]
        copies = [_candidates(axis, plan) for axis in axes]
        words = tuple(_axis_words(axis, plan) for axis in axes)
        steps = math.prod(copies)
        if steps > _MOST_FOLD_STEPS or plan.rule.mode == "reflect":
            return None
        arguments = _words(total, steps), words, _words(*copies)
        return [_Launch(-(-total // _CHUNKS), (0,), arguments, constants)]
    groups = range(0, len(sources), _LAUNCH_SOURCES)
    return [_gather(plan, sources[i : i + _LAUNCH_SOURCES], constants) for i in groups]


def _gather(plan: Plan, sources: Sequence[Source], constants: dict[str, Any]) -> _Launch:
    whole = len(sources) == len(sources_of(plan))
    length = sources[-1].begin + sources[-1].length - sources[0].begin
    count = math.prod(plan.shape) // period_of(plan) * length
    # A 16-byte chunk may span two rows, but not three.
    lanes = 16 // plan.dtype.itemsize
    if not whole or any(source.axes[-1].size < lanes - 1 for source in sources):
        lanes = 1
    fill = int.from_bytes(plan.fill_bytes(), sys.byteorder)
    layout = _words(count, length, *_divisor(length), period_of(plan), sources[0].begin)
    spans = tuple(_words(source.begin - sources[0].begin, source.length) for source in sources)
    axes = tuple(tuple(_axis_words(axis, plan) for axis in s.axes[::-1]) for s in sources)
    return _Launch(
        -(-count // (_CHUNKS * lanes)),
        tuple(source.operand for source in sources),
        (layout, _words(fill & 0xFFFFFFFF, fill >> 32), spans, axes),
        {**constants, "LANES": lanes, "WHOLE": whole},
    )


def _axis_words(axis: Axis, plan: Plan) -> tuple[int, ...]:
    old, new = axis.source_size, axis.size
    ratio = nearest_scale(new, old) if plan.op == "fold" else nearest_scale(old, new)
    (scale,) = struct.unpack("i", struct.pack("f", ratio))
    return _words(new, *_divisor(new), old, axis.source_stride, axis.shift, scale)


def _candidates(axis: Axis, plan: Plan) -> int:
    """How many neighbouring inputs a fold looks at on this axis, to be sure of all the copies."""
    if axis.size == axis.source_size:
        return 1
    # A nearest map's search starts a place or two early.
    return most_copies(axis.size, axis.source_size, plan.rule) + (plan.rule.mode == "nearest")


def _reach(source: Source) -> int:
    extent = 1 + sum((axis.source_size - 1) * axis.source_stride for axis in source.axes)
    return max(extent, *(axis.source_size for axis in source.axes))


def _divisor(divisor: int) -> tuple[int, int]:
    """The multiplier and the shift that divide a 31-bit number."""
    shift = (divisor - 1).bit_length()
    return (((1 << shift) - divisor) << 32) // divisor + 1, shift


def _words(*values: int) -> tuple[int, ...]:
    """Integers, each made large and odd.

    Triton compiles anew for an integer that is 1, a multiple of 16, or of another width, and
    `do_not_specialize` does not reach into tuples. It finds nothing to specialise in these.
    """
    return tuple((value + triton_device.WORD_BIAS.value) << 1 | 1 for value in values)
