"""Whether a kernel may take a tensor.

A kernel works on pointers, which no tracer or transform can see. Whatever is refused here gets
plain PyTorch, so compile, export, ONNX and torch.func need no custom op.
"""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .torch_private import (
    dispatch_mode_count,
    forward_ad_is_active,
    function_mode_is_active,
    functorch_is_active,
    is_zero_tensor,
    jit_is_tracing,
    pre_dispatch_is_active,
)

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_tracing() -> bool:
    """Whether something records or transforms torch's operations. Sizes may then be symbolic."""
    return (
        is_compiling()
        or jit_is_tracing()
        or dispatch_mode_count() > 0
        or functorch_is_active()
        or forward_ad_is_active()
        or (function_mode_is_active() and pre_dispatch_is_active())
    )


def kernel_can_take(*tensors: Tensor) -> bool:
    """Whether nothing is tracing, and these are all plain strided tensors with real storage.

    The caller still resolves conjugate and negative views before it takes a pointer.
    """
    if is_tracing():
        return False
    try:
        for x in tensors:
            if type(x) not in PLAIN_TYPES or x.is_meta or x.is_nested or is_zero_tensor(x):
                return False
            if not x.data_ptr() and x.numel():
                return False
    except RuntimeError:  # Sparse tensors and batched gradients have no pointer.
        return False
    return True
