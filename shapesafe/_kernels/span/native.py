"""Hands a span plan and its rows to the extension's C++ or CUDA kernel."""

import torch
from torch import Tensor

from ..._runtime import extension
from ..._runtime.tensors import current_stream
from .plan import Rows, SpanPlan, constants_of, fits_kernels

# `Integer` in csrc/span/geometry.h. A uint64 that int64 cannot hold reads as negative, and fails.
INTEGER_CODES = {
    torch.int64: 1,
    torch.uint64: 1,
    torch.int32: 2,
    torch.int16: 3,
    torch.int8: 4,
    torch.uint32: 5,
    torch.uint16: 6,
    torch.uint8: 7,
}

takes = fits_kernels


def run_cpu(plan: SpanPlan, rows: Rows, out: Tensor) -> None:
    constants, threads = constants_of(plan.pattern, plan.values), extension.cpu_threads()
    extension.module.span_cpu(plan, constants, rows, INTEGER_CODES, out, threads)


def run_cuda(plan: SpanPlan, rows: Rows, out: Tensor) -> None:
    constants = constants_of(plan.pattern, plan.values)
    extension.module.span_cuda(plan, constants, rows, INTEGER_CODES, out, current_stream(out))
