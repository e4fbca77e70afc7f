"""Keeps the steps that wrote each meta storage, and replays those that a value needs."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.torch_private.dispatch import overload_with_generator
from ..._runtime.torch_private.tensor_objects import set_conjugate_bit, set_negative_bit
from ..._runtime.trees import map_nested, nested
from ..._runtime.trial import own_draws

# A function or an operator that comes from outside, and its arguments.
Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = dict[str, Any]

_ATTRIBUTE = "_shapesafe_record"
# Orders steps, across all threads.
now = itertools.count().__next__

# All ones is NaN in every floating format, so arithmetic cannot hide it.
SENTINEL = 0xFF


class Record:
    """Lists the steps that wrote one storage, each with how many leading bytes it replaced."""

    __slots__ = ("began_blank", "live", "nbytes", "writes")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.writes: list[tuple[Step, int]] = []
        # Real memory that stands in for the history once NumPy may write to it unseen.
        self.live: torch.UntypedStorage | None = None
        self.began_blank = False


class Ref:
    """Refers to a tensor's value at one moment: a view of a record after `count` writes."""

    __slots__ = ("bits", "count", "dtype", "offset", "record", "shape", "stride")

    def __init__(self, record: Record, tensor: Tensor) -> None:
        self.record = record
        self.count = len(record.writes)
        self.dtype = tensor.dtype
        self.shape = tensor.shape
        self.stride = tensor.stride()
        self.offset = int(tensor.storage_offset())
        self.bits = (tensor.is_conj(), tensor.is_neg())

    @property
    def form(self) -> tuple[object, ...]:
        """Return all that tells two views of one record apart."""
        return self.dtype, self.shape, self.stride, self.offset, self.bits

    def view(self, storage: torch.UntypedStorage) -> Tensor:
        """Return this view of `storage`, which holds the record's bytes."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.stride)
        if any(self.bits):
            set_conjugate_bit(tensor, self.bits[0])
            set_negative_bit(tensor, self.bits[1])
        return tensor

    def leading_bytes(self) -> int:
        """Return the bytes that this view covers if it starts the storage with no gaps, or 0."""
        if self.offset or not is_dense(self.shape, self.stride):
            return 0
        return self.shape.numel() * self.dtype.itemsize


class Step:
    """Records one call. Its arguments hold a `Ref` for each deferred tensor."""

    __slots__ = ("args", "func", "kwargs", "made", "reads", "seed", "time", "updates")

    def __init__(self, func: Function, args: Args = (), kwargs: Kwargs | None = None) -> None:
        self.func = func
        self.args = args
        self.kwargs = kwargs or {}
        self.time = now()
        self.reads: list[Ref] = []
        # Destinations whose old values matter too.
        self.updates: list[Ref] = []
        # Where each tensor of the result goes; None for one that is an argument.
        self.made: list[Ref | None] = []
        # For a random step: its own seed, or the state of the generator that it was given.
        self.seed: int | Tensor | None = None


def is_dense(shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Return True if the elements fill a run of memory exactly once, in any order of axes."""
    if len(shape) == 1:
        return stride[0] == 1 or shape[0] == 1
    expected = 1
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size != 1:
            if step != expected:
                return False
            expected *= size
    return True


def has_record(tensor: Tensor) -> bool:
    """Return True if `tensor` is deferred: a meta tensor whose storage has a history."""
    return (
        tensor.is_meta
        and tensor.layout is torch.strided
        and hasattr(tensor.untyped_storage(), _ATTRIBUTE)
    )


def record_of(tensor: Tensor) -> Record:
    """Return the record of a meta tensor's storage, starting an empty one if it has none."""
    storage = tensor.untyped_storage()
    record = getattr(storage, _ATTRIBUTE, None)
    if record is None:
        record = Record(storage.nbytes())
        setattr(storage, _ATTRIBUTE, record)
    else:
        record.nbytes = max(record.nbytes, storage.nbytes())
    return record


def ref_of(tensor: Tensor) -> Ref:
    """Return a reference to the value that a meta tensor has now."""
    record = record_of(tensor)
    if record.live is None:
        return Ref(record, tensor)
    snapshot = Record(record.live.nbytes())
    values = Ref(record, tensor).view(record.live)
    if not (record.began_blank and values.is_floating_point() and values.isnan().any()):
        data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(record.live).clone()
        step = Step(data.clone)
        step.made.append(Ref(snapshot, data))
        snapshot.writes.append((step, snapshot.nbytes))
    return Ref(snapshot, tensor)


def note_made(step: Step, tensor: Tensor) -> None:
    """Note that `step` made the new meta tensor `tensor`."""
    record = record_of(tensor)
    step.made.append(Ref(record, tensor))
    record.writes.append((step, record.nbytes))


class _Trace:
    """Finds the steps that a value needs, in the order in which they were recorded."""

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
    """Return the steps that a value needs, in the order in which they were recorded."""
    return _Trace(ref).steps


def is_defined(ref: Ref) -> bool:
    """Return True if every element has a value that owes nothing to uninitialised memory."""
    trace = _Trace(ref)
    if trace.reads_unwritten:
        return False
    if not trace.blank:
        return True
    # Written piece by piece. Two sentinels tell a gap from a value that equals one of them.
    return have_same_bits(*(replay(ref, sentinel=byte) for byte in (SENTINEL, 0)))


def have_same_bits(a: Tensor, b: Tensor) -> bool:
    """Return True if two tensors are equal bit for bit, so that a NaN equals itself."""
    return a.dtype == b.dtype and (not a.numel() or torch.equal(_bytes_of(a), _bytes_of(b)))


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().resolve_neg().reshape(-1).contiguous()
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # One element has any stride.


def replay(wanted: Ref, seeds: Mapping[int, int] | None = None, sentinel: int = SENTINEL) -> Tensor:
    """Compute the value of `wanted`. `seeds` replaces some steps' seeds."""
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

    used = [nested(Ref, (step.args, step.kwargs, step.made)) for step in trace.steps]
    last_use = {ref.record: index for index, group in enumerate(used) for ref in group}
    last_use[wanted.record] = len(used)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for index, step in enumerate(trace.steps):
            args, kwargs = map_nested(real, Ref, (step.args, step.kwargs))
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


def _run(step: Step, args: Args, kwargs: Kwargs, seeds: Mapping[int, int]) -> list[Tensor]:
    if step.seed is not None:
        seed = seeds.get(step.seed, step.seed) if isinstance(step.seed, int) else step.seed
        return nested(Tensor, _run_seeded(step.func, args, kwargs, seed))
    results = nested(Tensor, step.func(*args, **kwargs))
    first = step.made[0] if step.made else None
    if first is not None and first.dtype != results[0].dtype and first.dtype.is_floating_point:
        # Integers were promoted to the default dtype, which has changed since.
        args = map_nested(lambda tensor: tensor.to(first.dtype), Tensor, args)
        results = nested(Tensor, step.func(*args, **kwargs))
    return results


def _run_seeded(func: Function, args: Args, kwargs: Kwargs, seed: int | Tensor) -> object:
    generator = torch.Generator(device="cpu")
    generator = generator.manual_seed(seed) if isinstance(seed, int) else generator.set_state(seed)
    if "generator" in kwargs:
        return func(*args, **{**kwargs, "generator": generator})
    if hasattr(func, "overloadpacket") and (seeded := overload_with_generator(func)) is not None:
        return seeded(*args, **kwargs, generator=generator)
    with own_draws(generator):
        return func(*args, **kwargs)


def _has_layout(value: Tensor, ref: Ref) -> bool:
    is_alike = value.is_cpu and Ref(ref.record, value).form == ref.form
    return is_alike and value.untyped_storage().nbytes() == ref.record.nbytes
