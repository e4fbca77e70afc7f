"""Fills a plan's output: with the align kernel, and with the resize kernel where it is linear."""

from collections.abc import Sequence

from torch import Tensor

from .._kernels.align import ALIGN
from .._kernels.align.plan import Plan
from .._kernels.resize import RESIZE
from .._kernels.resize import plan as resize
from .._runtime.launch import launch
from .._runtime.tensors import new_output, prepare_pages


def write(plan: Plan, tensors: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
    if out is None:
        out = new_output(plan.shape, plan.strides, plan.dtype, plan.device)
    if plan.rule.mode != "linear":
        launch(ALIGN, plan.device, plan, out, tensors)
        return out
    if RESIZE not in plan.prepared:
        plan.prepared[RESIZE] = _plan_resizes(plan)
    resizes = plan.prepared[RESIZE]
    prepare_pages(out)
    if len(resizes) < len(tensors):
        launch(ALIGN, plan.device, plan, out, tensors)
    for operand, each in resizes.items():
        launch(RESIZE, plan.device, each, out, tensors[operand])
    return out


def _plan_resizes(plan: Plan) -> dict[int, resize.Plan]:
    """By operand."""
    resizes, offset = {}, 0
    how = plan.op == "fold", plan.rule.align_corners
    for i, (operand, aligned) in enumerate(zip(plan.operands, plan.aligned, strict=True)):
        if 0 in aligned:
            continue
        if aligned != operand[0]:
            resizes[i] = resize.plan_resize(*operand[:3], aligned, plan.strides, offset, *how)
        if plan.dim is not None:
            offset += aligned[plan.dim] * plan.strides[plan.dim]
    return resizes
