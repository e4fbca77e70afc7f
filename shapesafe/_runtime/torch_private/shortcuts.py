"""Finds the names that only buy speed, and falls back to the public way to do the same."""

import torch
from torch import Tensor

from .lookup import private

Shape = tuple[int, ...]


def _empty_on_cpu(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _empty_on_current_gpu(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def _raw_stream(gpu: int) -> int:
    return torch.cuda.current_stream(gpu).cuda_stream


# What Inductor allocates with. It passes the dispatcher by, which halves the time.
empty_on_cpu = private("_C._dynamo.guards._empty_strided_cpu", _empty_on_cpu)
empty_on_current_gpu = private("_C._dynamo.guards._empty_strided_cuda", _empty_on_current_gpu)
current_gpu = private("_C._cuda_getDevice", torch.cuda.current_device)
raw_stream = private("_C._cuda_getCurrentRawStream", _raw_stream)
# Web UIs set `torch.cat = shapesafe.cat`, or wrap it before we are imported. This is torch's own.
torch_cat = private("_C._VariableFunctions.cat", torch.cat)
jit_is_tracing = private("_C._is_tracing", torch.jit.is_tracing)
