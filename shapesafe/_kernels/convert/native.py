"""The convert kernel's C++ and CUDA backends."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..._runtime import extension
from ..._runtime.tensors import current_stream
from . import reference
from .plan import BYTES, FORMATS, Job, ReadError

_NO_SCALE = (0, 0, 0, 0, 0)


def reads_files() -> bool:
    """Whether `run_cpu` takes a file as a job's source."""
    return extension.module is not None and extension.module.convert_reads_files


def advise_outputs(tensors: Sequence[Tensor]) -> None:
    """Ask for huge pages under new CPU tensors that are about to be filled."""
    if extension.module is not None:
        extension.module.convert_advise([(x.data_ptr(), x.nbytes) for x in tensors])


def takes(jobs: Sequence[Job]) -> bool:
    return True


def run_cpu(jobs: Sequence[Job], flags: Tensor) -> None:
    table, slots, rare = _table(jobs)
    failed, code = extension.module.convert_cpu(table, flags.data_ptr(), extension.cpu_threads())
    if failed >= 0:
        raise ReadError(slots[failed], code)
    reference.run(rare, flags)


def run_cuda(jobs: Sequence[Job], flags: Tensor) -> None:
    table, _, rare = _table(jobs)
    extension.module.convert_cuda(table, flags.data_ptr(), current_stream(flags))
    reference.run(rare, flags)


def _table(jobs: Sequence[Job]) -> tuple[list[int], list[int], list[Job]]:
    """The fields of geometry.h's `Job` end to end, each row's slot, and the jobs left out."""
    table: list[int] = []
    slots, rare = [], []
    for job in jobs:
        source, scale, dtype = job.source, job.scale, job.out.dtype
        if scale is None and job.dtype == dtype:
            work = job.count * dtype.itemsize, BYTES, BYTES, job.slot
        elif job.is_compiled:
            work = job.count, FORMATS[job.dtype], FORMATS[dtype], job.slot
        else:
            rare.append(job)
            continue
        # A tensor has no `fileno`; isinstance(source, Tensor) is several times slower on a miss.
        if hasattr(source, "fileno"):
            table += source.fileno(), job.offset
        else:
            table += -1, source.data_ptr() + job.offset
        table.append(job.out.data_ptr() + job.start * dtype.itemsize)
        table += work
        table += _NO_SCALE if scale is None else (scale.values.data_ptr(), job.first, *scale[1:])
        slots.append(job.slot)
    return table, slots, rare
