"""What was done to each meta storage."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.torch_private.tensor_objects import set_conjugate_bit, set_negative_bit

_ATTRIBUTE = "_shapesafe_record"
# Orders steps, across all threads.
now = itertools.count().__next__


class Record:
    """The steps that wrote one storage, each with how many leading bytes it wholly replaced."""

    __slots__ = ("began_blank", "live", "nbytes", "writes")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.writes: list[tuple[Step, int]] = []
        # Real memory that stands in for the history once NumPy may write to it unseen.
        self.live: torch.UntypedStorage | None = None
        self.began_blank = False


class Ref:
    """A tensor's value at one moment: a view of a record after its first `count` writes."""

    __slots__ = ("bits", "count", "dtype", "offset", "record", "shape", "stride")

    def __init__(self, record: Record, tensor: Tensor) -> None:
        self.record = record
        self.count = len(record.writes)
        self.dtype = tensor.dtype
        self.shape = tensor.shape
        self.stride = tensor.stride()
        self.offset = int(tensor.storage_offset())
        self.bits = (tensor.is_conj(), tensor.is_neg())

    def view(self, storage: torch.UntypedStorage) -> Tensor:
        """This view of `storage`, which holds the record's bytes."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.stride)
        if any(self.bits):
            set_conjugate_bit(tensor, self.bits[0])
            set_negative_bit(tensor, self.bits[1])
        return tensor

    def leading_bytes(self) -> int:
        """The bytes that this view covers, if it starts the storage and has no gaps; else 0."""
        if self.offset or not is_dense(self.shape, self.stride):
            return 0
        return self.shape.numel() * self.dtype.itemsize


class Step:
    """One call. Its arguments hold a `Ref` for each deferred tensor."""

    __slots__ = ("args", "func", "kwargs", "made", "reads", "seed", "time", "updates")

    def __init__(
        self, func: Callable[..., Any], args: Sequence[Any] = (), kwargs: Any = None
    ) -> None:
        self.func = func
        self.args = args
        self.kwargs: dict[str, Any] = kwargs or {}
        self.time = now()
        self.reads: list[Ref] = []
        # Destinations whose old values matter too.
        self.updates: list[Ref] = []
        # Where each tensor of the result goes; None for one that is an argument.
        self.made: list[Ref | None] = []
        # For a random step: its own seed, or the state of the generator that it was given.
        self.seed: int | Tensor | None = None


def is_dense(shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether the elements fill a run of memory, each exactly once, in any order of axes."""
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
    return (
        tensor.is_meta
        and tensor.layout is torch.strided
        and hasattr(tensor.untyped_storage(), _ATTRIBUTE)
    )


def record_of(tensor: Tensor) -> Record:
    """The record of a meta tensor's storage. A storage first seen here has no known value."""
    storage = tensor.untyped_storage()
    record = getattr(storage, _ATTRIBUTE, None)
    if record is None:
        record = Record(storage.nbytes())
        setattr(storage, _ATTRIBUTE, record)
    else:
        record.nbytes = max(record.nbytes, storage.nbytes())
    return record


def ref_of(tensor: Tensor) -> Ref:
    """The value that a meta tensor has now."""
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


def map_arguments(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """`value` with `function` applied to each `kind` in it, through lists, tuples and dicts."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_arguments(function, kind, item) for item in value])
    if type(value) is dict:
        return {key: map_arguments(function, kind, item) for key, item in value.items()}
    return value


def found_in(kind: type | tuple[type, ...], values: Any) -> list[Any]:
    """Each `kind` among `values`, through lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += found_in(kind, value)
    return found
