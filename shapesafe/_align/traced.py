"""Makes a change in plain PyTorch, for tensors that are traced, transformed or subclassed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._kernels.align.plan import PASSED_OVER, Change
from .._kernels.align.remap import concatenate, fold, remap
from . import refusals
from .planning import is_same


def run(change: Change, tensors: Sequence[Tensor]) -> Tensor:
    if change.op == "fold":
        return fold(tensors[0], change.aligned[0], change.rule)
    parts = []
    for x, shape in zip(tensors, change.aligned, strict=True):
        if shape is not PASSED_OVER and not is_same(tuple(x.shape), shape):
            if x.layout != torch.strided or x.is_quantized:
                raise refusals.not_dense(tuple(x.shape))
            x = remap(x.to(change.dtype), shape, change.rule)
        parts.append(x)
    if change.op == "add":
        return torch.add(parts[0], parts[1])
    # A crop is a view, and the kernel's result never is.
    return parts[0].clone() if change.dim is None else concatenate(parts, change.dim)
