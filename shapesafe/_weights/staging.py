"""Makes every new value, apart from the model."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from .._runtime.torch_private.dispatch import no_subclass_function
from .._runtime.torch_private.dtensor import local_shard
from .._runtime.torch_private.tensor_objects import is_wrapper
from . import stream
from .checkpoint import Entry
from .checkpoint.text import printable
from .deferred import Ref, have_same_bits, replay
from .deferred.history import is_dense
from .errors import MaterializeError
from .inventory import INITIALIZED, KEPT, LOADED, VIEW, Slot
from .matching import Source
from .options import Options
from .sharding import cut, region_of


def stage(slots: list[Slot], options: Options, seeds: Mapping[int, int]) -> dict[Slot, Tensor]:
    """The new value of each slot that changes. For a sharded one it is this rank's shard."""
    values: dict[Slot, Tensor] = {}
    streamed = []
    # What needs scratch memory goes first, while most of the model is still unallocated.
    for slot in slots:
        if slot.origin == LOADED:
            if len(slot.sources) == 1 and slot.sources[0].computed is None:
                streamed.append(slot)
            else:
                values[slot] = _agreed_value(slot, options)
        elif slot.origin == INITIALIZED:
            values[slot] = _computed(slot, slot.ref, options, seeds)
        elif slot.origin == KEPT and (value := _kept(slot, options)) is not None:
            values[slot] = value
    if streamed:
        requests = [_request(slot, slot.sources[0]) for slot in streamed]
        device, mmap, progress = options.device, options.mmap, options.progress
        values.update(
            zip(
                streamed,
                stream.load(requests, device=device, mmap=mmap, progress=progress),
                strict=True,
            )
        )
    with no_subclass_function():
        for slot, value in values.items():
            if slot.origin != KEPT and value.stride() != _strides_of(slot):
                values[slot] = _laid_out_as(slot, value)
        for slot in slots:
            if slot.base is not None and slot.base in values:
                view = view_of(values[slot.base], slot)
                if slot.origin == VIEW or (slot in values and have_same_bits(view, values[slot])):
                    values[slot] = view
    return values


def _strides_of(slot: Slot) -> tuple[int, ...] | None:
    return slot.tensor.stride() if slot.tensor.layout is torch.strided else None


def view_of(base: Tensor, slot: Slot) -> Tensor:
    """The part of `base` that the slot's tensor was of its old memory."""
    old = slot.tensor
    return base.as_strided(old.shape, old.stride(), base.storage_offset() + old.storage_offset())


def _request(slot: Slot, source: Source) -> stream.Request:
    region = region_of(slot) if slot.is_sharded and slot.shape else None
    return stream.Request(slot.name, source.entry, slot.new_dtype, source.scale, region)


def _agreed_value(slot: Slot, options: Options) -> Tensor:
    """The value under the slot's first key, once each of its other keys is seen to equal it."""

    def value_of(source: Source) -> Tensor:
        if source.computed is not None:
            return _computed(slot, source.computed, options, {})
        request = _request(slot, source)
        return stream.load([request], device=options.device, mmap=options.mmap, progress=False)[0]

    first, *others = slot.sources
    value = value_of(first)
    for other in others:
        if not have_same_bits(value, value_of(other)):
            key = other.keys[0] if other.keys else other.name
            raise MaterializeError(
                f"'{first.name}' and '{other.name}' are one tensor in the model, but the "
                "checkpoint gives them different values, so it was trained untied. Build the model "
                "untied (tie_word_embeddings=False in transformers), or drop one key with a "
                f"rename= function that returns None for '{printable(key)}'."
            )
    return value


def _computed(slot: Slot, ref: Ref | None, options: Options, seeds: Mapping[int, int]) -> Tensor:
    try:
        value = (
            torch.zeros(slot.shape, dtype=slot.dtype)
            if ref is None
            else replay([ref], seeds=seeds)[0]
        )
    except (MaterializeError, MemoryError):
        raise
    except Exception as error:
        raise MaterializeError(
            f"Computing '{slot.name}' from its record raised {type(error).__name__}: {error}"
        ) from error
    region = region_of(slot)
    if region is not None and value.shape == slot.shape:
        value = cut(value, region)
    elif region is None and value.untyped_storage().nbytes() > value.nbytes:
        value = value.clone()  # A slice would keep all of its parent alive.
    return _converted(slot, value, options)


def _converted(slot: Slot, value: Tensor, options: Options) -> Tensor:
    if value.dtype == slot.new_dtype:
        return value.to(options.device)
    if value.layout is not torch.strided or is_wrapper(value):
        return value.to(options.device, slot.new_dtype)
    request = stream.Request(slot.name, Entry.of(value), slot.new_dtype)
    return stream.load([request], device=options.device, progress=False)[0]


def _kept(slot: Slot, options: Options) -> Tensor | None:
    """None if the slot needs no change at all."""
    old = local_shard(slot.tensor) if slot.is_sharded else slot.tensor
    is_in_place = old.device == options.device and old.dtype == slot.new_dtype
    with no_subclass_function():
        if is_in_place and not any(place.tensor.is_meta for place in slot.places):
            return None
        return _laid_out_as(slot, _converted(slot, old.detach(), options))


def _laid_out_as(slot: Slot, value: Tensor) -> Tensor:
    """`value` with the strides that the model chose, such as channels-last."""
    old = slot.tensor
    if slot.is_sharded or value.layout is not torch.strided or is_wrapper(value):
        return value
    value = value.reshape(slot.shape)
    if old.layout is not torch.strided:
        return value.to_sparse(layout=old.layout)
    if not is_dense(old.shape, old.stride()):
        return value
    if value.stride() == old.stride():
        return value
    result = torch.empty_strided(old.shape, old.stride(), dtype=value.dtype, device=value.device)
    return result.copy_(value)
