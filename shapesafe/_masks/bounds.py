"""Checks the values that are on the host. Those on a GPU are left to a device-side assert."""

import operator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._kernels.span.plan import UNLIMITED, Column, Rows
from .._kernels.span.reference import checked
from .._runtime import extension
from .._runtime.errors import ShapeError
from .._runtime.tensors import kernel_can_take
from .arguments import INTEGER_DTYPES, as_tensor

# A list this short is sorted sooner than torch starts a reduction.
_MOST_LISTED = 96


def is_readable(x: Tensor) -> bool:
    """Whether values can be read without waiting for a GPU, or hiding them from a tracer."""
    return x.is_cpu and kernel_can_take(x)


def check_lengths(lengths: Tensor, width: int, name: str = "lengths") -> None:
    """`lengths` is 1-D and readable."""
    if lengths.numel() <= _MOST_LISTED:
        values = lengths.tolist()
        values.sort()
        if not values or (values[0] >= 0 and values[-1] <= width):
            return
    else:
        least, most = torch.aminmax(lengths.long())
        if least.item() >= 0 and most.item() <= width:
            return
    row, value = next((i, v) for i, v in enumerate(lengths.tolist()) if not 0 <= v <= width)
    refuse_value(name, f"{name}[{row}]", value, width)


def check_rows(rows: Rows, width: int) -> None:
    """Nothing is tracing, and the tensors among `rows` are ones that a kernel may take."""
    lengths, start, q_start, prefix = rows
    if isinstance(lengths, Tensor) and lengths.is_cpu:
        (check_lengths if lengths.ndim == 1 else _check_documents)(lengths, width)
    _check_column(start, width, "start")
    _check_column(q_start, width, "q_start")
    _check_column(prefix, UNLIMITED, "prefix_length")
    is_offset = start.is_cpu if isinstance(start, Tensor) else start != 0
    if isinstance(lengths, Tensor) and lengths.is_cpu and is_offset:
        if (
            isinstance(start, Tensor)
            and lengths.numel() <= _MOST_LISTED
            and max(map(operator.add, lengths.tolist(), start.tolist()), default=0) <= width
        ):
            return
        lengths, start = (
            lengths.long(),
            torch.as_tensor(start, device="cpu").long().expand_as(lengths),
        )
        for row in (lengths > width - start).nonzero()[:1, 0].tolist():  # A sum might wrap round.
            end = int(lengths[row]) + int(start[row])
            refuse_value("lengths", f"(start + lengths)[{row}]", end, width)


def _check_column(column: Column, most: int, name: str) -> None:
    if isinstance(column, int):
        if not 0 <= column <= most:
            refuse_value(name, name, column, most)
    elif column.is_cpu:
        check_lengths(column, most, name)


def _check_documents(lengths: Tensor, width: int) -> None:
    if not lengths.numel():
        return
    lengths = lengths.long()
    least, most = torch.aminmax(lengths)
    if least.item() < 0 or most.item() > width:
        row, column = ((lengths < 0) | (lengths > width)).nonzero()[0].tolist()
        refuse_value(
            "doc_lengths", f"doc_lengths[{row}, {column}]", int(lengths[row, column]), width
        )
    ends = lengths.cumsum(1)  # One that has wrapped round is negative.
    least, most = torch.aminmax(ends)
    if least.item() < 0 or most.item() > width:
        row = int(((ends < 0) | (ends > width)).nonzero()[0, 0])
        total = sum(lengths[row].tolist())
        refuse_value("doc_lengths", f"doc_lengths.sum(1)[{row}]", total, width)


def refuse_value(name: str, place: str, value: int, width: int) -> NoReturn:
    if value < 0:
        raise ShapeError(f"{place} is {value}, but lengths and positions are never negative.")
    if name == "q_start":
        cure = (
            "It is the first query's position among the keys. Pass a size, or a keep, that covers "
            "all the keys, those of a cache too."
        )
    else:
        cure = (
            "Pass the padded tensor's width as size, or like= with its time axis as dim. "
            "If the tensor was truncated, clamp the lengths; if downsampled, use conv_lengths."
        )
    raise ShapeError(f"{place} is {value}, past the width of {width}. {cure}")


def as_keep(keep: Any) -> Tensor:
    keep = as_tensor(keep, "keep")
    if keep.ndim != 2:
        raise ShapeError(
            f"keep has shape {tuple(keep.shape)}, but must be a tokenizer's 0/1 mask, "
            "(batch, tokens). For one sequence's mask, pass keep[None]. If these are lengths, "
            "pass them as the first argument."
        )
    return keep


class Kept(NamedTuple):
    """A 0/1 mask, as the span from each row's first real token to its last."""

    lengths: Tensor
    start: Tensor
    holes: Tensor | None  # The pads inside those spans. None if there are known to be none.


def real_of(keep: Tensor) -> Tensor:
    """A 0/1 mask as bool."""
    if keep.dtype == torch.bool:
        return keep
    real = keep != 0
    if not is_readable(keep):
        real = checked(real, real.to(keep.dtype) == keep, "keep must hold only 0 and 1")
    elif not torch.equal(real.to(keep.dtype), keep):
        stray = next(x for x in keep.flatten().tolist() if x not in (0, 1))
        raise ValueError(
            f"keep must hold only 0 and 1, where 1 is a real token, but it holds {stray}. "
            "For token ids pass ids != pad_id; for a bias, bias == 0."
        )
    return real


def _read_natively(keep: Tensor) -> Kept | None:
    """One call, since torch's dozen take longer than the mask. None leaves the rest to torch."""
    is_whole = keep.dtype == torch.bool or keep.dtype in INTEGER_DTYPES
    if not (is_readable(keep) and is_whole and extension.module and keep.numel()):
        return None
    keep, (batch, keys) = keep.resolve_neg().contiguous(), keep.shape
    lengths = keep.new_empty(batch, dtype=torch.int64)
    start, holes = torch.empty_like(lengths), torch.empty_like(keep, dtype=torch.bool)
    count = extension.module.span_read_keep(keep, keep.itemsize, batch, keys, lengths, start, holes)
    return None if count < 0 else Kept(lengths, start, holes if count else None)


def spans_of_keep(keep: Tensor, refused_by: str | None) -> Kept:
    """`refused_by` names the option, if any, that has no one meaning with holes."""
    kept = _read_natively(keep)
    if kept is not None and (kept.holes is None or refused_by is None):
        return kept
    real = real_of(keep)
    counts = real.long().cumsum(1)
    started = counts > 0
    inside = started & (real | (counts < counts[:, -1:]))
    lengths, start, holes = inside.sum(1), (~started).sum(1), inside & ~real
    if is_readable(keep) and not holes.any():
        return Kept(lengths, start, None)
    if refused_by is None:
        return Kept(lengths, start, holes)
    if is_readable(keep):
        raise ValueError(
            f"keep has a hole in row {int(holes.any(1).nonzero()[0])}: padding between real "
            f"tokens. "
            f"{refused_by} could count those pads or not, so it takes no holes. Move each row's "
            "real tokens together. If 1 marks padding, pass keep == 0."
        )
    lengths = checked(lengths, ~holes, f"with {refused_by}, keep must have no holes")
    return Kept(lengths, start, None)
