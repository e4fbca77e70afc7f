"""Says what records or transforms torch's operations, which no public name tells."""

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from .lookup import private
from .shortcuts import jit_is_tracing

dispatch_mode_count = private("_C._len_torch_dispatch_stack")
_dispatch_mode_at = private("_C._get_dispatch_stack_at")
functorch_is_active = private("_C._are_functorch_transforms_active")
function_mode_is_active = private("_C._is_torch_function_mode_enabled")
innermost_function_mode = private("overrides._get_current_function_mode")
# Checks a one-element tensor whenever the graph runs. ONNX, jit.trace and old Inductors drop it.
assert_in_graph = private("_assert_async")
is_zero_tensor = private("Tensor._is_zerotensor")
_has_dispatch_key = private("_C._dispatch_tls_is_dispatch_key_included")
_is_wrapped = private("_C._functorch.is_functorch_wrapped_tensor")
_unwrapped = private("_C._functorch.get_unwrapped")
_KNOWS_EXPORTS = torch.__version__ >= "2.11" and hasattr(torch.compiler, "_is_exporting_flag")


def is_tracing() -> bool:
    """Return True if something records, watches or transforms torch's operations."""
    return (
        is_compiling()
        or jit_is_tracing()
        or dispatch_mode_count() > 0
        or functorch_is_active()
        or forward_ad._current_level >= 0
        or (function_mode_is_active() and _has_dispatch_key(torch.DispatchKey.PreDispatch))
    )


def is_recording() -> bool:
    """Return True if a tracer or transform is at work, and not only a mode that watches."""
    if not is_tracing():
        return False
    modes = map(_dispatch_mode_at, range(0 if is_compiling() else dispatch_mode_count()))
    return (
        is_compiling()
        or jit_is_tracing()
        or is_transforming()
        or _has_dispatch_key(torch.DispatchKey.PreDispatch)
        or any(getattr(mode, "_mode_key", None) is not None for mode in modes)
    )


def is_thread_recording() -> bool:
    """Return True if this thread traces or transforms. Another thread's compiler does not count."""
    modes = map(_dispatch_mode_at, range(dispatch_mode_count()))
    return (
        jit_is_tracing()
        or is_transforming()
        or _has_dispatch_key(torch.DispatchKey.PreDispatch)
        or any(getattr(mode, "_mode_key", None) is not None for mode in modes)
    )


def is_transforming() -> bool:
    """Return True if torch.func or forward-mode autograd is at work."""
    return functorch_is_active() or forward_ad._current_level >= 0


def may_be_exporting() -> bool:
    """Return True unless it is known that the graph being traced is not for an export.

    The public `is_exporting()` is always True in the Dynamo of torch 2.11.
    """
    return not _KNOWS_EXPORTS or torch.compiler._is_exporting_flag


def without_transforms(x: Tensor) -> Tensor:
    """Return the tensor inside torch.func's wrappers. It has one more axis for each vmap."""
    while _is_wrapped(x):
        x = _unwrapped(x)
    return x


def version_of(x: Tensor) -> int:
    """Return a count that every in-place operation on `x` raises."""
    return x._version
