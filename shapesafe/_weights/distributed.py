"""Finds this rank's shards under `fully_shard`, and makes all ranks succeed or fail together."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._runtime.torch_private.dtensor import local_shard
from .._runtime.torch_private.modules import load_result, post_load_hooks
from .._runtime.torch_private.tracing import version_of
from .deferred.history import Function, Ref, has_record, ref_of, steps_of
from .deferred.shard import DeferredShard, drawn_in_parts
from .errors import MaterializeError
from .model import Modules, Slot, class_if_imported, dtensor_class, own_tensors
from .read.jobs import Region


class Ranks:
    """Keeps the ranks of a model's device meshes in step. With no sharded tensor it is idle."""

    def __init__(self) -> None:
        self.groups: list[torch.distributed.ProcessGroup] = []
        # They meet after planning, after staging and after the commit, unless one fails.
        self.meetings_left = 3

    def join(self, modules: Modules) -> None:
        kind = dtensor_class()
        tensors: list[Any] = own_tensors(modules) if kind else []
        meshes = {id(x.device_mesh): x.device_mesh for x in tensors if isinstance(x, kind)}
        for mesh in meshes.values():
            if mesh.get_coordinate() is not None:
                self.groups += [g for g in mesh.get_all_groups() if g not in self.groups]

    def agree(self, seeds: dict[str, list[int]] | None = None) -> dict[int, int]:
        """Wait for the others, and raise if one has failed.

        Gives the first rank's seed for each of this rank's, so that the shards of an initialised
        tensor are slices of one tensor even if the ranks were seeded differently.
        """
        if not self.groups:
            return {}
        failures, agreed = self._exchange({}, seeds or {})
        if failures:
            rank, message = min(failures.items())
            raise MaterializeError(f"Rank {rank} failed, so no rank was filled: {message}")
        pairs = (zip(own, agreed[name], strict=False) for name, own in (seeds or {}).items())
        return {own: first for pair in pairs for own, first in pair}

    def announce(self, error: BaseException) -> None:
        """Meet the others at their next `agree`, with this rank's failure."""
        if self.groups and self.meetings_left:
            message = f"{type(error).__name__}: {error}"
            self._exchange({torch.distributed.get_rank(): message}, {})

    def _exchange(
        self, failures: dict[int, str], seeds: dict[str, list[int]]
    ) -> tuple[dict[int, str], dict[str, list[int]]]:
        with _interrupt_postponed():
            # If the exchange itself fails, there is no telling anyone.
            left, self.meetings_left = self.meetings_left - 1, 0
            for group in self.groups:
                gathered: list[Any] = [None] * group.size()
                torch.distributed.all_gather_object(gathered, (failures, seeds), group=group)
                failures, seeds = {}, {}
                for their_failures, their_seeds in gathered:
                    failures.update(their_failures)
                    for name, values in their_seeds.items():
                        seeds[name] = seeds.get(name) or values  # An empty shard has none.
            self.meetings_left = 0 if failures else left
        return failures, seeds


@contextmanager
def _interrupt_postponed() -> Iterator[None]:
    """Delay Ctrl-C, which would strand the other ranks if it fell between two collectives."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])


def reshard(modules: Modules) -> None:
    """Make FSDP drop the gathered copies that a forward pass may leave in place of parameters."""
    if kind := class_if_imported("torch.distributed.fsdp", "FSDPModule"):
        for _, module in modules:
            if isinstance(module, kind):
                module.reshard()


def _is_fsdp_hook(hook: object) -> bool:
    """Return True for a load hook of torch's distributed wrappers, which needs the real model."""
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.")


def own_hooks(hooks: dict[int, Function]) -> list[Function]:
    """Return those of a module's load hooks that can run on a copy of it."""
    return [hook for hook in hooks.values() if not _is_fsdp_hook(hook)]


def tell_fsdp(modules: Modules) -> None:
    """Run FSDP's own post-load hooks, which renew its padded view of each shard."""
    for _, module in modules:
        for hook in filter(_is_fsdp_hook, post_load_hooks(module).values()):
            hook(module, load_result([]))


def region_of(slot: Slot) -> Region | None:
    """Return this rank's (offset, length) on each axis of the tensor, or None if not sharded."""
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
    for placement, at in cuts if coordinate is not None else ():
        axis = getattr(placement, "dim", None)
        if axis is None or getattr(placement, "split_factor", pieces[axis]) != pieces[axis]:
            break
        offset, length = region[axis]
        chunk = -(-length // mesh.size(at))
        start = min(chunk * coordinate[at], length)
        region[axis] = (offset + start, min(chunk, length - start))
        pieces[axis] *= mesh.size(at)
    else:
        if coordinate is not None and tuple(length for _, length in region) == local.shape:
            return tuple(region)
    raise MaterializeError(
        f"'{slot.name}' has placements {tensor.placements}, under which this rank's part is "
        "not one block of the tensor. Use Shard and Replicate, on a mesh that has this rank."
    )


def recorded_shard(slot: Slot) -> Ref | None:
    """Return how this rank's shard is made, which includes `fully_shard`'s recorded slicing."""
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
