"""Registers the span kernel. Each backend is `run(plan, rows, out)`, and fills all of `out`."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.kernel import Kernel, Run
from .plan import Pattern, Rows, SpanPlan, Values


def _sample(run: Run, device: torch.device) -> list[Tensor]:
    lengths = torch.tensor([[13, 5], [0, 0], [2, 19]], device=device)
    checks = [
        (Pattern(pad_left=True, right=0, chunk=4, left_chunks=1), lengths[:, 0], torch.bool),
        (Pattern(left=6, documents=2), lengths, torch.float16),
        (Pattern(), lengths[:, 1], torch.bool),
    ]
    results = []
    for pattern, given, dtype in checks:
        values = Values(dtype, inside=0, outside=1, rescue=True)
        results.append(torch.zeros(6, 21, 21, dtype=dtype, device=device))
        run(SpanPlan(3, 2, 21, 21, 21, pattern, values), Rows(given), results[-1])
    return results


def _known_answer(run: Run, device: torch.device) -> tuple[Tensor, list[Any]]:
    """Write a causal mask of two tokens and a pad."""
    out = torch.zeros(3, 3, dtype=torch.uint8, device=device)
    plan = SpanPlan(1, 1, 3, 3, 3, Pattern(right=0), Values(out.dtype, 1, 0, rescue=False))
    run(plan, Rows(torch.tensor([2], device=device)), out)
    return out, [[1, 0, 0], [1, 1, 0], [1, 1, 0]]


SPAN = Kernel(
    "span", __name__, ("cpu", "cuda", "triton", "torch"), _sample, _known_answer, tolerance=0
)
