"""The span kernel in C++ and CUDA."""

import torch
from torch import Tensor

from ..._runtime import extension
from ..._runtime.kernel import current_stream
from ..plan import Rows, SpanPlan

# `Integer` in csrc/span/geometry.h. A uint64 that int64 cannot hold reads as negative, and fails.
_INTEGER_CODES = {
    torch.int64: 1,
    torch.uint64: 1,
    torch.int32: 2,
    torch.int16: 3,
    torch.int8: 4,
    torch.uint32: 5,
    torch.uint16: 6,
    torch.uint8: 7,
}


def _columns(rows: Rows) -> list[int | tuple[int, ...]]:
    columns: list = [*rows]
    for i, x in enumerate(rows):
        if not isinstance(x, int):
            columns[i] = (x.data_ptr(), _INTEGER_CODES[x.dtype], *x.stride())
    return columns


def run_cpu(plan: SpanPlan, rows: Rows, out: Tensor) -> None:
    extension.module.span_cpu(plan.packed, out.data_ptr(), _columns(rows), extension.cpu_threads())


def run_cuda(plan: SpanPlan, rows: Rows, out: Tensor) -> None:
    stream = current_stream(out.device)
    extension.module.span_cuda(plan.packed, out.data_ptr(), _columns(rows), stream)
