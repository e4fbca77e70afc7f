"""The resize kernel: linear interpolation on one to three axes, and its transpose for gradients.

Each backend is `run(plan, out, source)`, and fills the plan's place in `out`.
"""

import torch
from torch import Tensor

from ..._runtime.kernel import Kernel, Run
from .plan import plan_resize


def _sample(run: Run, device: torch.device) -> list[Tensor]:
    """Growing and shrinking at once, in both memory formats, forward and transposed."""
    results = []
    source = torch.arange(2 * 8 * 5 * 19, device=device).remainder(7).half().view(2, 8, 5, 19)
    for memory_format in torch.contiguous_format, torch.channels_last:
        for transposed in False, True:
            x = source.contiguous(memory_format=memory_format)
            out = x.new_zeros(2, 8, 9, 11).contiguous(memory_format=memory_format)
            place = out.shape, out.stride(), 0
            run(plan_resize(x.shape, x.stride(), x.dtype, *place, transposed, False), out, x)
            results.append(out)
    return results


RESIZE = Kernel("resize", __name__, ("cpu", "cuda", "triton", "torch"), _sample, tolerance=2e-3)
