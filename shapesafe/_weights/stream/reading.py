"""Copies bytes from files and tensors into host memory, on several threads."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from ..._kernels.convert import Job, ReadError, native, reference
from ..._runtime.backends import forced_backend
from .jobs import batches

# Below this, starting a thread costs more than the read.
_SHARE_BYTES = 2 << 20


def copy_to_host(jobs: Sequence[Job]) -> None:
    """Do jobs that only copy, into CPU tensors. No thread outlives the call."""
    no_flags = torch.empty(0, dtype=torch.int32, device="cpu")
    if native.reads_files() and forced_backend.get() != "torch":
        native.run_cpu(jobs, no_flags)
        return
    reference.run([job for job in jobs if isinstance(job.source, Tensor)], no_flags)
    reads = [job for job in jobs if not isinstance(job.source, Tensor)]
    shares = [share for share, _ in batches(reads, _SHARE_BYTES)]
    threads = min(torch.get_num_threads(), len(shares))
    if threads <= 1:
        _read(reads)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="shapesafe-read")
    try:
        list(pool.map(_read, shares))
    finally:
        pool.shutdown(cancel_futures=True)


def _read(jobs: Sequence[Job]) -> None:
    for job in jobs:
        assert not isinstance(job.source, Tensor)
        # Not Tensor.numpy(), which would make the weight's storage unresizable for good.
        address = job.out.data_ptr() + job.start * job.dtype.itemsize
        interface = {
            "version": 3,
            "typestr": "|u1",
            "shape": (job.nbytes,),
            "data": (address, False),
        }
        memory = np.asarray(SimpleNamespace(__array_interface__=interface)).data
        try:
            done = job.source.read_into(memory, job.offset)
        except OSError as error:
            raise ReadError(job.slot, error.errno or errno.EIO) from error
        if done < job.nbytes:
            raise ReadError(job.slot, 0)
