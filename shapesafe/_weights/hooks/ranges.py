"""Finds the byte ranges behind a value that was only viewed, copied, concatenated and stacked."""

import math
from collections.abc import Callable

import torch

from ..checkpoint.contents import Run, overlaps
from ..deferred.history import Ref, Step

# Many short reads would be slower than computing the value.
_FEW_RUNS, _SHORT_RUN, _MOST_RUNS = 256, 64, 1 << 18
_aten = torch.ops.aten
_COPIES = (torch.clone, _aten.clone.default, _aten._unsafe_view.default)

# The runs of a step that reads the checkpoint, or None for any other.
Reads = Callable[[Step], "list[Run] | None"]


class _Computed(Exception):
    """The value is no matter of byte ranges."""


def runs_of(ref: Ref, reads: Reads) -> list[Run] | None:
    """In the order of the value's own elements."""
    try:
        return _runs(ref, reads)
    except (_Computed, RecursionError):
        return None


def _runs(ref: Ref, reads: Reads) -> list[Run]:
    step = ref.record.writes[ref.count - 1][0] if ref.count else None
    made = step.made[0] if step is not None and len(step.made) == 1 else None
    if step is None or made is None or made.dtype != ref.dtype or any(ref.bits):
        raise _Computed
    if made.offset or _stretches(made) != ([0], made.shape.numel()):
        raise _Computed
    whole = reads(step) or _moved(step, made, reads)
    starts, length = _stretches(ref)
    return whole if (starts, length) == _stretches(made) else list(overlaps(whole, starts, length))


def _stretches(ref: Ref) -> tuple[list[int], int]:
    """Where in its storage each unbroken stretch of a view starts, and their length."""
    axes, length = [axis for axis in zip(ref.shape, ref.stride, strict=True) if axis[0] != 1], 1
    while axes and axes[-1][1] == length:
        length *= axes.pop()[0]
    _check_is_worth_it(math.prod(size for size, _ in axes), length)
    starts = [ref.offset]
    for size, step in axes:
        starts = [start + i * step for start in starts for i in range(size)]
    return starts, length


def _check_is_worth_it(count: int, length: int) -> None:
    if not count * length or count > (_FEW_RUNS if length < _SHORT_RUN else _MOST_RUNS):
        raise _Computed


def _moved(step: Step, made: Ref, reads: Reads) -> list[Run]:
    if step.func in _COPIES and isinstance(step.args[0], Ref):
        return _runs(step.args[0], reads)
    if step.func not in (_aten.cat.default, _aten.stack.default):
        raise _Computed
    operands = step.args[0]
    if not all(isinstance(x, Ref) and x.dtype == made.dtype for x in operands):
        raise _Computed
    axis = step.args[1] if len(step.args) > 1 else step.kwargs.get("dim", 0)
    rows = math.prod(made.shape[:axis])
    _check_is_worth_it(rows * len(operands), made.shape.numel() // (rows * len(operands)))
    runs, column, width = [], 0, made.shape.numel() // rows
    for operand in operands:
        own = operand.shape.numel() // rows
        for run in overlaps(_runs(operand, reads), range(0, rows * own, own), own):
            row, at = divmod(run.start, own)
            runs.append(Run(row * width + column + at, *run[1:]))
        column += own
    return sorted(runs, key=lambda run: run.start)
