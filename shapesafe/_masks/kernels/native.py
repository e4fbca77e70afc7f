"""The span kernel in C++ and CUDA."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime import extension
from ..._runtime.kernel import current_stream
from ..plan import ListedRows, Rows, SpanPlan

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


def _pointer(x: Tensor) -> tuple[int, ...]:
    return (x.data_ptr(), _INTEGER_CODES[x.dtype], *x.stride())


def _columns(rows: Rows | ListedRows) -> tuple[Any, ...]:
    return (*[x if isinstance(x, (int, list)) else _pointer(x) for x in rows],)


def run_cpu(plan: SpanPlan, rows: Rows | ListedRows, out: Tensor) -> None:
    columns = rows if type(rows[0]) is list else _columns(rows)
    extension.module.span_cpu(plan.packed, out.data_ptr(), columns, extension.cpu_threads())


def run_cuda(plan: SpanPlan, rows: Rows | ListedRows, out: Tensor) -> None:
    stream = current_stream(out)
    extension.module.span_cuda(plan.packed, out.data_ptr(), _columns(rows), stream)
