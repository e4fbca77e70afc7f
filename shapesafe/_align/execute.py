"""Runs a plan on the kernels, or a change wherever it can run, and gives the result a gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._kernels.align.plan import Change, Plan, is_passed_over
from .._runtime.backends import forced_backend
from .._runtime.compiling import graph_keeps_kernel
from .._runtime.symbolic import changed_axes, known
from .._runtime.tensors import FRESH_BYTES, describe
from .._runtime.torch_private.tracing import is_tracing
from . import traced
from .gradients import gradients_of
from .planning import cached, plan_change
from .target import broadcast_shape
from .writing import write


def run(plan: Plan | Change, tensors: Sequence[Tensor]) -> Tensor:
    if not isinstance(plan, Plan):
        return _run_change(plan, tensors)
    for x in tensors:
        if x.requires_grad and torch.is_grad_enabled():
            return _Align.apply(plan, *tensors)
    return write(plan, tensors)


def _run_change(change: Change, tensors: Sequence[Tensor]) -> Tensor:
    operands = None if is_tracing() else describe(tensors)
    if operands is None:
        if not _suits_operator(change, tensors):
            return traced.run(change, tensors)
        from . import compiled

        return compiled.record(change, tensors)
    plan = cached(plan_change, change, operands)
    if isinstance(plan, Plan):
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


def _suits_operator(change: Change, tensors: Sequence[Tensor]) -> bool:
    """The operator neither broadcasts nor passes over an operand."""
    if not torch.compiler.is_dynamo_compiling() or any(
        is_passed_over(change.dim, shape) for shape in change.aligned
    ):
        return False
    if change.op == "add" and (change.rule.mode == "linear" or changed_axes(*change.aligned)):
        return False
    count = change.dtype.itemsize * len(tensors)
    for size in change.aligned[0]:
        count = count * size
    if known(count < FRESH_BYTES) and _inductor_keeps_up(change, tensors):
        return False
    return graph_keeps_kernel(tensors, count)


def _inductor_keeps_up(change: Change, tensors: Sequence[Tensor]) -> bool:
    """Its loops for a known crop, or a constant pad of wide elements, run at memory speed too."""
    mode = change.rule.mode
    pads_well = mode == "constant" and change.dtype.itemsize >= 4
    for x, shape in zip(tensors, change.aligned, strict=True):
        for old, new in zip(x.shape, shape, strict=True):
            if not (known(old >= new) or (pads_well and known(old < new))):
                return False
    return mode not in ("nearest", "linear")


def _add_resized(change: Change, tensors: Sequence[Tensor]) -> Tensor:
    """The sum goes into a resized operand, which is new memory."""
    a, b = (
        x if x.shape == shape else _run_change(change._replace(op="copy", aligned=(shape,)), (x,))
        for x, shape in zip(tensors, change.aligned, strict=True)
    )
    if a.shape != b.shape or a.stride() != b.stride():
        return a + b
    return b.add_(a) if a is tensors[0] else a.add_(b)


class _Align(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *tensors: Tensor) -> Tensor:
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
