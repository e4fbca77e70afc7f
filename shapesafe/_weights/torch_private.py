"""The private torch names that recording and filling need. No public ones do these jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils._device
import torch.utils._python_dispatch
from torch import Tensor, nn

from .._runtime.torch_private.tracing import dispatch_mode_count

DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
no_torch_function = torch._C.DisableTorchFunction
no_subclass_function = torch._C.DisableTorchFunctionSubclass
no_function_override: Any = torch._C._disabled_torch_function_impl
make_subclass = torch.Tensor._make_subclass
can_share_data = torch._has_compatible_shallow_copy_type
swap_impl = torch._C._swap_tensor_impl

# `isinstance(x, nn.Parameter)` is true of any tensor with this attribute set.
PARAMETER_FLAG = "_is_param"
MODULE_FIELDS = frozenset(vars(nn.Module()))
# An RNN's second list of its own parameters, which it keeps up to date itself.
RNN_CACHES = frozenset(
    {"_flat_weights", "_flat_weight_refs", "_flat_weights_names", "_all_weights"}
)


def push_dispatch_mode(mode: Any) -> None:
    """Unlike `with mode:`, this sets no process-wide flag, so other threads see nothing."""
    torch._C._push_on_torch_dispatch_stack(mode)


def pop_dispatch_mode() -> Any:
    return torch._C._pop_torch_dispatch_stack(None)


def is_only_dispatch_mode(mode: Any) -> bool:
    return dispatch_mode_count() == 1 and torch._C._get_dispatch_stack_at(0) is mode


@contextmanager
def modes_lifted(kinds: tuple[type, ...]) -> Iterator[None]:
    """Take this thread's modes of these kinds, and any default device, off torch's stacks."""
    kinds = (*kinds, torch.utils._device.DeviceContext)
    functions = range(torch._C._len_torch_function_stack())
    dispatches = range(dispatch_mode_count())
    stacks: list[tuple[list[Any], Callable[[], Any], Callable[[Any], None]]] = [
        (
            [torch._C._get_function_stack_at(index) for index in functions],
            torch._C._pop_torch_function_stack,
            torch._C._push_on_torch_function_stack,
        ),
        (
            [torch._C._get_dispatch_stack_at(index) for index in dispatches],
            pop_dispatch_mode,
            push_dispatch_mode,
        ),
    ]
    undo = []
    for modes, pop, push in stacks:
        # Torch's own tracing modes, which carry a key, lie below all others and stay there.
        modes = [mode for mode in modes if getattr(mode, "_mode_key", None) is None]
        staying = [mode for mode in modes if not isinstance(mode, kinds)]
        if len(staying) < len(modes):
            _restack(modes, staying, pop, push)
            undo.append((staying, modes, pop, push))
    try:
        yield
    finally:
        for arguments in undo:
            _restack(*arguments)


def _restack(
    old: list[Any], new: list[Any], pop: Callable[[], Any], push: Callable[[Any], None]
) -> None:
    for _ in old:
        pop()
    for mode in new:
        push(mode)


def schema_of(operator: Any) -> Any:
    return operator._schema


def is_composite(operator: Any) -> bool:
    """Whether `operator` is only a way of calling others."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(operator.name(), "CompositeImplicitAutograd")


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its class handles operators itself, as DTensor and quantised tensors do."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def identity_of(value: Any) -> int:
    """The address of the C++ object behind a tensor or a storage."""
    return value._cdata


def set_lazy_bits(tensor: Tensor, conjugate: bool, negative: bool) -> None:
    torch._C._set_conj(tensor, conjugate)
    torch._C._set_neg(tensor, negative)


def reattach_gradient_hooks(tensor: Any) -> None:
    """After `swap_impl` the Python object still lists its hooks, but autograd does not."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks is not None:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


def tables_of(module: nn.Module) -> tuple[Any, Any, Any]:
    """The module's own parameters, buffers and children, by name."""
    return module._parameters, module._buffers, module._modules


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def pre_load_hooks(module: nn.Module) -> dict[int, Any]:
    return module._load_state_dict_pre_hooks


def post_load_hooks(module: nn.Module) -> dict[int, Any]:
    return module._load_state_dict_post_hooks


def pre_forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def overrides_loading(kind: type[nn.Module]) -> bool:
    """Batch norm's override is left out: it only supplies the count that `is_counter` names."""
    method = kind._load_from_state_dict
    return method is not nn.Module._load_from_state_dict and (
        method is not nn.BatchNorm1d._load_from_state_dict
    )


def is_counter(module: nn.Module, leaf: str) -> bool:
    """Whether this is the batch count that old checkpoints lack, and that starts at zero."""
    return leaf == "num_batches_tracked" and isinstance(module, nn.modules.batchnorm._NormBase)


def load_own_state(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any
) -> list[str]:
    """Run the module's step of `load_state_dict`; gives the errors that it reports."""
    errors: list[str] = []
    module._load_from_state_dict(state, prefix, metadata, True, [], [], errors)
    return errors


def load_result(unexpected: list[str]) -> Any:
    return nn.modules.module._IncompatibleKeys([], unexpected)


def pruned_name(hook: Any) -> str:
    return hook._tensor_name


def local_shard(tensor: Any) -> Tensor:
    return tensor._local_tensor


def shard_state(tensor: Any) -> dict[str, Any]:
    """What a DTensor keeps in slots, where swapping `__dict__` does not reach."""
    return {"_local_tensor": tensor._local_tensor, "_spec": tensor._spec}


def with_local_shard(like: Any, local: Tensor) -> Tensor:
    """A DTensor laid out as `like`. `from_local` would move an offloaded shard to the GPU."""
    spec = like._spec
    described = spec.tensor_meta._replace(dtype=local.dtype)
    spec = type(spec)(spec.mesh, spec.placements, tensor_meta=described)
    return type(like)(local, spec, requires_grad=False)
