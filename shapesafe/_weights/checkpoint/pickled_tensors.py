"""The tensors in a pickle from `torch.save`, as descriptions of where their values lie."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from .unpickling import Builders, Inert

_MAX_RANK = 64
_DTYPES = {f"torch.{name}": x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}
_STORAGES = {
    f"torch.{name}Storage": dtype
    for name, dtype in {
        "Double": torch.float64, "Float": torch.float32, "Half": torch.float16,
        "BFloat16": torch.bfloat16, "Long": torch.int64, "Int": torch.int32, "Short": torch.int16,
        "Char": torch.int8, "Byte": torch.uint8, "Bool": torch.bool, "QInt32": torch.int32,
        "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128,
        **dict.fromkeys(["QUInt8", "QInt8", "QUInt4x2", "QUInt2x4"], torch.uint8),
        "storage.Untyped": torch.uint8,
    }.items()
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Storage:
    key: str
    dtype: torch.dtype
    nbytes: int
    skipped: int  # Values. Before torch 0.4 a storage could be a part of another.


@dataclass(frozen=True, eq=False)
class Stored:
    storage: Storage
    dtype: torch.dtype
    first: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def span(self) -> int:
        """How many values lie from its first to its last."""
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return 0 if 0 in self.shape else reach + 1

    def is_contiguous(self) -> bool:
        sizes = enumerate(zip(self.shape, self.stride, strict=True), 1)
        return all(size < 2 or step == math.prod(self.shape[at:]) for at, (size, step) in sizes)


def dtype_of(value: Any) -> torch.dtype | None:
    return _DTYPES.get(value.name) if type(value) is Inert and value.args is None else None


def as_sizes(value: Any) -> tuple[int, ...]:
    is_short = type(value) in (tuple, list, torch.Size) and len(value) <= _MAX_RANK
    if not (is_short and all(type(n) is int and 0 <= n < 1 << 60 for n in value)):
        raise ValueError("a tensor's sizes are not a few whole numbers")
    return tuple(value)


def as_shape(value: Any) -> tuple[int, ...]:
    if math.prod(size or 1 for size in as_sizes(value)) >= 1 << 60:
        raise ValueError("a tensor's shape is too large")
    return tuple(value)


def storage_for(identity: Any) -> Any:
    """What a persistent id stands for."""
    if identity[0] == "module":  # A class, with its source code.
        return identity[1]
    _, kind, key, _, count, *part = identity
    dtype = _STORAGES[kind.name.replace("torch.cuda.", "torch.")]
    count, skipped = as_sizes([count, part[0][1] if part and part[0] else 0])
    if type(key) is not str:
        raise ValueError("a storage has no name")
    return Storage(key, dtype, count * dtype.itemsize, skipped)


def _tensor(storage: Any, first: Any, shape: Any, stride: Any, dtype: Any = None) -> Stored:
    if type(storage) is not Storage:
        raise ValueError("a tensor has no storage")
    dtype, first = dtype or storage.dtype, as_sizes([first])[0] + storage.skipped
    tensor = Stored(storage, dtype, first, as_shape(shape), as_sizes(stride))
    if tensor.span and (first + tensor.span) * dtype.itemsize > storage.nbytes:
        raise ValueError("a tensor reaches past its storage")
    return tensor


def _tensor_v2(*args: Any) -> Stored | None:
    """A seventh argument has the bits for conjugate and negative, which are left to torch."""
    return None if any(args[6:]) else _tensor(*args[:4])


def _tensor_v3(*args: Any) -> Stored | None:
    dtype = dtype_of(args[6])
    return None if any(args[7:]) or dtype is None else _tensor(*args[:4], dtype=dtype)  # type: ignore[misc]


def _parameter(data: Any, *rest: Any) -> Stored | None:
    return data if type(data) is Stored else None


def _subclass(function: Any, kind: Any, args: Any, state: Any) -> Stored | None:
    """Only one that has ordinary values."""
    build = _ORDINARY.get(function.name)
    return build(*args) if build and type(args) is tuple and len(args) < 10 else None


_ORDINARY: Builders = {
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
}
BUILDERS: Builders = {
    **_ORDINARY,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.Size": lambda sizes: torch.Size(as_sizes(sizes)),
}
