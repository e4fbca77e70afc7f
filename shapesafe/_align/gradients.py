"""Computes the gradient of a change, as views and further changes. It needs none of the data."""

from collections.abc import Callable, Sequence

from torch import Tensor

from .._kernels.align.plan import AlignPlan, AxisRule, Change, front_of, is_passed_over
from .._runtime.symbolic import changed_axes, known
from .._runtime.tensors import Shape

Run = Callable[[Change, Sequence[Tensor]], Tensor]


def gradients_of(
    change: Change | AlignPlan,
    shapes: Sequence[Shape],
    needed: Sequence[bool],
    gradient: Tensor,
    run: Run,
) -> list[Tensor | None]:
    """Return the gradient of each operand, given their shapes. `run` makes a change."""
    rule, dim = change.rule, change.dim
    if change.op == "fold":
        return [run(Change("copy", None, rule, (shapes[0],), change.dtype), (gradient,))]
    parts: Sequence[Tensor] = [gradient] * len(shapes)
    if dim is not None:
        parts = gradient.split_with_sizes(
            [0 if is_passed_over(dim, x) else x[dim] for x in change.aligned], dim
        )
    return [
        _undo(part, aligned, shape, rule, run) if need else None
        for part, aligned, shape, need in zip(parts, change.aligned, shapes, needed, strict=True)
    ]


def _undo(gradient: Tensor, aligned: Shape, shape: Shape, rule: AxisRule, run: Run) -> Tensor:
    """Return the gradient of an operand of `shape`, from the gradient of its aligned form."""
    if any(known(size == 0) for size in aligned):
        return gradient.new_zeros(shape)
    if not changed_axes(shape, aligned):
        return gradient
    gaps = [new - old for new, old in zip(aligned, shape, strict=True)]
    only_crops = all(known(gap <= 0) for gap in gaps)
    if rule.mode in ("nearest", "linear") or not (rule.mode == "constant" or only_crops):
        return run(Change("fold", None, rule, (shape,), gradient.dtype), (gradient,))
    if not all(known(gap >= 0) for gap in gaps):
        zeros = AxisRule(rule.anchor, "constant")
        return run(Change("copy", None, zeros, (shape,), gradient.dtype), (gradient,))
    for axis, gap in enumerate(gaps):  # A view.
        if not known(gap == 0):
            gradient = gradient.narrow(axis, front_of(rule.anchor, gap), shape[axis])
    return gradient
