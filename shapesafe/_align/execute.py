"""Runs a plan on the kernel, or a change wherever it can run, and gives the result a gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._kernels.align import ALIGN
from .._kernels.align.plan import PASSED_OVER, Change, Plan, Rule, front_of
from .._runtime.backends import forced_backend
from .._runtime.launch import launch
from .._runtime.tensors import Shape, describe, new_output
from .._runtime.torch_private.tracing import is_tracing
from . import traced
from .planning import cached, plan_change
from .target import broadcast_shape


def run(plan: Plan | Change, tensors: Sequence[Tensor]) -> Tensor:
    if not isinstance(plan, Plan):
        return _run_change(plan, tensors)
    for x in tensors:
        if x.requires_grad and torch.is_grad_enabled():
            return _Align.apply(plan, *tensors)
    return write(plan, new_output(plan.shape, plan.strides, plan.dtype, plan.device), tensors)


def write(plan: Plan, out: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    launch(ALIGN, plan.device, plan, out, tensors)
    return out


def _run_change(change: Change, tensors: Sequence[Tensor]) -> Tensor:
    operands = None if is_tracing() else describe(tensors)
    if operands is None:
        return traced.run(change, tensors)
    plan = cached(plan_change, change, operands)
    return run(plan, tensors) if isinstance(plan, Plan) else run(*_converted(change, tensors))


def _converted(change: Change, tensors: Sequence[Tensor]) -> tuple[Change, list[Tensor]]:
    """The same change, of operands that a kernel can read as they are."""
    tensors = [x.resolve_conj().resolve_neg().to(change.dtype) for x in tensors]
    if change.op != "add":
        return change, tensors
    full = broadcast_shape(*change.aligned)
    expanded = []
    for x, aligned in zip(tensors, change.aligned, strict=True):
        expanded.append(x.expand([-1 if n == m else m for n, m in zip(aligned, full, strict=True)]))
    return change._replace(aligned=(full, full)), expanded


class _Align(torch.autograd.Function):
    """The maps are linear, so backward needs the plan alone, and saves no tensor."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, *tensors: Tensor) -> Tensor:
        # Backward may run on another thread, or after the caller's `use_backend` has ended.
        ctx.plan, ctx.backend = plan, forced_backend.get()
        return write(plan, new_output(plan.shape, plan.strides, plan.dtype, plan.device), tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        token = forced_backend.set(ctx.backend)
        try:
            return None, *_gradients(ctx.plan, gradient, ctx.needs_input_grad[1:])
        finally:
            forced_backend.reset(token)


def _gradients(plan: Plan, gradient: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    if plan.op == "fold":
        return [_bring("copy", gradient, plan.operands[0][0], plan.rule)]
    gradients: list[Tensor | None] = []
    begin = 0
    for (shape, *_), aligned, need in zip(plan.operands, plan.aligned, needed, strict=True):
        length = 0 if plan.dim is None or aligned == PASSED_OVER else aligned[plan.dim]
        if not need:
            gradients.append(None)
        elif 0 in aligned:
            gradients.append(gradient.new_zeros(shape))
        else:
            part = gradient if plan.dim is None else gradient.narrow(plan.dim, begin, length)
            gradients.append(_undo(part, aligned, shape, plan.rule))
        begin += length
    return gradients


def _undo(gradient: Tensor, aligned: Shape, shape: Shape, rule: Rule) -> Tensor:
    """The gradient of an operand of `shape`, from that of its aligned form."""
    if aligned == shape:
        return gradient
    gaps = [new - old for new, old in zip(aligned, shape, strict=True)]
    if rule.mode == "nearest" or (rule.mode != "constant" and max(gaps) > 0):
        return _bring("fold", gradient, shape, rule)
    if min(gaps) >= 0:
        for axis, gap in enumerate(gaps):  # A view.
            if gap:
                gradient = gradient.narrow(axis, front_of(rule.anchor, gap), shape[axis])
        return gradient
    return _bring("copy", gradient, shape, Rule(rule.anchor, "constant"))


def _bring(op: str, x: Tensor, shape: Shape, rule: Rule) -> Tensor:
    return _run_change(Change(op, None, rule, (shape,), x.dtype), (x,))
