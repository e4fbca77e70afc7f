"""The resize kernel in C++ and CUDA."""

from torch import Tensor

from ..._runtime import extension
from ..._runtime.tensors import FLOAT_CODES, current_stream
from .plan import ResizePlan, fits_kernels

takes = fits_kernels


def run_cpu(plan: ResizePlan, out: Tensor, source: Tensor) -> None:
    extension.module.resize_cpu(plan, FLOAT_CODES[plan.dtype], out, source, extension.cpu_threads())


def run_cuda(plan: ResizePlan, out: Tensor, source: Tensor) -> None:
    extension.module.resize_cuda(plan, FLOAT_CODES[plan.dtype], out, source, current_stream(out))
