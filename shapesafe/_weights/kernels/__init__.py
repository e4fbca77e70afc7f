"""The convert kernel: casts, scales and range-checks many tensors in one pass.

`KERNEL.run(device, jobs, flags)` does every job, and sets `flags[job.slot]` (int32) to 1 where a
job met a finite value that its output cannot hold.
"""

from ..._runtime.kernel import Kernel
from .plan import Job, ReadError, Scale
from .self_check import self_check

KERNEL = Kernel("convert", __name__, self_check)

__all__ = ["KERNEL", "Job", "ReadError", "Scale"]
