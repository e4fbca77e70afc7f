"""Runs jobs whose outputs are on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..._kernels.convert import CONVERT, Job, native
from ..._runtime.launch import backend_for, launch
from .jobs import batches
from .reading import copy_to_host
from .staging import stage

# Between batches Python sees Ctrl-C and moves the progress bar, and the threads wait for the
# slowest of them.
BATCH_BYTES = 256 << 20
STAGING_BYTES = 8 << 20


def run_on_host(jobs: Iterable[Job], flags: Tensor, advance: Callable[[int], None]) -> None:
    reads_itself = backend_for(CONVERT, flags.device) == "cpu" and native.reads_files()
    for batch, nbytes in batches(jobs, BATCH_BYTES):
        direct: list[Job] = []
        copies: list[Job] = []
        staged: list[Job] = []
        for job in batch:
            if type(job.source) is Tensor and not job.source.is_cpu:
                staged.append(job)
            elif type(job.source) is Tensor or (reads_itself and job.is_compiled):
                direct.append(job)
            else:
                (copies if job.is_copy else staged).append(job)
        if direct:
            launch(CONVERT, flags.device, direct, flags)
        if copies:
            copy_to_host(copies)
        if staged:
            buffer = torch.empty(STAGING_BYTES, dtype=torch.uint8, device="cpu")
            for part, _ in batches(staged, STAGING_BYTES):
                launch(CONVERT, flags.device, stage(part, buffer, buffer), flags)
        advance(nbytes)
