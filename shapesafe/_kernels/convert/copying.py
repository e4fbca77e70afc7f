"""Moves jobs' bytes as they are, in Python: for the reference, and into a GPU's pinned buffers."""

import errno
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from .plan import Job, ReadError, aligned, batches

# Below this, waking a thread costs more than the read.
_SHARE_BYTES = 2 << 20


def reader_threads() -> Executor:
    """Return a pool whose threads start on their first read, and end with the `with` block."""
    return ThreadPoolExecutor(torch.get_num_threads(), thread_name_prefix="shapesafe-read")


def copy(jobs: Sequence[Job], threads: Executor) -> None:
    reads = []
    for job in jobs:
        if isinstance(job.source, Tensor):
            job.out_values().view(torch.uint8).copy_(job.source_values().view(torch.uint8))
        else:
            reads.append(job)
    shares = [share for share, _ in batches(reads, _SHARE_BYTES)]
    list(threads.map(_read, shares) if len(shares) > 1 else map(_read, shares))


def gather(jobs: Sequence[Job], buffer: Tensor, mirror: Tensor, threads: Executor) -> list[Job]:
    """Fill the host `buffer`. Returns the same jobs, reading from `mirror`: it, or its copy."""
    copies, gathered = [], []
    position = 0
    for job in jobs:
        nbytes = job.nbytes
        copies.append(Job(job.source, job.offset, torch.uint8, buffer, position, nbytes, job.tag))
        gathered.append(job._replace(source=mirror, offset=position))
        position += aligned(nbytes)
    copy(copies, threads)
    return gathered


def _read(jobs: Sequence[Job]) -> None:
    for job in jobs:
        assert not isinstance(job.source, Tensor) and job.out.is_cpu
        # Not Tensor.numpy(), which would make the weight's storage unresizable for good.
        data = (job.out.data_ptr() + job.start * job.dtype.itemsize, False)
        interface = {"version": 3, "typestr": "|u1", "shape": (job.nbytes,), "data": data}
        memory = np.asarray(SimpleNamespace(__array_interface__=interface)).data
        try:
            done = job.source.read_into(memory, job.offset)
        except OSError as error:
            raise ReadError(job.tag, error.errno or errno.EIO) from error
        if done < job.nbytes:
            raise ReadError(job.tag, 0)
