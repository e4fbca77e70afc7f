"""Which part of a DTensor this rank holds, and what FSDP must be told."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.torch_private.dtensor import local_shard
from ..._runtime.torch_private.modules import load_result, post_load_hooks
from ..._runtime.torch_private.tracing import version_of
from ..deferred.history import Ref, has_record, ref_of
from ..deferred.replay import steps_of
from ..deferred.shard import DeferredShard, drawn_in_parts
from ..errors import MaterializeError
from ..model.slots import Modules, Slot, class_if_imported
from ..stream.request import Region


def reshard(modules: Modules) -> None:
    """After a forward pass, FSDP may leave gathered copies in place of the parameters."""
    if kind := class_if_imported("torch.distributed.fsdp", "FSDPModule"):
        for _, module in modules:
            if isinstance(module, kind):
                module.reshard()


def _is_fsdp_hook(hook: Any) -> bool:
    """Torch's distributed wrappers hook loading for bookkeeping that only the real model has."""
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.")


def own_hooks(hooks: dict[int, Any]) -> list[Any]:
    """Those of a module's load hooks that can run on a copy of it."""
    return [hook for hook in hooks.values() if not _is_fsdp_hook(hook)] if hooks else []


def tell_fsdp(modules: Modules) -> None:
    """FSDP keeps a padded view of each shard, which its own post-load hooks renew."""
    for _, module in modules:
        for hook in filter(_is_fsdp_hook, post_load_hooks(module).values()):
            hook(module, load_result([]))


def region_of(slot: Slot) -> Region | None:
    """This rank's (offset, length) on each axis of the whole tensor; None if not sharded."""
    if not slot.is_sharded:
        return None
    tensor: Any = slot.tensor
    mesh, local = tensor.device_mesh, local_shard(tensor)
    coordinate = mesh.get_coordinate()
    cuts = [(p, at) for at, p in enumerate(tensor.placements) if not p.is_replicate()]
    # A strided shard is FSDP's cut of what tensor parallelism had cut already.
    cuts.sort(key=lambda cut: hasattr(cut[0], "split_factor"))
    region = [(0, size) for size in slot.shape]
    pieces = [1] * len(region)
    is_block = coordinate is not None
    for placement, at in cuts:
        axis = getattr(placement, "dim", None)
        if axis is None or getattr(placement, "split_factor", pieces[axis]) != pieces[axis]:
            is_block = False
        if axis is None or not is_block:
            break
        offset, length = region[axis]
        chunk = -(-length // mesh.size(at))
        start = min(chunk * coordinate[at], length)
        region[axis] = (offset + start, min(chunk, length - start))
        pieces[axis] *= mesh.size(at)
    if not is_block or tuple(length for _, length in region) != local.shape:
        raise MaterializeError(
            f"'{slot.name}' has placements {tensor.placements}, under which this rank's part is "
            "not one block of the tensor. Use Shard and Replicate, on a mesh that has this rank."
        )
    return tuple(region)


def cut(value: Tensor, region: Region) -> Tensor:
    """A copy of one region, so that the whole can be freed."""
    for axis, (offset, length) in enumerate(region):
        value = value.narrow(axis, offset, length)
    return value.clone(memory_format=torch.contiguous_format)


def recorded_shard(slot: Slot) -> Ref | None:
    """How this rank's shard is made: `fully_shard`'s slicing was recorded with the rest."""
    local = local_shard(slot.tensor)
    if not has_record(local):
        return None
    ref = ref_of(local)
    unrecorded = version_of(slot.tensor) and not isinstance(local, DeferredShard)
    if unrecorded or any(step.func is drawn_in_parts for step in steps_of(ref)):
        raise MaterializeError(
            f"'{slot.name}' was initialised after it was sharded, where a rank sees only its own "
            "part. Initialise it before fully_shard, or after materialize."
        )
    return ref
