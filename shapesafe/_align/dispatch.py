"""Decides what computes a result: torch.cat, a kernel, our custom operator, or plain PyTorch.

An `AlignPlan` can go straight to a kernel. A `Change` is what remains where the operands must be
converted first, or are traced.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._kernels.align import ALIGN
from .._kernels.align.plan import AlignPlan, Change, is_passed_over
from .._kernels.align.remap import concatenate, fold, remap
from .._kernels.resize.reference import resized, transposed
from .._runtime import extension
from .._runtime.backends import forced_backend
from .._runtime.launch import cpu_backend
from .._runtime.symbolic import changed_axes, failing_unless, graph_may_drop_assertions, known
from .._runtime.tensors import (
    FREED,
    FRESH_BYTES,
    KERNEL_TYPES,
    describe,
    extent_of,
    graph_keeps_kernel,
    kernel_can_take,
    repays_operator,
)
from .._runtime.torch_private.shortcuts import empty_on_cpu, torch_cat
from .._runtime.torch_private.tracing import function_mode_is_active, is_tracing
from . import errors
from .gradients import gradients_of
from .options import DEFAULTS, AlignOptions
from .plans import MOST_OPERANDS, cached, plan_call, plan_change, write
from .shapes import broadcast_shape

# csrc/align/at_once.cpp reads these by their places.
_SETTINGS = KERNEL_TYPES, MOST_OPERANDS, FREED, empty_on_cpu, torch.is_grad_enabled


def cat_at_once(
    tensors: Sequence[Tensor], dim: int, like: Tensor | None, options: AlignOptions
) -> Tensor | None:
    """Return the result if the sizes agree, or if one native call can plan and write it."""
    if is_compiling() or (module := extension.module) is None:
        return None
    if module.align_sizes_agree(_SETTINGS, tensors, dim, like, options):
        return torch_cat(tensors, dim)
    if is_tracing() or (backend := cpu_backend(ALIGN)) is None:
        return None
    out = module.align_cat_at_once(_SETTINGS, tensors, dim, like, options, extension.cpu_threads())
    backend.launches += out is not None
    return out


def plan_cat(
    tensors: Sequence[Tensor], dim: int, like: Tensor | None, options: AlignOptions
) -> AlignPlan | Change | None:
    """Plan a `cat`. Return None where torch.cat gives the result, or its own error."""
    if not isinstance(tensors, (list, tuple)) or not tensors:
        return None
    if type(dim) is not int:
        if isinstance(dim, (bool, str)) or not hasattr(dim, "__index__"):
            return None
        dim = dim.__index__()
    if len(tensors) > MOST_OPERANDS and _torch_can_decide(tensors, like, options):
        return None
    return plan_call("cat", tensors, dim, like, options)[0]


def _torch_can_decide(
    tensors: Sequence[Tensor], like: Tensor | None, options: AlignOptions
) -> bool:
    """Return True if torch.cat may try a long list first, whose sizes take long to read.

    It may not where its failure would be recorded, or caught by a patched model.
    """
    if is_tracing() or function_mode_is_active():
        return False
    if like is not None and (like.ndim < 2 or not (like is tensors[0] or like is tensors[-1])):
        return False
    return options[1:] == DEFAULTS[1:] and not options.rule.value


def run_cat(
    plan: AlignPlan | Change | None,
    tensors: Sequence[Tensor],
    dim: int,
    like: Tensor | None,
    options: AlignOptions,
    out: Tensor | None,
) -> Tensor:
    """Run the plan of a `cat`, into `out` if that is given."""
    if plan is None:
        try:
            return torch_cat(tensors, dim) if out is None else torch_cat(tensors, dim, out=out)
        except RuntimeError:
            if len(tensors) > MOST_OPERANDS:  # They have not been looked at yet.
                (plan,) = plan_call("cat", tensors, dim, like, options)
            if plan is None:
                raise
    if out is None:
        return run(plan, tensors)
    if kernel_can_take(out, *tensors):
        _check_out(out, tensors)
        if isinstance(plan, AlignPlan) and _can_write_to(out, plan):
            torch.autograd.graph.increment_version(out)
            return write(plan, tensors, out)
    return torch_cat([run(plan, tensors)], dim, out=out)  # It resizes and casts.


def _check_out(out: Tensor, tensors: Sequence[Tensor]) -> None:
    if torch.is_grad_enabled() and any(x.requires_grad for x in (out, *tensors)):
        raise RuntimeError(
            "cat(): functions with out=... arguments don't support automatic differentiation, but "
            "one of the arguments requires grad."
        )
    first, last = _byte_range(out)
    for i, x in enumerate(tensors):
        begin, end = _byte_range(x)
        if x.device == out.device and max(first, begin) < min(last, end):
            raise RuntimeError(
                f"unsupported operation: out= shares memory with tensor {i}, which it would "
                "overwrite while reading it. Pass another out=, or clone() that tensor."
            )


def _byte_range(x: Tensor) -> tuple[int, int]:
    nbytes = extent_of(x.shape, x.stride()) * x.itemsize if x.numel() else 0
    return x.data_ptr(), x.data_ptr() + nbytes


def _can_write_to(out: Tensor, plan: AlignPlan) -> bool:
    return (
        (out.shape, out.stride()) == (plan.shape, plan.strides)
        and (out.dtype, out.device) == (plan.dtype, plan.device)
        and out.data_ptr() % 16 == 0
        and not (out.is_conj() or out.is_neg())
        and (torch.is_inference_mode_enabled() or not out.is_inference())
    )


def run(plan: AlignPlan | Change, tensors: Sequence[Tensor]) -> Tensor:
    """Compute a result, inside an autograd function only if a gradient is needed."""
    if not isinstance(plan, AlignPlan):
        return _run_change(plan, tensors)
    for x in tensors:
        if x.requires_grad and torch.is_grad_enabled():
            return _KernelFunction.apply(plan, *tensors)
    return write(plan, tensors)


def _run_change(change: Change, tensors: Sequence[Tensor]) -> Tensor:
    """Convert the operands until a kernel can take them, or else leave the change to a graph."""
    operands = None if is_tracing() else describe(tensors)
    if operands is None:
        if not (graph_keeps_kernel(tensors) and suits_operator(change, tensors)):
            return _run_in_torch(change, tensors)
        from . import compile_op

        return compile_op.record(change, tensors)
    plan = cached(plan_change, change, operands)
    if isinstance(plan, AlignPlan):
        return run(plan, tensors)
    tensors = [x.resolve_conj().resolve_neg().to(change.dtype) for x in tensors]
    if change.op != "add":
        return _run_change(change, tensors)
    if change.rule.mode == "linear":
        return _add_resized(change, tensors)
    full = broadcast_shape(*change.aligned)
    for i, aligned in enumerate(change.aligned):
        tensors[i] = tensors[i].expand(
            [-1 if n == m else m for n, m in zip(aligned, full, strict=True)]
        )
    return _run_change(change._replace(aligned=(full, full)), tensors)


def suits_operator(change: Change, tensors: Sequence[Tensor]) -> bool:
    """Return True if our custom operator can make this change, and sooner than Inductor's code.

    The operator cannot broadcast, or take empty 1-D inputs.
    """
    if any(is_passed_over(change.dim, shape) for shape in change.aligned):
        return False
    if change.op == "add" and (change.rule.mode == "linear" or changed_axes(*change.aligned)):
        return False
    count = change.dtype.itemsize * len(tensors)
    for size in change.aligned[0]:
        count = count * size
    if known(count < FRESH_BYTES) and _inductor_keeps_up(change, tensors):
        return False
    return repays_operator(count)


def _inductor_keeps_up(change: Change, tensors: Sequence[Tensor]) -> bool:
    """Return True for a known crop or a constant pad, which Inductor runs at memory speed too."""
    mode = change.rule.mode
    pads_well = mode == "constant" and change.dtype.itemsize >= 4
    for x, shape in zip(tensors, change.aligned, strict=True):
        for old, new in zip(x.shape, shape, strict=True):
            if not (known(old >= new) or (pads_well and known(old < new))):
                return False
    return mode not in ("nearest", "linear")


def _add_resized(change: Change, tensors: Sequence[Tensor]) -> Tensor:
    """Resize the operands, and add them into one that is new memory."""
    a, b = (
        x if x.shape == shape else _run_change(change._replace(op="copy", aligned=(shape,)), (x,))
        for x, shape in zip(tensors, change.aligned, strict=True)
    )
    if a.shape != b.shape or a.stride() != b.stride():
        return a + b
    return b.add_(a) if a is tensors[0] else a.add_(b)


class _KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: AlignPlan, *tensors: Tensor) -> Tensor:
        # Backward may run on another thread, or after the caller's `use_backend` has ended.
        ctx.plan, ctx.backend = plan, forced_backend.get()
        return write(plan, tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        shapes = [operand[0] for operand in ctx.plan.operands]
        token = forced_backend.set(ctx.backend)
        try:
            return None, *gradients_of(
                ctx.plan, shapes, ctx.needs_input_grad[1:], gradient, _run_change
            )
        finally:
            forced_backend.reset(token)


def _run_in_torch(change: Change, tensors: Sequence[Tensor]) -> Tensor:
    """Make a change in plain PyTorch, for tensors that are traced, transformed or subclassed."""
    rule = change.rule
    if change.op == "fold":
        if rule.mode != "linear":
            return fold(tensors[0], change.aligned[0], rule)
        return transposed(tensors[0], change.aligned[0], rule.align_corners).to(change.dtype)
    parts, check = [], change.check if graph_may_drop_assertions() else None
    for x, shape in zip(tensors, change.aligned, strict=True):
        if not is_passed_over(change.dim, shape) and changed_axes(x.shape, shape):
            if x.layout != torch.strided or x.is_quantized:
                raise errors.not_dense(tuple(x.shape))
            if rule.mode == "linear":
                x = x if check is None else failing_unless(check, x)
                x = resized(x.to(change.dtype), shape, rule.align_corners).to(change.dtype)
            else:
                x = remap(x.to(change.dtype), shape, rule, check)
        parts.append(x)
    if change.op == "add":
        return torch.add(parts[0], parts[1])
    # A crop is a view, and the kernel's result never is.
    return parts[0].clone() if change.dim is None else concatenate(parts, change.dim)
