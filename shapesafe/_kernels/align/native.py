"""Hands an align plan and its tensors to the extension's C++ or CUDA kernel."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._runtime import extension
from ..._runtime.tensors import FLOAT_CODES, current_stream
from .plan import AlignPlan


def takes(plan: AlignPlan) -> Any:
    """Return the extension's form of the plan, or None for one that layout.cpp leaves out."""
    module = extension.module
    if module not in plan.prepared:
        number = FLOAT_CODES.get(plan.dtype, -1)
        plan.prepared[module] = module.align_prepare(plan, number, plan.fill_bytes())
    return plan.prepared[module]


def run_cpu(plan: AlignPlan, out: Tensor, tensors: Sequence[Tensor]) -> None:
    extension.module.align_cpu(takes(plan), out, tensors, extension.cpu_threads())


def run_cuda(plan: AlignPlan, out: Tensor, tensors: Sequence[Tensor]) -> None:
    extension.module.align_cuda(takes(plan), out, tensors, current_stream(out))
