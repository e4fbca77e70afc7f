"""Computes recorded values, on the CPU, running only the steps that they depend on."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._runtime.torch_private.dispatch import overload_with_generator
from ..._runtime.trial import own_draws
from .history import Record, Ref, Step, found_in, map_arguments

# All ones is NaN in every floating format, so arithmetic cannot hide it.
SENTINEL = 0xFF


class _Trace:
    """The steps that a value needs, in the order in which they were recorded."""

    def __init__(self, wanted: Ref) -> None:
        # Records that are read before any one step has replaced all of their bytes.
        self.blank: set[Record] = set()
        self.reads_unwritten = _is_unwritten(wanted)
        steps: set[Step] = set()
        seen: set[tuple[Record, int]] = set()
        pending = [wanted]
        while pending:
            ref = pending.pop()
            record = ref.record
            for index in range(ref.count - 1, -1, -1):
                if (record, index) in seen:
                    break
                seen.add((record, index))
                step, replaced = record.writes[index]
                if step not in steps:
                    steps.add(step)
                    pending += step.reads + step.updates
                    self.reads_unwritten |= any(map(_is_unwritten, step.reads))
                if replaced >= record.nbytes:
                    break
            else:
                if record.nbytes:
                    self.blank.add(record)
        self.steps = sorted(steps, key=lambda step: step.time)


def _is_unwritten(ref: Ref) -> bool:
    return ref.count == 0 and ref.shape.numel() > 0


def steps_of(ref: Ref) -> list[Step]:
    return _Trace(ref).steps


def is_defined(ref: Ref) -> bool:
    """Whether every element has a value that owes nothing to uninitialised memory."""
    trace = _Trace(ref)
    if trace.reads_unwritten:
        return False
    if not trace.blank:
        return True
    # Written piece by piece. Two sentinels tell a gap from a value that equals one of them.
    return have_same_bits(*(replay(ref, sentinel=byte) for byte in (SENTINEL, 0)))


def have_same_bits(a: Tensor, b: Tensor) -> bool:
    """Unlike `torch.equal`, this finds a NaN equal to itself."""
    return a.dtype == b.dtype and (not a.numel() or torch.equal(_bytes_of(a), _bytes_of(b)))


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().resolve_neg().reshape(-1).contiguous()
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # One element has any stride.


def replay(wanted: Ref, seeds: Mapping[int, int] | None = None, sentinel: int = SENTINEL) -> Tensor:
    """The value of `wanted`. `seeds` replaces some steps' seeds."""
    trace = _Trace(wanted)
    storages: dict[Record, torch.UntypedStorage] = {}

    def real(ref: Ref) -> Tensor:
        record = ref.record
        if record not in storages:
            data = torch.empty(record.nbytes, dtype=torch.uint8, device="cpu")
            if record in trace.blank:
                data.fill_(sentinel & 1 if ref.dtype is torch.bool else sentinel)
            storages[record] = data.untyped_storage()
        return ref.view(storages[record])

    used = [_refs_in(step) for step in trace.steps]
    last_use = {ref.record: index for index, group in enumerate(used) for ref in group}
    last_use[wanted.record] = len(used)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for index, step in enumerate(trace.steps):
            args, kwargs = map_arguments(real, Ref, (step.args, step.kwargs))
            for ref, value in zip(step.made, _run(step, args, kwargs, seeds or {}), strict=False):
                if ref is None:
                    continue
                if _has_layout(value, ref):
                    storages[ref.record] = value.untyped_storage()
                else:
                    real(ref).copy_(value)
            for ref in used[index]:
                if last_use[ref.record] == index:
                    storages.pop(ref.record, None)
        return real(wanted)


def _refs_in(step: Step) -> list[Ref]:
    return found_in(Ref, (step.args, list(step.kwargs.values()), step.made))


def _has_layout(value: Tensor, ref: Ref) -> bool:
    return bool(
        value.is_cpu
        and (value.dtype, value.shape, value.stride()) == (ref.dtype, ref.shape, ref.stride)
        and (value.is_conj(), value.is_neg()) == ref.bits
        and value.storage_offset() == ref.offset
        and value.untyped_storage().nbytes() == ref.record.nbytes
    )


def _run(step: Step, args: Any, kwargs: dict[str, Any], seeds: Mapping[int, int]) -> list[Tensor]:
    if step.seed is not None:
        seed = seeds.get(step.seed, step.seed) if isinstance(step.seed, int) else step.seed
        return found_in(Tensor, [_run_seeded(step.func, args, kwargs, seed)])
    results = found_in(Tensor, [step.func(*args, **kwargs)])
    first = step.made[0] if step.made else None
    if first is not None and first.dtype != results[0].dtype and first.dtype.is_floating_point:
        # Integers were promoted to the default dtype, which has changed since.
        args = map_arguments(lambda tensor: tensor.to(first.dtype), Tensor, args)
        results = found_in(Tensor, [step.func(*args, **kwargs)])
    return results


def _run_seeded(func: Any, args: Any, kwargs: dict[str, Any], seed: int | Tensor) -> Any:
    generator = torch.Generator(device="cpu")
    if isinstance(seed, int):
        generator.manual_seed(seed)
    else:
        generator.set_state(seed)
    if "generator" in kwargs:
        return func(*args, **{**kwargs, "generator": generator})
    seeded = overload_with_generator(func) if hasattr(func, "overloadpacket") else None
    if seeded is not None:
        return seeded(*args, **kwargs, generator=generator)
    with own_draws(generator):
        return func(*args, **kwargs)
