"""The span kernel. Each backend is `run(plan, rows, out)`, and fills `out`, padding included."""

import torch

from ..._runtime.kernel import Kernel, Run
from ..plan import Pattern, Rows, plan_spans


def _self_check(run: Run, reference: Run, device: torch.device) -> bool:
    lengths = torch.tensor([[13, 5], [0, 0], [2, 19]], device=device)
    checks: list[tuple[Pattern, Rows, torch.dtype]] = [
        (
            Pattern(pad_left=True, right=0, chunk=4, left_chunks=1),
            (lengths[:, 0], 0, 0, 0),
            torch.bool,
        ),
        (Pattern(left=6, documents=2), (lengths, 0, 0, 0), torch.float16),
        (Pattern(), (lengths[:, 1], 0, 0, 0), torch.bool),
    ]
    for pattern, rows, dtype in checks:
        plan = plan_spans(((6, 21, 21), 3, 2, 21, pattern, dtype, 0, 1, True), False)
        ours, expected = (torch.zeros(6, 21, 21, dtype=dtype, device=device) for _ in range(2))
        run(plan, rows, ours)
        reference(plan, rows, expected)
        if not torch.equal(ours, expected):
            return False
    return True


KERNEL = Kernel("span", __name__, _self_check)
