"""Writes each error of the align functions: what was seen, the likely cause, and the fix."""

import operator
from typing import Any

import torch

from .._runtime.errors import ShapeError
from .options import AlignCall, Sizes

_NO_BATCH_AXIS = "An image with no batch axis does this. Add one, with x.unsqueeze(0)."
_OTHER_RATE = (
    "If the scale or the rate differs, as with another stride or hop length, a crop would misalign "
    'them. Resize instead: pass like=<the tensor with the right size>, resize="linear", or '
    '"nearest" for integers.'
)
# A graph's check cannot name the sizes, which are not known until it runs.
IN_GRAPH = (
    "Sizes of tensors must match: shapesafe found a gap that is past the tolerance. Run the model "
    "eagerly to see the sizes and the cause."
)


def different_rank(call: AlignCall, other: Sizes) -> ShapeError:
    first = call.shapes[0]
    seen = (
        f"Tensors must have same number of dimensions: got {len(first)} and {len(other)}. "
        f"Got {_show(first)} and {'like=' if other is call.like else ''}{_show(other)}."
    )
    cause = "Tensors of different rank are never aligned."
    if call.function in ("align", "fit"):
        cause = "Tensors of different rank are aligned only on axes that are counted from the end."
        fix = "For logits and labels, pass dims=(-2, -1). Or add a missing axis, with unsqueeze."
    elif other is call.like:
        fix = "To use some of its sizes, pass them as size=, with dims=."
    elif abs(len(first) - len(other)) == 1:
        fix = "One of them may have no batch axis, or no channel axis: add it with unsqueeze."
    else:
        fix = "Reshape one of them first."
    return ShapeError(f"{seen}\n{cause}\n{fix}")


def fixed_axis(
    call: AlignCall, a: Sizes, b: Sizes, axis: int, dims: tuple[int, ...] | None
) -> ShapeError:
    """Describe a mismatch on an axis that may not change."""
    rank, gap = len(a), abs(a[axis] - b[axis])
    differing = [i for i in range(rank) if i != call.dim and a[i] != b[i]]
    wanted = list(dims or ()) + [i for i in differing if i not in (dims or ())]
    allow = f"dims={wanted[0] if len(wanted) == 1 else tuple(wanted)}"
    if gap > 1 and not call.has_target():
        allow += f", like=<the tensor with the right size> and tolerance={gap}"
    on_time = {call.dim, axis} == {rank - 2, rank - 1}
    if on_time and rank <= 3 and sorted([a[axis], b[axis]]) == [1, 2]:
        cause = (
            "The channels differ, as when mono and stereo audio are concatenated on time. "
            "Mix the stereo down with mean(), or repeat the mono with expand()."
        )
    elif axis == 0 and rank > 1:
        cause = (
            "The batch sizes differ, which is no matter of rounding. Look for a short last batch, "
            "a hard-coded batch size, or a tensor that was not repeated for each sample."
        )
        if rank == 3 and call.dim == 1:
            cause += f" Or these are (C, H, W), and axis 0 holds channels. {_NO_BATCH_AXIS}"
    elif axis == 1 and rank >= 4:
        cause = (
            "The channels differ, which is no matter of rounding. Check the layers' widths, and "
            "that dim is the right axis. For a (B, H, W, C) layout, name the axes."
        )
    elif dims is None:
        cause = "The layout is not evident here, so no axis changes unless you name it."
        if rank == 3 and call.dim == 0:
            cause += f" {_NO_BATCH_AXIS}"
    else:
        cause = f"Only axes {dims} may change."
    fix = f"If axis {axis} is meant to be cropped or padded, pass {allow}."
    return ShapeError(f"{_seen(call, a, b, axis)}\n{cause}\n{fix}")


def past_rounding(call: AlignCall, a: Sizes, b: Sizes, axis: int) -> ShapeError:
    """Describe a gap that is too wide to fix with no target."""
    if call.options.tolerance == 0:
        why = "tolerance=0 allows no change.\nLeave it out to fix a gap of 1."
    elif _is_wrong_level(a[axis], b[axis]):
        why = f"Rounding explains a gap of 1. {_wrong_level(a[axis], b[axis])}"
    else:
        gap = abs(a[axis] - b[axis])
        gaps = [abs(n - m) for i, (n, m) in enumerate(zip(a, b, strict=True)) if i != call.dim]
        pairs = zip(a, b, strict=True)
        thirds = [max(n, m) // 3 for i, (n, m) in enumerate(pairs) if i != call.dim]
        is_far = any(map(operator.gt, gaps, thirds))
        far = f", tolerance={max(gaps)}" if is_far else ""
        causes = [
            "If a stride of more than 2 rounded the end, pass like=<the skip>, "
            f'anchor="start", tolerance={max(gaps)}.',
            "If valid convolutions, with no padding, took a border from both sides, pass "
            f"like=<the smaller tensor>{far}, which crops the centre.",
        ]
        # A stride of 4 leaves a gap of up to 3.
        causes.insert(0 if gap > 3 else 2, _OTHER_RATE)
        why = "\n".join([f"Rounding by two explains a gap of 1, not of {gap}.", *causes])
    return ShapeError(f"{_seen(call, a, b, axis)}\n{_if_tokens(call)}{why}")


def past_tolerance(
    call: AlignCall, shape: Sizes, new: list[Any], axis: int, limit: str
) -> ShapeError:
    size, target = shape[axis], new[axis]
    seen = f"{_seen_against(call, shape, target, axis)}, and {limit}."
    if call.options.rule.mode in ("nearest", "linear"):
        return ShapeError(f"{seen}\nTo resize that far, leave tolerance= out.")
    if call.function == "add" and size == 1:
        why = (
            "With a target, add does not broadcast this axis.\nLeave the target out, or expand it."
        )
    elif call.options.tolerance is None and _is_wrong_level(size, target):
        why = f"This is probably a bug. {_wrong_level(size, target)}"
    else:
        why = _probably_a_bug(call, shape, new)
    return ShapeError(f"{seen}\n{_if_tokens(call)}{why}\n{_allowing(shape, new)}")


def uneven_crop(call: AlignCall, shape: Sizes, new: list[Any], axis: int, other: int) -> ShapeError:
    seen = (
        f"{_seen_against(call, shape, new[axis], axis)}, while axis {other} is {shape[other]} "
        f"against {new[other]}. Valid convolutions take about as much from every axis."
    )
    return ShapeError(f"{seen}\n{_probably_a_bug(call, shape, new)}\n{_allowing(shape, new)}")


def _seen_against(call: AlignCall, shape: Sizes, target: Any, axis: int) -> str:
    return (
        f"{_opening(call, shape[axis], target, axis)} Got {_show(shape)}: axis {axis} is "
        f"{shape[axis]} against the target's {target}"
    )


def _probably_a_bug(call: AlignCall, shape: Sizes, new: list[Any]) -> str:
    others = [other for other in (new, *call.shapes) if other is not shape]
    if len(shape) > 3 and any(tuple(other[-2:]) == shape[-2:][::-1] for other in others):
        return "This is probably a bug: the height and the width look swapped."
    return (
        "This is probably a bug, such as a layer that lacks its padding, or inputs of two sizes.\n"
        f"{_OTHER_RATE}"
    )


def _allowing(shape: Sizes, new: list[Any]) -> str:
    gaps = [abs(n - m) for n, m in zip(shape, new, strict=True)]
    return f"If you mean to crop or pad that far, pass tolerance={max(gaps)}, or math.inf."


def empty_operand(call: AlignCall, shape: Sizes) -> ShapeError:
    others = [other for other in call.shapes if other is not shape] or [shape]
    return ShapeError(
        f"{_opening(call, None, None, None)} Got {_show(shape)}"
        f"{'' if others[0] is shape else ' and ' + _show(others[0])}: the first is empty.\n"
        "An empty tensor is never padded into data, and its sizes must match as they are. The "
        "input may be too small for the network's depth, or a slice may have missed.\n"
        "Use a larger input, or leave the empty tensor out."
    )


def unclear_axes(call: AlignCall, option: str) -> ShapeError:
    shape = call.shapes[0]
    last = len(shape) - (2 if call.dim == len(shape) - 1 else 1)
    return ShapeError(
        f"{_opening(call, None, None, None)} Got {_show(shape)} and {option}=, but the layout "
        "does not show which axes that is for.\n"
        f"Name them: dims={last} for one axis, or a tuple such as dims=(-2, -1) for an image."
    )


def not_dense(shape: Sizes) -> TypeError:
    return TypeError(
        f"Only dense tensors can be aligned, but the one of shape {_show(shape)} is sparse or "
        "quantized. Call to_dense() or dequantize() first."
    )


def not_floats(shape: Sizes, dtype: torch.dtype) -> TypeError:
    return TypeError(
        f'resize="linear" takes float16, bfloat16, float32 and float64, but the tensor of shape '
        f'{_show(shape)} would be resized as {dtype}. For labels or a mask, pass resize="nearest". '
        "For an image, convert it first, with .float()."
    )


def too_many_axes(shape: Sizes, axes: list[int]) -> ValueError:
    return ValueError(
        f'resize="linear" changes up to three axes, but the tensor of shape {_show(shape)} would '
        f"change on axes {tuple(axes)}. Resize it in two calls, each with its own dims=."
    )


def _opening(call: AlignCall, a: Any, b: Any, axis: int | None) -> str:
    """Return torch's own words where it has some, since people search for them and catch them."""
    if call.function == "cat":
        return f"Sizes of tensors must match except in dimension {call.dim}."
    if call.function == "add" and axis is not None:
        return (
            f"The size of tensor a ({a}) must match the size of tensor b ({b}) at non-singleton "
            f"dimension {axis}."
        )
    return f"Cannot {call.function} these sizes."


def _seen(call: AlignCall, a: Sizes, b: Sizes, axis: int) -> str:
    opening = _opening(call, a[axis], b[axis], axis)
    seen = f"{opening} Got {_show(a)} and {_show(b)}: axis {axis} is {a[axis]} against {b[axis]}."
    if len(call.shapes) > 2 and b is not call.like:
        places = call.places or range(len(call.shapes))
        numbers = [places[[shape is x for shape in call.shapes].index(True)] for x in (a, b)]
        seen += f" They are tensors {numbers[0]} and {numbers[1]} of the list."
    return seen


def _if_tokens(call: AlignCall) -> str:
    if len(call.shapes[0]) != 3 or call.options.dims is not None:
        return ""
    return (
        "If these are (B, T, C), their feature widths differ: project one with a Linear, and do "
        "not crop. What follows is for (B, C, T).\n"
    )


def _is_wrong_level(a: Any, b: Any) -> bool:
    return min(a, b) > 0 and max(a, b) >= 2 * min(a, b) - 1


def _wrong_level(a: Any, b: Any) -> str:
    factor = (max(a, b) + min(a, b) // 2) // min(a, b)
    resize = 'To resize on purpose, pass like=<the skip>, resize="nearest".'
    return (
        f"A factor of {'two' if factor == 2 else factor} usually means a skip from the wrong "
        f"level, or a missing upsample.\n{resize}"
    )


def _show(shape: Sizes) -> str:
    return f"({', '.join([f'{size}' for size in shape])}{',' if len(shape) == 1 else ''})"
