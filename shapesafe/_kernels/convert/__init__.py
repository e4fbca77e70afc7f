"""Registers the convert kernel, which casts, scales and range-checks many tensors in one pass.

Each backend is `run(plan, flags)`. It does every job, and sets `flags[job.tag]` (int32) to 1 where
a job met a finite value that its output cannot hold.
"""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.kernel import Kernel, Run
from .plan import BlockScale, Job, plans_for


def _sample(run: Run, device: torch.device) -> list[Tensor]:
    """Return the outputs and flags of a copy, an overflowing cast and a scaled cast, as bytes."""
    length = 2048 + 37  # Past one Triton block, with a tail that is no whole chunk.
    noise = (torch.arange(4 * length, device="cpu") * 167 % 256).to(device, torch.uint8)
    grid = torch.arange(1, 41, dtype=torch.float32, device="cpu").to(device) / 7
    casts = [
        # Finite, so that Triton, which is given no copies to do, gets the same bits by a cast.
        (noise % 120, torch.float8_e5m2, torch.float8_e5m2, None),
        (noise, torch.float32, torch.float16, None),
        (noise, torch.float8_e4m3fn, torch.bfloat16, BlockScale(grid, 120, 2, 32)),
    ]
    jobs = [
        Job(source, 0, dtype, torch.zeros(length, dtype=to, device=device), 0, length, tag, scale)
        for tag, (source, dtype, to, scale) in enumerate(casts)
    ]
    flags = torch.zeros(len(jobs), dtype=torch.int32, device=device)
    for plan in plans_for(jobs):
        run(plan, flags)
    return [x.view(torch.uint8) for x in (flags, *(job.out for job in jobs))]


def _known_answer(run: Run, device: torch.device) -> tuple[Tensor, list[Any]]:
    """Return a tiny cast to float16, and its right values."""
    # Float16 holds only even numbers past 2048, and a tie goes to the multiple of four.
    source = torch.tensor([-1.5, 2049, 2051], dtype=torch.float32, device=device)
    out = torch.zeros(3, dtype=torch.float16, device=device)
    for plan in plans_for([Job(source, 0, source.dtype, out, 0, 3, 0)]):
        run(plan, torch.zeros(1, dtype=torch.int32, device=device))
    return out, [-1.5, 2048, 2052]


CONVERT = Kernel(
    "convert", __name__, ("cpu", "cuda", "triton", "torch"), _sample, _known_answer, tolerance=0
)
