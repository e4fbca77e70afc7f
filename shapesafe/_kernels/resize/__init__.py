"""Registers the resize kernel: linear interpolation on one to three axes, and its gradient.

Each backend is `run(plan, out, source)`, and fills the plan's place in `out`.
"""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.kernel import Kernel, Run
from .plan import plan_resize


def _sample(run: Run, device: torch.device) -> list[Tensor]:
    """Return resizes that grow and shrink, in both memory formats, forward and transposed."""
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


def _known_answer(run: Run, device: torch.device) -> tuple[Tensor, list[Any]]:
    x = torch.tensor([[[0, 4]]], device=device).half()
    out = x.new_zeros(1, 1, 4)
    run(plan_resize(x.shape, x.stride(), x.dtype, out.shape, out.stride(), 0, False, False), out, x)
    return out, [[[0, 1, 3, 4]]]


RESIZE = Kernel(
    "resize", __name__, ("cpu", "cuda", "triton", "torch"), _sample, _known_answer, tolerance=2e-3
)
