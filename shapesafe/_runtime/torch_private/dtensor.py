"""Reads and replaces the part of a DTensor that this rank holds."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def local_shard(tensor: Any) -> Tensor:
    return tensor._local_tensor


def when_sharded(state: Any, call: Callable[[Tensor], None]) -> None:
    """Give `call` the DTensor that `state` is about to make, if that is FSDP's for a parameter."""

    def register(parameter: Tensor) -> None:
        del state._setattr_on_modules
        call(parameter)
        state._setattr_on_modules(parameter)

    if hasattr(state, "_setattr_on_modules"):
        state._setattr_on_modules = register


def shard_state(tensor: Any) -> dict[str, Any]:
    """Return what a DTensor keeps in slots, which swapping its `__dict__` does not reach."""
    return {"_local_tensor": tensor._local_tensor, "_spec": tensor._spec}


def with_local_shard(like: Any, local: Tensor) -> Tensor:
    """Return a DTensor that is laid out as `like`, and holds `local`.

    `DTensor.from_local` would move an offloaded shard to the GPU.
    """
    spec = like._spec
    described = spec.tensor_meta._replace(dtype=local.dtype)
    spec = type(spec)(spec.mesh, spec.placements, tensor_meta=described)
    return type(like)(local, spec, requires_grad=False)
