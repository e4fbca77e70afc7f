"""The private torch names that the runtime needs. No public ones answer these questions."""

import torch
import torch.autograd.forward_ad

dispatch_mode_count = torch._C._len_torch_dispatch_stack
functorch_is_active = torch._C._are_functorch_transforms_active
function_mode_is_active = torch._C._is_torch_function_mode_enabled
jit_is_tracing = torch._C._is_tracing
is_zero_tensor = torch.Tensor._is_zerotensor
assert_async = torch._assert_async


def forward_ad_is_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def pre_dispatch_is_active() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def raw_stream(index: int) -> int:
    """The current stream's handle, without the microseconds that building a `Stream` takes."""
    return torch._C._cuda_getCurrentRawStream(index)
