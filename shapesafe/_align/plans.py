"""Makes and caches a plan for each output of a call, and has the kernels write one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._kernels.align import ALIGN
from .._kernels.align.plan import PASSED_OVER, AlignPlan, AxisRule, Change, is_passed_over, lay_out
from .._kernels.resize import RESIZE
from .._kernels.resize.plan import MOST_AXES, ResizePlan, fits_kernels, plan_resize
from .._runtime import extension
from .._runtime.fills import fill_for
from .._runtime.launch import cpu_backend, launch
from .._runtime.symbolic import changed_axes
from .._runtime.tensors import FLOATS, Description, describe, new_output, prepare_pages
from .._runtime.torch_private.tracing import is_tracing
from . import errors
from .options import AlignCall, AlignOptions, Sizes
from .shapes import aligned_shapes, is_zero

# For each output: a plan that a kernel can run now, a change whose operands must be converted or
# traced, or None where there is nothing to change.
Outputs = tuple[AlignPlan | Change | None, ...]

# A plan for more operands than this is not worth its room in the cache.
MOST_OPERANDS = 16
_LINE_BYTES = 64  # A cache line.


def plan_call(
    function: str,
    tensors: Sequence[Tensor],
    dim: int | None,
    like: Tensor | None,
    options: AlignOptions,
) -> Outputs:
    """Plan each output of a call. `cat` and `add` have one, and the others one for each tensor."""
    target = None if like is None else like.shape
    operands = None if is_tracing() else describe(tensors)
    if operands is None:
        return _plan_for_any(function, tensors, dim, target, options)
    if len(operands) > MOST_OPERANDS:
        return _plan_for_kernel(function, operands, dim, target, options)
    return cached(_plan_for_kernel, function, operands, dim, target, options)


@functools.lru_cache(maxsize=256)
def cached(planner: Callable[..., Any], *arguments: Any) -> Any:
    """Return `planner(*arguments)` from the cache. A planner reads nothing but its arguments."""
    return planner(*arguments)


def plan_change(change: Change, operands: tuple[Description, ...]) -> AlignPlan | Change:
    """Return the plan for a change, or the change itself if the operands must be converted."""
    devices = list(dict.fromkeys(device for _, _, _, device, _ in operands))
    if len(devices) > 1:
        raise ValueError(
            f"Expected all tensors to be on the same device, but got {devices[0]} and "
            f"{devices[1]}. Move one of them with .to()."
        )
    if any(dtype != change.dtype or is_lazy for _, _, dtype, _, is_lazy in operands):
        return change
    if change.op == "add" and (
        change.aligned[0] != change.aligned[1] or change.rule.mode == "linear"
    ):
        return change
    return lay_out(change, operands)


def _plan_for_kernel(
    function: str,
    operands: tuple[Description, ...],
    dim: int | None,
    like: Sizes | None,
    options: AlignOptions,
) -> Outputs:
    """Plan a call whose operands a kernel can read."""
    # What follows takes Python 100 µs. csrc/align/planner.cpp does the same for the usual calls
    # in one, and leaves every error to Python.
    if extension.module is not None:
        found = extension.module.align_plan(
            AlignPlan, _rule_for, function, operands, dim, like, options
        )
        if found is not None:
            return found
    shapes, dtypes = [tuple(x[0]) for x in operands], [x[2] for x in operands]
    changes = _changes(function, shapes, dtypes, dim, like, options)
    groups = [operands] if function in ("cat", "add") else [(x,) for x in operands]
    return tuple(c and plan_change(c, group) for c, group in zip(changes, groups, strict=True))


def _plan_for_any(
    function: str,
    tensors: Sequence[Tensor],
    dim: int | None,
    like: Sizes | None,
    options: AlignOptions,
) -> Outputs:
    """Return the changes for operands that are traced, subclassed, or not tensors at all."""
    for i, x in enumerate(tensors):
        if not isinstance(x, Tensor):
            if function == "cat":
                return (None,)  # torch.cat has its own error for this.
            fix = " Unpack the list with *." if isinstance(x, (list, tuple)) else ""
            raise TypeError(
                f"{function}() takes tensors, but argument {i} is a {type(x).__name__}.{fix}"
            )
    if function in ("cat", "add") and any(x.is_nested for x in tensors):
        return (None,)
    shapes, dtypes = [tuple(x.shape) for x in tensors], [x.dtype for x in tensors]
    return _changes(function, shapes, dtypes, dim, like, options)


def _changes(
    function: str,
    shapes: list[Sizes],
    dtypes: list[torch.dtype],
    dim: int | None,
    like: Sizes | None,
    options: AlignOptions,
) -> tuple[Change | None, ...]:
    like = None if like is None else tuple(like)
    if dim is None:
        aligned, check = aligned_shapes(AlignCall(function, tuple(shapes), None, like, options, []))
    else:
        places = [i for i, shape in enumerate(shapes) if len(shape) != 1 or not is_zero(shape[0])]
        given = tuple([shapes[i] for i in places])
        if not given or not -len(given[0]) <= dim < len(given[0]) or 0 in [len(x) for x in given]:
            return (None,)  # torch.cat has its own errors for these.
        dim %= len(given[0])
        aligned = [PASSED_OVER] * len(shapes)
        found, check = aligned_shapes(
            AlignCall(function, given, dim, like, options, [], tuple(places))
        )
        for i, shape in zip(places, found, strict=True):
            aligned[i] = shape
    if function in ("cat", "add"):
        op = "add" if function == "add" else "copy"
        return (_change(op, dim, options.rule, shapes, aligned, dtypes, check),)
    return tuple(
        [
            _change("copy", None, options.rule, [old], [new], [dtype], check)
            for old, new, dtype in zip(shapes, aligned, dtypes, strict=True)
        ]
    )


def _change(
    op: str,
    dim: int | None,
    rule: AxisRule,
    shapes: list[Sizes],
    aligned: list[Sizes],
    dtypes: list[torch.dtype],
    check: Tensor | None,
) -> Change | None:
    dtype = dtypes[0]
    for other in dtypes[1:]:
        dtype = dtype if other == dtype else torch.promote_types(dtype, other)
    rule = _rule_for(rule, dtype)
    changes = False
    for i, (old, new, own) in enumerate(zip(shapes, aligned, dtypes, strict=True)):
        if is_passed_over(dim, new):
            continue
        # jit.trace gives sizes as tensors, and no later look at them could tell which are kept.
        pairs = zip(old, new, strict=True)
        aligned[i] = tuple([None if isinstance(n, Tensor) and n is m else m for n, m in pairs])
        axes = changed_axes(old, aligned[i])
        if axes and rule.mode == "linear":
            if own not in FLOATS or dtype not in FLOATS:
                raise errors.not_floats(old, dtype if own in FLOATS else own)
            if len(axes) > MOST_AXES:
                raise errors.too_many_axes(old, axes)
        changes = changes or bool(axes)
    return Change(op, dim, rule, tuple(aligned), dtype, check) if changes else None


def _rule_for(rule: AxisRule, dtype: torch.dtype) -> AxisRule:
    if rule.mode != "constant" or (rule.value == 0 and dtype in FLOATS and not rule.spelling):
        return rule
    return AxisRule(rule.anchor, rule.mode, fill_for(dtype, rule.value), rule.spelling)


def write(plan: AlignPlan, tensors: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
    """Fill a plan's output with the align kernel, and the resize kernel where it is linear."""
    if out is None:
        out = new_output(plan.shape, plan.strides, plan.dtype, plan.device)
    if plan.rule.mode != "linear":
        launch(ALIGN, plan.device, plan, out, tensors)
        return out
    if RESIZE not in plan.prepared:
        resizes = _plan_resizes(plan)
        plan.prepared[RESIZE] = resizes, _neighbour_of(plan, resizes)
    resizes, neighbour = plan.prepared[RESIZE]
    prepare_pages(out)
    if neighbour is not None and cpu_backend(RESIZE):
        resized = 1 - neighbour
        launch(RESIZE, plan.device, resizes[resized], out, tensors[resized], tensors[neighbour])
        return out
    if len(resizes) < len(tensors):
        launch(ALIGN, plan.device, plan, out, tensors)
    for operand, each in resizes.items():
        launch(RESIZE, plan.device, each, out, tensors[operand])
    return out


def _plan_resizes(plan: AlignPlan) -> dict[int, ResizePlan]:
    """Return the resize kernel's plan for each operand that changes its size, by index."""
    resizes, offset = {}, 0
    how = plan.op == "fold", plan.rule.align_corners
    for i, (operand, aligned) in enumerate(zip(plan.operands, plan.aligned, strict=True)):
        if 0 in aligned:
            continue
        if aligned != operand[0]:
            resizes[i] = plan_resize(*operand[:3], aligned, plan.strides, offset, *how)
        if plan.dim is not None:
            offset += aligned[plan.dim] * plan.strides[plan.dim]
    return resizes


def _neighbour_of(plan: AlignPlan, resizes: dict[int, ResizePlan]) -> int | None:
    """Return the operand that the CPU's resize can copy as it goes, or None.

    That is one of two, on the channels of a channels-last output, and itself dense in that format.
    """
    if (len(plan.operands), len(resizes), plan.dim, plan.device.type) != (2, 1, 1, "cpu"):
        return None
    ((resized, resize),) = resizes.items()
    shape, strides, *_ = plan.operands[1 - resized]
    # It gains an eighth where the two share cache lines, and loses as much where they do not.
    if 0 in shape or not any(x[1] * plan.dtype.itemsize % _LINE_BYTES for x in plan.aligned):
        return None
    is_dense = all(
        own * plan.shape[1] == step * shape[1]
        for axis, (own, step) in enumerate(zip(strides, plan.strides, strict=True))
        if axis != 1 and shape[axis] > 1
    )
    has_lanes = resize.lanes.size == plan.aligned[resized][1] > 1 and fits_kernels(resize)
    return 1 - resized if has_lanes and is_dense and strides[1] == plan.strides[1] == 1 else None
