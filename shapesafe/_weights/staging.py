"""Makes every new value in memory of its own, without changing the model."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._runtime.text import printable
from .._runtime.torch_private.dispatch import no_subclass_function
from .._runtime.torch_private.dtensor import local_shard
from .._runtime.torch_private.tensor_objects import is_wrapper
from .checkpoint.contents import Entry
from .deferred.history import Ref, have_same_bits, is_dense, now, replay, steps_of
from .deferred.recorder import draw_seed
from .distributed import region_of
from .errors import MaterializeError, blamed_on
from .model import Slot
from .options import LoadOptions
from .plan.load_plan import INITIALIZED, KEPT, LOADED, VIEW, Choice, LoadPlan, SourceTensor
from .read.jobs import Request
from .read.reader import load, load_one


def stage(plan: LoadPlan, seeds: Mapping[int, int]) -> dict[Slot, Tensor]:
    """Return the new value of each slot that changes, or this rank's shard of it.

    Each is a tensor object of its own, and no view to autograd, so the commit can take it over.
    """
    device, mmap, progress = plan.options.device, plan.options.mmap, plan.options.progress
    values: dict[Slot, Tensor] = {}
    kept: dict[Slot, Tensor] = {}
    requests: dict[Slot, Request] = {}
    # What needs scratch memory goes first, while most of the model is still unallocated.
    for choice in plan.choices:
        slot, origin, source = choice.slot, choice.origin, choice.source
        if origin == LOADED and source and source.computed is None and not choice.other_sources:
            requests[slot] = _request(choice, source)
        elif origin == LOADED:
            values[slot] = _agreed_value(choice, plan.options)
        elif origin == INITIALIZED:
            values[slot] = _computed(choice, choice.ref, device, seeds)
        elif origin == KEPT and (value := _kept(choice, device)) is not None:
            kept[slot] = value
    if requests:
        loaded = load([*requests.values()], device=device, mmap=mmap, progress=progress)
        values.update(zip(requests, loaded, strict=True))
        del loaded  # Or a value that gets other strides would be held twice.
    with no_subclass_function():
        for slot, value in values.items():
            old = slot.tensor
            if old.layout is not torch.strided or value.stride() != old.stride():
                values[slot] = _laid_out_as(slot, value)
        values |= kept
        _share_memory(plan, values)
    return values


def _share_memory(plan: LoadPlan, values: dict[Slot, Tensor]) -> None:
    """Keep each view a view of its base, unless it has been given other values."""
    bases = plan.inventory.bases
    for slot, origin, *_ in plan.choices if bases else ():
        if (base := bases.get(slot)) in values:
            view = view_of(values[base], slot)
            if origin == VIEW or (slot in values and have_same_bits(view, values[slot])):
                values[slot] = view.detach()


def view_of(base: Tensor, slot: Slot) -> Tensor:
    """Return the part of `base` that the slot's tensor was of its old memory."""
    old = slot.tensor
    return base.as_strided(old.shape, old.stride(), base.storage_offset() + old.storage_offset())


def _request(choice: Choice, source: SourceTensor) -> Request:
    slot = choice.slot
    region = region_of(slot) if slot.is_sharded and slot.shape else None
    return Request(slot.name, source.entry, choice.dtype, source.scale, region)


def _agreed_value(choice: Choice, options: LoadOptions) -> Tensor:
    """Return the value under the slot's first key. Raise if another of its keys differs."""

    def value_of(source: SourceTensor) -> Tensor:
        if source.computed is not None:
            return _computed(choice, source.computed, options.device, {})
        return load_one(_request(choice, source), options.device, options.mmap)

    first, *others = choice.sources
    value = value_of(first)
    for other in others:
        if not have_same_bits(value, value_of(other)):
            raise MaterializeError(
                f"'{first.name}' and '{other.name}' are one tensor in the model, but the "
                "checkpoint gives them different values, so it was trained untied. Build the model "
                "untied (tie_word_embeddings=False in transformers), or drop one key with a "
                f"rename= function that returns None for '{printable(other.key)}'."
            )
    return value


def _computed(
    choice: Choice, ref: Ref | None, device: torch.device, seeds: Mapping[int, int]
) -> Tensor:
    slot = choice.slot
    with blamed_on(f"Computing '{slot.name}' from its record"):
        value = torch.zeros(slot.shape, dtype=slot.dtype) if ref is None else replay(ref, seeds)
    region = region_of(slot)
    if region is not None and value.shape == slot.shape:
        part = value[tuple(slice(offset, offset + length) for offset, length in region)]
        value = part.clone(memory_format=torch.contiguous_format)  # So the whole can be freed.
    elif region is None and value.untyped_storage().nbytes() > value.nbytes:
        value = value.clone()  # A slice would keep all of its parent alive.
    return _converted(choice, value, device)


def _converted(choice: Choice, value: Tensor, device: torch.device) -> Tensor:
    if value.dtype == choice.dtype or value.layout is not torch.strided or is_wrapper(value):
        return value.to(device, choice.dtype)
    return load_one(Request(choice.slot.name, Entry.of(value), choice.dtype), device)


def _kept(choice: Choice, device: torch.device) -> Tensor | None:
    """Return a kept value on its new device and in its new dtype, or None if nothing changes."""
    slot = choice.slot
    old = local_shard(slot.tensor) if slot.is_sharded else slot.tensor
    is_in_place = old.device == device and old.dtype == choice.dtype
    with no_subclass_function():
        if is_in_place and not any(place.tensor.is_meta for place in slot.places):
            return None
        return _laid_out_as(slot, _converted(choice, old.detach(), device))


def _laid_out_as(slot: Slot, value: Tensor) -> Tensor:
    """Return `value` with the strides that the model chose, such as channels-last."""
    old = slot.tensor
    if slot.is_sharded or value.layout is not torch.strided or is_wrapper(value):
        return value
    value = value.reshape(slot.shape).detach()
    if old.layout is not torch.strided:
        return value.to_sparse(layout=old.layout)
    if value.stride() == old.stride() or not is_dense(old.shape, old.stride()):
        return value
    result = torch.empty_strided(old.shape, old.stride(), dtype=value.dtype, device=value.device)
    return result.copy_(value)


class HookSeeds:
    """Seeds the hooks from `torch.manual_seed`, without moving it on for values never used."""

    def __init__(self) -> None:
        self.generator = torch.Generator(device="cpu")
        self.generator.set_state(torch.default_generator.get_state())
        self.generator.manual_seed(draw_seed(self.generator))
        self._began = now()

    def move_on_if_used(self, plan: LoadPlan) -> None:
        """Move the global generator on if a hook drew values, so that the next load's differ."""
        steps = (step for choice in plan.choices if choice.ref for step in steps_of(choice.ref))
        if any(step.seed is not None and step.time > self._began for step in steps):
            draw_seed()


def shard_seeds(plan: LoadPlan) -> dict[str, list[int]]:
    """Return the seeds behind each sharded tensor, on which the ranks must agree."""
    return {
        choice.slot.name: [s.seed for s in steps_of(choice.ref) if isinstance(s.seed, int)]
        for choice in plan.choices
        if choice.ref and choice.slot.is_sharded
    }
