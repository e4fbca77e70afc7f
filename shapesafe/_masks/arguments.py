"""Turns what the caller passed into sizes, tensors and a pattern, or says what to pass instead."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from .._kernels.span.plan import UNLIMITED, Column, Pattern
from .._runtime.errors import ShapeError
from .._runtime.symbolic import known
from .._runtime.tensors import require_storage
from .._runtime.torch_private.tracing import is_tracing

Integers = Tensor | numpy.ndarray | Sequence[Any]
Window = tuple[int | None, int | None]

PAD_RIGHT, PAD_LEFT = Pattern(), Pattern(pad_left=True)

INTEGER_DTYPES = frozenset(
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
)

# torch.tensor would wait for a GPU to read the first, and is slow on the others or refuses them.
_STACKED = (Tensor, numpy.ndarray, numpy.uint64, range)

# A range costs nothing to write, however long it would take to read.
_LONGEST_RANGE = 1 << 22

_WRONG_RANK = {
    "lengths": "one for each sequence. If this is a tokenizer's 0/1 mask, pass it as "
    "attention_mask(keep=mask) or Packing(keep=mask), which keep the side of its padding. In "
    "place of length_mask, use mask.bool(). Write one length as [n]",
    "doc_lengths": "(rows, documents), padded with zeros. Write one row as [[3, 2]]",
}


def as_int(value: Any, name: str, least: int | None = 0) -> int:
    """Return an int, or what a tracer puts in its place."""
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if isinstance(value, Tensor):
            if torch.jit.is_tracing():  # It gives sizes as tensors.
                return value  # type: ignore[return-value]
            if not value.is_cpu or is_tracing():
                raise TypeError(
                    f"{name} must be an int, not a tensor whose value is on a GPU or in a graph. "
                    "Take it from a shape, as x.shape[1]."
                )
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an int, not {value!r}.")
        value = operator.index(value)
    if least is not None and known(value < least):
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return value


def as_flag(value: Any, name: str) -> bool:
    if not isinstance(value, (bool, numpy.bool_, int)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def as_tensor(values: Integers, name: str) -> Tensor:
    if isinstance(values, Tensor):
        if values.layout != torch.strided or values.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one.")
        return require_storage(values)
    if isinstance(values, numpy.ndarray):
        if torch.compiler.is_dynamo_compiling():
            return torch.as_tensor(values)
        if values.dtype.kind in "OSU":  # As a data frame's column may be.
            return as_tensor(values.tolist(), name)
        # The copy also fixes what torch refuses: negative strides, another byte order, read-only.
        return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))
    if not isinstance(values, (list, tuple, range)):
        raise TypeError(f"{name} must be a list, an array or a tensor, not {values!r}.")
    if isinstance(values, range) and values[_LONGEST_RANGE:]:
        raise ValueError(
            f"{name} is a range of more than {_LONGEST_RANGE:,} values. It holds one value for "
            "each sequence; if there really are so many, pass a tensor."
        )
    if len(values) == 0:
        return torch.zeros(0, dtype=torch.int64, device="cpu")
    try:
        if any(isinstance(value, _STACKED) for value in values):
            return torch.stack([_as_element(value, name) for value in values])
        tensor = torch.tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        fix = "Pad short rows with zeros." if name == "doc_lengths" else ""
        raise ValueError(
            f"{name} is not a regular array of numbers ({error}). {fix}".strip()
        ) from None
    return tensor.long() if known(tensor.numel() == 0) else tensor


def _as_element(value: Any, name: str) -> Tensor:
    if isinstance(value, (numpy.ndarray, range)):
        return as_tensor(value, name)
    return torch.as_tensor(int(value) if isinstance(value, numpy.uint64) else value)


def as_integers(values: Integers, name: str, rank: int = 1) -> Tensor:
    values = as_tensor(values, name)
    if values.ndim != rank:
        meaning = _WRONG_RANK.get(name, "one for each sequence, or a single int")
        raise ShapeError(
            f"{name} has shape {tuple(values.shape)}, but must be {rank}-D: {meaning}."
        )
    if values.dtype not in INTEGER_DTYPES:
        fix = (
            "If this is one row's mask, pass it as attention_mask(keep=mask[None])."
            if values.dtype == torch.bool
            else f"Pass {name}.long() if they are whole, or (fractions * width).round().long(). "
            "After a convolution, use conv_lengths."
        )
        raise TypeError(f"{name} must be integers, not {values.dtype}. {fix}")
    return values


def as_column(value: Any, name: str, batch: int) -> Column:
    """Return one int for all rows, or a tensor with one for each."""
    if isinstance(value, numpy.ndarray) and value.ndim == 0:
        value = as_tensor(value, name)
    if isinstance(value, Tensor) and value.ndim == 0:
        return as_integers(value[None], name).expand(batch)
    if not isinstance(value, (Tensor, numpy.ndarray, list, tuple, range)):
        value = as_int(value, name, least=None)
        return UNLIMITED if known(value > UNLIMITED) else value
    column = as_integers(value, name)
    if known(column.shape[0] != batch):
        raise ShapeError(
            f"{name} has {column.shape[0]} values for a batch of {batch}. "
            "Pass one for each sequence, or a single int."
        )
    return column


def axes_of(like: Tensor, dim: int) -> tuple[int | None, int]:
    """Return the batch axis and the time axis. The batch is the first axis that is not time."""
    if not isinstance(like, Tensor):
        raise TypeError(f"like must be a tensor, not {like!r}. Pass a number as size.")
    if like.is_nested:
        raise TypeError("like is a nested tensor, which has no one width. Pass the padded tensor.")
    rank = like.ndim
    if type(dim) is not int:
        dim = as_int(dim, "dim", least=None)
    if not -rank <= dim < rank:
        raise ShapeError(
            f"like has shape {tuple(like.shape)}, with no axis {dim}. Pass its time axis as dim."
        )
    dim %= rank
    return None if rank == 1 else 0 if dim else 1, dim


def resolve_width(
    size: int | None, like: Tensor | None, dim: int, batch: int | None, q_size: int | None = None
) -> int:
    """Return the width from `size` or `like`, which must suit each other and the batch."""
    if like is None:
        if size is None:
            raise TypeError(
                "Pass the width, as size=<int> or like=<the padded tensor>. It is never guessed "
                "from the longest row, which is too short in a shard or in a batch padded further."
            )
        if isinstance(size, Tensor) and size.ndim:
            raise TypeError("size must be an int. Pass a tensor to take the width from as like=.")
        return as_int(size, "size")
    batch_axis, dim = axes_of(like, dim)
    shape = like.shape
    if batch is not None and batch_axis is not None:
        rows = shape[batch_axis]
        if known(rows != batch) and known(rows != 1):
            raise ShapeError(
                f"There are {batch} sequences, but like has shape {tuple(shape)}: a batch of "
                f"{rows} on axis {batch_axis}, and time on axis {dim}. If time is elsewhere, pass "
                "it as dim. DataParallel splits no list, so there pass lengths or keep as a tensor."
            )
    if size is None:
        return shape[dim]
    size = as_int(size, "size")
    if known(shape[dim] != size) and (q_size is None or known(shape[dim] != q_size)):
        raise ShapeError(
            f"The width is {size}, but like has shape {tuple(shape)}, with {shape[dim]} on axis "
            f"{dim}. Pass the time axis as dim, or drop one of the two. "
            "If like holds the queries, pass their number as q_size."
        )
    return size


def padding_pattern(side: str, start: int | Integers | None = None) -> Pattern:
    if side == "right":
        return PAD_RIGHT
    if side != "left":
        raise ValueError(f"side is where the padding is, 'right' or 'left', not {side!r}.")
    if start is not None:
        raise ValueError("start and side='left' both say where the real tokens begin. Pass one.")
    return PAD_LEFT


def window_reach(causal: bool, window: Window | None) -> Window:
    """Return how far a query sees to the left and to the right."""
    left = right = None
    if window is not None:
        if not isinstance(window, (tuple, list)) or len(window) != 2:
            raise TypeError(
                f"window must be (left, right), the greatest distance seen on each side, not "
                f"{window!r}. The last n tokens are (n - 1, 0), and None leaves a side open."
            )
        left, right = (
            None if reach is None else _as_reach(reach, "A window's side (None leaves it open)", 0)
            for reach in window
        )
    return left, 0 if causal is True or as_flag(causal, "causal") else right


def chunk_reach(chunk: int | None, left_chunks: int | None) -> tuple[int | None, int | None]:
    if chunk is None:
        if left_chunks is not None:
            raise ValueError("left_chunks counts chunks, so it needs chunk, their size.")
        return None, None
    chunk = _as_reach(chunk, "chunk", 1)
    if left_chunks is None:
        return chunk, None
    return chunk, _as_reach(left_chunks, "left_chunks (None for all)", 0)


def _as_reach(value: int, name: str, least: int) -> int:
    value = as_int(value, name, least)
    return UNLIMITED if known(value > UNLIMITED) else value
