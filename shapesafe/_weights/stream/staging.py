"""Gathers the sources of several jobs into one buffer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..._kernels.convert import Job
from .jobs import aligned
from .reading import copy_to_host


def stage(jobs: Sequence[Job], buffer: Tensor, mirror: Tensor) -> list[Job]:
    """Fill the host `buffer`. Returns the same jobs, reading from `mirror`: it, or its copy."""
    copies, staged = [], []
    position = 0
    for job in jobs:
        nbytes = job.nbytes
        if type(job.source) is Tensor and not job.source.is_cpu:
            buffer[position : position + nbytes].copy_(job.source_values().view(torch.uint8))
        else:
            copies.append(
                Job(job.source, job.offset, torch.uint8, buffer, position, nbytes, job.slot)
            )
        staged.append(replace(job, source=mirror, offset=position))
        position += aligned(nbytes)
    copy_to_host(copies)
    return staged
