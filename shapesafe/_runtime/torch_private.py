"""The private torch names that the runtime needs. No public ones answer these questions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.autograd.forward_ad

dispatch_mode_count = torch._C._len_torch_dispatch_stack
functorch_is_active = torch._C._are_functorch_transforms_active
function_mode_is_active = torch._C._is_torch_function_mode_enabled
jit_is_tracing = torch._C._is_tracing
is_zero_tensor = torch.Tensor._is_zerotensor
# Checks a one-element tensor whenever the graph runs. ONNX, jit.trace and old Inductors drop it.
assert_in_graph = torch._assert_async
_guards: Any = torch._C._dynamo.guards  # Its stubs are incomplete.
# What Inductor allocates with. It passes the dispatcher by, which halves the time.
empty_on_cpu = _guards._empty_strided_cpu
empty_on_current_gpu = _guards._empty_strided_cuda


def forward_ad_is_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def pre_dispatch_is_active() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def same_kind_as(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test, in one native call, for tensors that differ from these only in their data.

    It compares type, dispatch keys (the thread's too), dtype, device, `requires_grad`, sizes and
    strides. It holds no tensor.
    """
    return _guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(x.shape) for x in tensors],
        dynamic_dims_strides=[list(x.stride()) for x in tensors],
    ).check


def version_of(x: torch.Tensor) -> int:
    """A count that every in-place operation on `x` raises."""
    return x._version


# Without the steps that `torch.cuda.current_device` takes first. CPU builds of torch have none.
current_gpu: Callable[[], int] = torch._C._cuda_getDevice if torch.backends.cuda.is_built() else int


def raw_stream(index: int) -> int:
    """The current stream's handle, without the microseconds that building a `Stream` takes."""
    return torch._C._cuda_getCurrentRawStream(index)
