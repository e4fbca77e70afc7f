"""Reaches a tensor's Python object, and the C++ one behind it."""

import operator
from typing import Any

from torch import Tensor

from .lookup import private

make_subclass = private("Tensor._make_subclass")
make_wrapper = private("Tensor._make_wrapper_subclass")
# An extension that asks a wrapper for its memory then raises, where it would have crashed.
forbid_data_pointer = private("_C._set_throw_on_mutable_data_ptr", lambda tensor: None)
can_share_data = private("_has_compatible_shallow_copy_type")
swap_impl = private("_C._swap_tensor_impl")
set_conjugate_bit = private("_C._set_conj")
set_negative_bit = private("_C._set_neg")
# The address of the C++ object behind a tensor.
identity_of = operator.attrgetter("_cdata")
# The same for a tensor's storage, without making a Python object for it.
storage_identity = private("_C._storage_address", lambda tensor: id(tensor.untyped_storage()))

# `isinstance(x, nn.Parameter)` is true of any tensor with this attribute set.
PARAMETER_FLAG = "_is_param"


def memory_of(x: object) -> int | None:
    """Return a number that only the views of one tensor share, or None if `x` has no storage."""
    try:
        return storage_identity(x) if isinstance(x, Tensor) else None
    except (RuntimeError, ValueError):  # It is sparse, batched or lazy.
        return None


def is_wrapper(tensor: Tensor) -> bool:
    """Return True if the tensor's class handles operators itself, as DTensor's does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def reattach_gradient_hooks(tensor: Any) -> None:
    """Give autograd the tensor's hooks again, which `swap_impl` makes it forget."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks is not None:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks
