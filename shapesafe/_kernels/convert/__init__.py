"""The convert kernel: casts, scales and range-checks many tensors in one pass.

Each backend is `run(jobs, flags)`. It does every job, and sets `flags[job.slot]` (int32) to 1 where
a job met a finite value that its output cannot hold.
"""

from ..._runtime.kernel import Kernel
from .plan import Job, ReadError, Scale
from .sample import sample

CONVERT = Kernel("convert", __name__, ("cpu", "cuda", "triton", "torch"), sample, tolerance=0)

__all__ = ["CONVERT", "Job", "ReadError", "Scale"]
