"""The span kernel. Each backend is `run(plan, rows, out)`, and fills `out`, padding included."""

import torch
from torch import Tensor

from ..._runtime.kernel import Kernel, Run
from .plan import Pattern, Plan, Rows, Values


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
        run(Plan(3, 2, 21, 21, 21, pattern, values), Rows(given), results[-1])
    return results


SPAN = Kernel("span", __name__, ("cpu", "cuda", "triton", "torch"), _sample, tolerance=0)
