"""The align kernel. Each backend is `run(plan, out, tensors)`, and fills `out`."""

import torch

from ..._runtime.kernel import Kernel, Run
from ..options import Rule
from ..plan import Operand, Plan


def _self_check(run: Run, reference: Run, device: torch.device) -> bool:
    """Each operation once, with a crop and a pad, on odd widths. The sums are of small integers."""
    a, b = (
        torch.arange(2 * 3 * h * w, device=device).remainder(251).half().view(2, 3, h, w)
        for h, w in [(6, 18), (5, 19)]
    )
    checks = [("copy", [a, b], 1, "constant"), ("add", [a, b], None, "replicate")]
    for op, tensors, dim, mode in [*checks, ("fold", [a], None, "nearest")]:
        operands = [Operand(tuple(x.shape), x.stride()) for x in tensors]
        shapes = [(2, 3, 3, 9) if op == "fold" else (2, 3, 5, 19)] * len(tensors)
        plan = Plan(op, operands, shapes, dim, Rule("start", mode, 7), a.dtype, False)
        result, expected = a.new_full(plan.shape, -1), a.new_empty(plan.shape)
        run(plan, result, tensors)
        reference(plan, expected, tensors)
        if not torch.equal(result, expected):
            return False
    return True


KERNEL = Kernel("align", __name__, _self_check)
