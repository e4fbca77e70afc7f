"""Says which tensors a kernel can take, and allocates the memory that it writes.

A kernel works on pointers, which no tracer or transform can see. Any other tensor gets plain
PyTorch, unless a compiled graph calls the kernel as a custom operator.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import extension
from .symbolic import known
from .torch_private.shortcuts import current_gpu, empty_on_cpu, empty_on_current_gpu, raw_stream
from .torch_private.tracing import is_tracing, is_transforming, may_be_exporting

Shape = tuple[int, ...]
# A tensor without its data: shape, strides, dtype, device, and whether it is a conjugate or
# negative view. C++ makes these on every call, so they are bare tuples. Unpack one to read it.
Description = tuple[Shape, Shape, torch.dtype, torch.device, bool]

# The dtypes that kernels do arithmetic on, numbered as `Number` in csrc/runtime/floats.h.
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FLOAT_CODES = {dtype: code for code, dtype in enumerate(FLOATS)}

# From here up an output is new pages, and the kernels map those faster than torch does. As
# kFreshBytes in csrc/runtime/pages.cpp.
FRESH_BYTES = 32 << 20

KERNEL_TYPES = (Tensor, torch.nn.Parameter)
_CPU = torch.device("cpu")
FREED = (
    "A tensor's storage has been freed or shrunk, as FSDP does between passes, so it has no "
    "values. Use it while it is whole, or clone it first."
)

# Below this, calling an operator costs more than the kernel gains on what Inductor would fuse.
_LEAST_GRAPH_BYTES = 256 << 10


def describe_in_python(tensors: Sequence[Any]) -> tuple[Description, ...] | None:
    """Describe each tensor. Return None if one is sparse, a subclass or without memory."""
    found = []
    for x in tensors:
        if type(x) not in KERNEL_TYPES or x.is_quantized:
            return None
        try:
            shape, strides, storage = x.shape, x.stride(), x.untyped_storage()
            address = storage.data_ptr()
        except RuntimeError:  # Sparse and nested tensors, and batched gradients.
            return None
        if 0 not in shape:
            if (x.storage_offset() + extent_of(shape, strides)) * x.itemsize > storage.nbytes():
                raise RuntimeError(FREED)
            if not address:  # Meta tensors, and autograd's zeros.
                return None
        found.append((shape, strides, x.dtype, x.device, x.is_neg() or x.is_conj()))
    return tuple(found)


# As csrc/runtime/bindings.cpp. Each question costs Python as much as a small kernel takes.
describe: Callable[[Sequence[Any]], tuple[Description, ...] | None] = (
    functools.partial(extension.module.describe, KERNEL_TYPES, FREED)
    if extension.module
    else describe_in_python
)


def kernel_can_take(*tensors: Tensor) -> bool:
    """Return True if a kernel can read these tensors through their pointers.

    The caller still resolves conjugate and negative views.
    """
    return not is_tracing() and describe(tensors) is not None


def require_storage(x: Tensor) -> Tensor:
    """Return `x`, or raise if its storage was freed, since torch would crash on it."""
    kernel_can_take(x)
    return x


def extent_of(shape: Shape, strides: Shape) -> int:
    """Return how many elements of its storage a tensor spans. It must not be empty."""
    extent = 1
    for size, stride in zip(shape, strides, strict=True):
        extent += (size - 1) * stride
    return extent


def new_output(shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate uninitialised memory for a kernel to fill. No tracer sees it."""
    if device == _CPU:
        return empty_on_cpu(shape, strides, dtype)
    if device.type == "cuda" and device.index == current_gpu():
        return empty_on_current_gpu(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def prepare_pages(out: Tensor) -> None:
    """Map the pages of a dense output that several launches will fill.

    A kernel that fills a whole output does this itself.
    """
    if out.is_cpu and extension.module is not None:
        extension.module.prepare_output(out.data_ptr(), out.nbytes, extension.cpu_threads())


def current_stream(x: Tensor) -> int:
    """Return the handle of the current stream on `x`'s device, or 0 for the CPU."""
    gpu = x.get_device()
    return raw_stream(gpu) if gpu >= 0 else 0


def is_capturing(device: torch.device) -> bool:
    """Return True if the device's current stream is recording a CUDA graph."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device.index):
        return torch.cuda.is_current_stream_capturing()


def graph_keeps_kernel(tensors: Sequence[Tensor]) -> bool:
    """Return True if the graph being compiled may call our kernel, as a custom operator.

    On a GPU, Inductor fuses the plain operations itself.
    """
    return (
        torch.compiler.is_dynamo_compiling()
        and may_record_operator()
        and all(type(x) in KERNEL_TYPES and x.is_cpu and x.layout == torch.strided for x in tensors)
    )


def may_record_operator() -> bool:
    """Return False with no extension, or where a graph must stay plain PyTorch, as in an export."""
    return not may_be_exporting() and extension.module is not None and not is_transforming()


def repays_operator(output_bytes: Any) -> bool:
    """Return False if the output is known to be too small for a custom operator."""
    return not known(output_bytes < _LEAST_GRAPH_BYTES)
