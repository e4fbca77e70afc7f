"""The resize kernel in C++ and CUDA."""

from torch import Tensor

from ..._runtime import extension
from ..._runtime.tensors import FLOAT_CODES
from .plan import Plan, fits_kernels

takes = fits_kernels


def run_cpu(plan: Plan, out: Tensor, source: Tensor) -> None:
    extension.module.resize_cpu(plan, FLOAT_CODES[plan.dtype], out, source, extension.cpu_threads())
