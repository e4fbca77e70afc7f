"""The align kernel in plain PyTorch: the reference, and the fallback."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .plan import Plan
from .remap import fold, remap


def run(plan: Plan, out: Tensor, tensors: Sequence[Tensor]) -> None:
    if plan.op == "fold":
        out.copy_(fold(tensors[0], plan.shape, plan.rule))
        return
    if plan.op == "add":
        a, b = (remap(x.detach(), plan.shape, plan.rule) for x in tensors)
        torch.add(a, b, out=out)
        return
    begin = 0
    for i, (x, shape) in enumerate(zip(tensors, plan.aligned, strict=True)):
        if 0 in shape:
            continue
        place = out
        if plan.dim is not None:
            place, begin = out.narrow(plan.dim, begin, shape[plan.dim]), begin + shape[plan.dim]
        if plan.writes(i):
            place.copy_(remap(x.detach(), shape, plan.rule))
