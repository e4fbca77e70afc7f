"""Hands a resize plan to the extension's C++ or CUDA kernel."""

from torch import Tensor

from ..._runtime import extension
from ..._runtime.tensors import FLOAT_CODES, current_stream
from .plan import ResizePlan, fits_kernels

takes = fits_kernels


def run_cpu(plan: ResizePlan, out: Tensor, source: Tensor, neighbour: Tensor | None = None) -> None:
    """Resize, and also copy any `neighbour`: the other operand of a channels-last concatenation."""
    number, threads = FLOAT_CODES[plan.dtype], extension.cpu_threads()
    extension.module.resize_cpu(plan, number, out, source, neighbour, threads)


def run_cuda(plan: ResizePlan, out: Tensor, source: Tensor) -> None:
    extension.module.resize_cuda(plan, FLOAT_CODES[plan.dtype], out, source, current_stream(out))
