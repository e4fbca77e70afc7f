"""The small plan on which a GPU backend must equal the reference before it is used."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._runtime.kernel import Run
from .plan import Job, Scale

# Past one Triton block, with a tail that is no whole chunk.
_COUNT = 2048 + 37


def sample(run: Run, device: torch.device) -> list[Tensor]:
    """The outputs and flags of a copy, a cast that overflows and a scaled cast, as bytes."""
    source = (torch.arange(4 * _COUNT, device="cpu") * 167 % 256).to(device, torch.uint8)
    grid = torch.arange(1, 41, dtype=torch.float32, device="cpu").to(device) / 7
    casts = [
        (torch.uint8, torch.uint8, None),
        (torch.float32, torch.float16, None),
        (torch.float8_e4m3fn, torch.bfloat16, Scale(grid, 120, 2, 32)),
    ]
    jobs = [
        Job(source, 0, dtype, torch.zeros(_COUNT, dtype=to, device=device), 0, _COUNT, slot, scale)
        for slot, (dtype, to, scale) in enumerate(casts)
    ]
    flags = torch.zeros(len(jobs), dtype=torch.int32, device=device)
    run(jobs, flags)
    return [x.view(torch.uint8) for x in (flags, *(job.out for job in jobs))]
