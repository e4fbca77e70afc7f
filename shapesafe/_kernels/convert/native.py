"""Hands a convert plan to the extension's C++ or CUDA kernel."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._runtime import extension
from ..._runtime.tensors import current_stream
from .plan import BYTES, COPY, FILE, FORMATS, RARE_CAST, SAME_DEVICE, ConvertPlan, ReadError

_NO_SCALE = (0, 0, 0, 0, 0)


def advise_outputs(tensors: Sequence[Tensor]) -> None:
    """Ask for huge pages under new CPU tensors that are about to be filled, by any backend."""
    if extension.module is not None:
        extension.module.convert_advise([(x.data_ptr(), x.nbytes) for x in tensors])


def takes(plan: ConvertPlan) -> bool:
    reads_it = plan.location == FILE and extension.module.convert_reads_files
    return plan.work != RARE_CAST and (plan.location == SAME_DEVICE or reads_it)


def run_cpu(plan: ConvertPlan, flags: Tensor) -> None:
    threads = extension.cpu_threads()
    failed, code = extension.module.convert_cpu(_table(plan), flags.data_ptr(), threads)
    if failed >= 0:
        raise ReadError(plan.jobs[failed].tag, code)


def run_cuda(plan: ConvertPlan, flags: Tensor) -> None:
    extension.module.convert_cuda(_table(plan), flags.data_ptr(), current_stream(flags))


def _table(plan: ConvertPlan) -> list[int]:
    """Return the fields of geometry.h's `Job` for each job, end to end."""
    table: list[int] = []
    for job in plan.jobs:
        source: Any = job.source
        to, scale = job.out.dtype, job.scale
        if plan.location == FILE:
            table += source.fileno(), job.offset
        else:
            table += -1, source.data_ptr() + job.offset
        table.append(job.out.data_ptr() + job.start * to.itemsize)
        if plan.work == COPY:
            table += job.length * to.itemsize, BYTES, BYTES, job.tag
        else:
            table += job.length, FORMATS[job.dtype], FORMATS[to], job.tag
        table += _NO_SCALE if scale is None else (scale.values.data_ptr(), job.first, *scale[1:])
    return table
