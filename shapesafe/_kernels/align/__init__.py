"""Registers the align kernel. Each backend is `run(plan, out, tensors)`, and fills `out`."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.kernel import Kernel, Run
from .plan import AxisRule, Change, lay_out


def _sample(run: Run, device: torch.device) -> list[Tensor]:
    """Run each operation once, with a crop and a pad, on odd widths and small integers."""
    a, b = (
        torch.arange(2 * 3 * h * w, device=device).remainder(251).half().view(2, 3, h, w)
        for h, w in [(6, 18), (5, 19)]
    )
    results = []
    checks = [("copy", [a, b], 1, "constant"), ("add", [a, b], None, "replicate")]
    for op, tensors, dim, mode in [*checks, ("fold", [a], None, "nearest")]:
        aligned = ((2, 3, 3, 9) if op == "fold" else (2, 3, 5, 19),) * len(tensors)
        operands = tuple((x.shape, x.stride(), x.dtype, x.device, False) for x in tensors)
        plan = lay_out(Change(op, dim, AxisRule("start", mode, 7), aligned, a.dtype), operands)
        results.append(a.new_full(plan.shape, -1))
        run(plan, results[-1], tensors)
    return results


def _known_answer(run: Run, device: torch.device) -> tuple[Tensor, list[Any]]:
    """Crop one tensor and pad another, side by side."""
    tensors = [torch.tensor([x], device=device).half() for x in ([1, 2, 3, 4], [5, 6])]
    operands = tuple((x.shape, x.stride(), x.dtype, x.device, False) for x in tensors)
    change = Change("copy", 0, AxisRule("start", "replicate"), ((1, 3), (1, 3)), torch.half)
    out = tensors[0].new_zeros(2, 3)
    run(lay_out(change, operands), out, tensors)
    return out, [[1, 2, 3], [5, 6, 6]]


ALIGN = Kernel(
    "align", __name__, ("cpu", "cuda", "triton", "torch"), _sample, _known_answer, tolerance=0
)
