"""Runs a plan on real tensors, and gives it a gradient."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.backends import forced_backend
from .._runtime.eligibility import kernel_can_take
from .._runtime.kernel import new_output
from . import plain
from .kernels import KERNEL, reference
from .options import Rule
from .plan import Operand, Plan, Shape, is_channels_last


def execute(plan: Plan, tensors: Sequence[Tensor]) -> Tensor:
    """`tensors` have the plan's dtype and strides, and are neither conjugate nor negative views."""
    for x in tensors:
        if x.requires_grad and torch.is_grad_enabled():
            return with_gradient(plan, *tensors)
    return _write_new(plan, tensors)


def execute_each(plans: Sequence[Plan | None], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """A tensor with no plan stays as it is."""
    results = list(tensors)
    for i, plan in enumerate(plans):
        if plan is not None:
            results[i] = execute(plan, (results[i],))
    return tuple(results)


def _write_new(plan: Plan, tensors: Sequence[Tensor]) -> Tensor:
    return write(plan, new_output(plan.shape, plan.strides, plan.dtype, tensors[0].device), tensors)


def write(plan: Plan, out: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    if plan.fits_kernel:
        KERNEL.run(out.device, plan, out, tensors)
    elif plan.total:
        reference.run(plan, out, tensors)
    return out


class _Align(torch.autograd.Function):
    """The maps are linear, so backward needs the plan alone, and saves no tensor."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, *tensors: Tensor) -> Tensor:
        # Backward may run on another thread, or after the caller's `use_backend` has ended.
        ctx.plan, ctx.backend = plan, forced_backend.get()
        return _write_new(plan, tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        token = forced_backend.set(ctx.backend)
        try:
            return None, *_gradients(ctx.plan, gradient, ctx.needs_input_grad[1:])
        finally:
            forced_backend.reset(token)


with_gradient = _Align.apply


def _gradients(plan: Plan, gradient: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    if plan.op == "fold":
        return [_apply("copy", gradient, plan.operands[0].shape, plan.rule)]
    gradients: list[Tensor | None] = []
    begin = 0
    for operand, aligned, need in zip(plan.operands, plan.aligned, needed, strict=True):
        length = 0 if plan.dim is None or aligned == (0,) else aligned[plan.dim]
        if not need:
            gradients.append(None)
        elif 0 in aligned:
            gradients.append(gradient.new_zeros(operand.shape))
        else:
            part = gradient if plan.dim is None else gradient.narrow(plan.dim, begin, length)
            gradients.append(_undo(part, aligned, operand.shape, plan.rule))
        begin += length
    return gradients


def _undo(gradient: Tensor, aligned: Shape, shape: Shape, rule: Rule) -> Tensor:
    """The gradient of an operand of `shape`, from that of its aligned form."""
    if aligned == shape:
        return gradient
    gaps = [new - old for new, old in zip(aligned, shape, strict=True)]
    if rule.mode == "nearest" or (rule.mode != "constant" and max(gaps) > 0):
        return _apply("fold", gradient, shape, rule)
    if min(gaps) >= 0:
        for axis, gap in enumerate(gaps):  # A view.
            if gap:
                gradient = gradient.narrow(axis, plain.front_of(rule.anchor, gap), shape[axis])
        return gradient
    return _apply("copy", gradient, shape, Rule(rule.anchor, "constant"))


def _apply(op: str, x: Tensor, shape: Shape, rule: Rule) -> Tensor:
    if not kernel_can_take(x):
        return (plain.fold if op == "fold" else plain.remap)(x, shape, rule)
    x = x.resolve_conj().resolve_neg()
    return execute(_gradient_plan(op, Operand(x.shape, x.stride()), shape, rule, x.dtype), [x])


@functools.lru_cache(maxsize=256)
def _gradient_plan(op: str, operand: Operand, shape: Shape, rule: Rule, dtype: torch.dtype) -> Plan:
    return Plan(op, [operand], [shape], None, rule, dtype, is_channels_last(operand))
