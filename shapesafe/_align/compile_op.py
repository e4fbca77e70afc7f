"""Defines the operators that keep the kernels in a graph. Only `torch.compile` imports it.

`change` is what Dynamo records. It falls apart into `kernel`, forward and backward, so the graph
that runs pays for no autograd.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._kernels.align.plan import AlignPlan, AxisRule, Change, lay_out
from .._runtime.fills import Number
from .._runtime.tensors import describe
from .gradients import gradients_of
from .plans import cached, write

_SCHEMA = (
    "(Tensor[] tensors, SymInt[] aligned, str op, int? dim, str anchor, str mode, Scalar value, "
    "bool align_corners) -> Tensor"
)


def record(change: Change, tensors: Sequence[Tensor]) -> Tensor:
    """Put a change into the graph that is being traced."""
    return torch.ops.shapesafe.change.default([x.to(change.dtype) for x in tensors], *_flat(change))


def _flat(change: Change) -> tuple[Any, ...]:
    sizes, rule = [size for shape in change.aligned for size in shape], change.rule
    return sizes, change.op, change.dim, rule.anchor, rule.mode, rule.value, rule.align_corners


def _unflat(
    dtype: torch.dtype,
    rank: int,
    sizes: Sequence[int],
    op: str,
    dim: int | None,
    anchor: str,
    mode: str,
    value: Number,
    align_corners: bool,
) -> Change:
    aligned = tuple(tuple(sizes[i : i + rank]) for i in range(0, len(sizes), rank))
    return Change(
        op, dim, AxisRule(anchor, mode, value, repr(value), align_corners), aligned, dtype
    )


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, change: Change, *tensors: Tensor) -> Tensor:
        ctx.change, ctx.shapes = change, [x.shape for x in tensors]
        return torch.ops.shapesafe.kernel.default(tensors, *_flat(change))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradients_of(
            ctx.change, ctx.shapes, ctx.needs_input_grad[1:], gradient, record
        )


def _change(tensors: Sequence[Tensor], *flat: Any) -> Tensor:
    return _Differentiable.apply(_unflat(tensors[0].dtype, tensors[0].dim(), *flat), *tensors)


def _kernel(tensors: Sequence[Tensor], sizes: list[int], *rest: Any) -> Tensor:
    # The value's spelling keeps 0.0 and -0.0 apart in the cache.
    return write(cached(_plan, describe(tensors), repr(rest[4]), tuple(sizes), *rest), tensors)


def _plan(operands: Any, spelling: str, *flat: Any) -> AlignPlan:
    shape, _, dtype, *_ = operands[0]
    return lay_out(_unflat(dtype, len(shape), *flat), operands)


def _fake_kernel(tensors: Sequence[Tensor], *flat: Any) -> Tensor:
    plan = _plan([(x.shape, x.stride(), x.dtype, x.device, False) for x in tensors], "", *flat)
    return tensors[0].new_empty_strided(plan.shape, plan.strides)


_library = torch.library.Library("shapesafe", "FRAGMENT")
_library.define(f"change{_SCHEMA}")
_library.impl("change", _change, "CompositeImplicitAutograd")
# Inductor may lay the operands out as it likes, channels-last say, and the output follows them.
_library.define(f"kernel{_SCHEMA}", tags=[torch.Tag.flexible_layout])
_library.impl("kernel", _kernel, "CPU")
torch.library.register_fake("shapesafe::kernel", _fake_kernel, lib=_library)
