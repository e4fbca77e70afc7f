"""Makes a change in plain PyTorch, for tensors that are traced, transformed or subclassed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._kernels.align.plan import Change, is_passed_over
from .._kernels.align.remap import concatenate, fold, remap
from .._kernels.resize.reference import resized, transposed
from .._runtime.symbolic import changed_axes, failing_unless, graph_may_drop_assertions
from . import refusals


def run(change: Change, tensors: Sequence[Tensor]) -> Tensor:
    rule = change.rule
    if change.op == "fold":
        if rule.mode != "linear":
            return fold(tensors[0], change.aligned[0], rule)
        return transposed(tensors[0], change.aligned[0], rule.align_corners).to(change.dtype)
    parts, check = [], change.check if graph_may_drop_assertions() else None
    for x, shape in zip(tensors, change.aligned, strict=True):
        if not is_passed_over(change.dim, shape) and changed_axes(x.shape, shape):
            if x.layout != torch.strided or x.is_quantized:
                raise refusals.not_dense(tuple(x.shape))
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
