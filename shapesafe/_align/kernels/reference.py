"""The align kernel in plain PyTorch: the reference, and the fallback."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import plain
from ..plan import Plan
from ..torch_private import torch_cat


def run(plan: Plan, out: Tensor, tensors: Sequence[Tensor]) -> None:
    if plan.op == "fold":
        out.copy_(plain.fold(tensors[0], plan.shape, plan.rule))
        return
    parts = [
        plain.remap(tensors[source.operand].detach(), plan.aligned[source.operand], plan.rule)
        for source in plan.sources
    ]
    if plan.op == "add":
        torch.add(parts[0], parts[1], out=out)
    elif plan.dim is None:
        out.copy_(parts[0])
    else:
        torch_cat(parts, plan.dim, out=out)
