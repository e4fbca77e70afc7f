"""Plans the align kernel's work, and the memory of its output. A plan holds no operand."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._runtime.fills import Number, element_bytes
from ..._runtime.symbolic import known, larger
from ..._runtime.tensors import Description, Shape

# The shape of an operand that torch.cat passes over, whatever the others' rank.
PASSED_OVER = (0,)


class AxisRule(NamedTuple):
    """Says how an axis gets its new size."""

    anchor: str
    mode: str  # "constant", "replicate", "reflect", "nearest" or "linear"
    value: Number = 0
    spelling: str = ""  # Of a float value, since 0.0 and -0.0 are one key to a cache.
    align_corners: bool = False


class Change(NamedTuple):
    """Describes an operation and its target shapes, which may be symbolic. It has no strides."""

    op: str  # "copy" (side by side on `dim`, or one alone), "add", or "fold" (a copy's gradient)
    dim: int | None
    rule: AxisRule
    aligned: tuple[Shape, ...]  # The shape that each operand is brought to.
    dtype: torch.dtype
    check: torch.Tensor | None = None  # In a graph: whether the sizes are within the tolerance.


class AlignPlan(NamedTuple):
    """Describes a change of operands that have its dtype, and that a kernel can read directly.

    csrc/align/fields.h reads the fields by their places.
    """

    op: str
    dim: int | None
    rule: AxisRule
    aligned: tuple[Shape, ...]
    dtype: torch.dtype
    device: torch.device
    operands: tuple[Description, ...]
    shape: Shape
    strides: Shape
    prepared: dict[Any, Any]  # Each backend's own form of this plan.

    def writes(self, operand: int) -> bool:
        """Return True if this kernel writes the operand, and not the resize kernel."""
        aligned = self.aligned[operand]
        is_resized = self.rule.mode == "linear" and aligned != self.operands[operand][0]
        return not is_resized and 0 not in aligned

    def fill_bytes(self) -> bytes:
        """Return the bytes of one element of the constant."""
        if self.rule.spelling or self.rule.value:
            return element_bytes(self.dtype, self.rule.value)
        return bytes(self.dtype.itemsize)


def lay_out(change: Change, operands: tuple[Description, ...]) -> AlignPlan:
    """Plan a change. The output is dense, and channels-last where torch's would be."""
    shape = list(next(x for x in change.aligned if not is_passed_over(change.dim, x)))
    if change.dim is not None:
        shape[change.dim] = sum(
            x[change.dim] for x in change.aligned if not is_passed_over(change.dim, x)
        )
    deciding = operands[:1] if change.op == "add" else operands
    channels_last = all(is_channels_last(*operand[:2]) for operand in deciding)
    strides = _dense_strides(shape, memory_order(len(shape), channels_last))
    return AlignPlan(*change[:5], operands[0][3], operands, tuple(shape), strides, {})


def is_passed_over(dim: int | None, aligned: Shape) -> bool:
    """Return True for an empty 1-D operand, which torch.cat skips."""
    return dim is not None and len(aligned) == 1 and known(aligned[0] == 0)


def front_of(anchor: str, gap: Any) -> Any:
    """Return how much of a gap that is not negative lies in front."""
    return gap // 2 if anchor == "center" else gap if anchor == "end" else 0


def memory_order(rank: int, channels_last: bool) -> Shape:
    """Return the axes, from the outermost in memory to the innermost."""
    return (0, *range(2, rank), 1) if channels_last else tuple(range(rank))


def _dense_strides(shape: Sequence[int], order: Shape) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * larger(shape[axis], 1)
    return tuple(strides)


def is_channels_last(shape: Shape, strides: Shape) -> bool:
    """Return True if torch takes these strides for channels-last, and not for contiguous."""
    if len(shape) not in (4, 5) or 0 in shape or strides[1] == 0:
        return False
    floor = strides[1]
    for axis in reversed(memory_order(len(shape), True)):
        if strides[axis] < floor or (axis == 0 and floor == strides[1]):
            return False
        floor = strides[axis] * shape[axis]
    return True
