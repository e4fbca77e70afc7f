"""Finds where a batch's real tokens are, checks that they fit, and moves them to a device.

Values on the host are checked here. Those on a GPU are left to an assert in the kernel.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels.span.native import INTEGER_CODES
from .._kernels.span.plan import UNLIMITED, Column, Rows
from .._kernels.span.reference import checked, checked_rows
from .._runtime import extension
from .._runtime.errors import ShapeError
from .._runtime.tensors import FREED, KERNEL_TYPES, is_capturing, kernel_can_take
from .._runtime.torch_private.shortcuts import empty_on_cpu
from .._runtime.torch_private.tracing import is_tracing
from .arguments import INTEGER_DTYPES, Integers, as_tensor


class Spans(NamedTuple):
    """Says where a batch's real tokens are. The rows are on `device`, and checked if readable."""

    rows: Rows
    batch: int
    keys: int
    device: torch.device
    for_kernel: bool  # Whether a kernel may take the rows. On a GPU it is what checks them.


CPU = torch.device("cpu")
# csrc/span/at_once.cpp reads these by their places.
NATIVE_SETTINGS = KERNEL_TYPES, FREED, INTEGER_CODES, empty_on_cpu, torch.int64, Rows, Spans


def spans_at_once(
    lengths: Integers | None, size: int | None, like: Tensor | None, dim: int, copies: bool
) -> Spans | None:
    """Return the spans of plain, valid lengths from one native call, or None for any others."""
    if is_tracing() or extension.module is None:
        return None
    return extension.module.span_read_lengths(NATIVE_SETTINGS, lengths, size, like, dim, copies)


def copied(spans: Spans) -> Spans:
    """Return spans with their own rows. A generation loop changes its lengths in place."""
    rows = Rows(*[x.clone() if isinstance(x, Tensor) else x for x in spans.rows])
    return Spans(rows, spans.batch, spans.keys, spans.device, spans.for_kernel)


def admit(rows: Rows, batch: int, width: int, like: Tensor | None) -> Spans:
    """Check the rows, and return them as spans on the mask's device."""
    tensors = [x for x in rows if isinstance(x, Tensor)]
    device = like.device if like is not None else _device_of(tensors)
    for_kernel = kernel_can_take(*tensors)
    if for_kernel and device.type == "cpu":
        rows = _move(rows, tensors, device)  # First, so that all of them can be read.
        check_rows(rows, batch, width)
        return Spans(rows, batch, width, device, for_kernel)
    if for_kernel or (not is_tracing() and all(x.is_meta for x in tensors)):
        check_rows(rows, batch, width)
    rows = _move(rows, tensors, device)
    if not for_kernel:
        rows = checked_rows(rows, width, device)
    return Spans(rows, batch, width, device, for_kernel and device.type != "meta")


def _move(rows: Rows, tensors: list[Tensor], device: torch.device) -> Rows:
    if not is_tracing() and all(x.device == device and not x.is_neg() for x in tensors):
        return rows
    return Rows(*[send(x, device) if isinstance(x, Tensor) else x for x in rows])


def send(x: Tensor, device: torch.device) -> Tensor:
    """Return `x` on `device`, without waiting for a GPU unless values must come to the host."""
    if x.is_cpu and device.type == "cuda":
        if not is_tracing() and is_capturing(device):
            raise RuntimeError(
                "A CUDA graph is being captured, and these values are on the host, in a list or a "
                "CPU tensor. A replay would copy them from memory that has been freed. Put them "
                "in a GPU tensor before the capture, and keep Packing's pack and unpack out of it."
            )
        # A copy from pinned memory reads it later, when the caller may have refilled it.
        x = x.clone() if kernel_can_take(x) and x.is_pinned() else x
        return x.to(device, non_blocking=True)
    return x.to(device) if is_tracing() else x.to(device).resolve_neg()


def _device_of(tensors: list[Tensor]) -> torch.device:
    """Return the first device that is not the CPU, so that a list pulls nothing off a GPU."""
    for x in tensors:
        if not x.is_cpu:
            return x.device
    return (tensors[0] if tensors else torch.empty(0)).device


def is_readable(x: Tensor) -> bool:
    """Return True if reading the values neither waits for a GPU nor hides them from a tracer."""
    return x.is_cpu and kernel_can_take(x)


def check_rows(rows: Rows, batch: int, width: int) -> None:
    """Raise if a value on the host does not fit the width. Nothing may be tracing."""
    if extension.module and extension.module.span_rows_fit(NATIVE_SETTINGS, rows, batch, width):
        return
    lengths, start, q_start, prefix = [_on_host(column) for column in rows]
    if isinstance(rows.lengths, Tensor) and rows.lengths.ndim == 2:
        for row, documents in enumerate(lengths or ()):
            _check_range(documents, width, f"doc_lengths[{row}, {{}}]")
        _check_range([sum(row) for row in lengths or ()], width, "doc_lengths.sum(1)[{}]")
        return
    _check_range(lengths, width, "lengths[{}]")
    _check_range(start, width, "start[{}]")
    _check_range(q_start, width, "q_start[{}]")
    _check_range(prefix, UNLIMITED, "prefix_length[{}]")
    if isinstance(lengths, list) and start:
        starts = start if isinstance(start, list) else [start] * batch
        _check_range(list(map(operator.add, lengths, starts)), width, "(start + lengths)[{}]")


def _on_host(column: Column) -> Any:
    """Return a column as an int or a list. One that is on another device gives 0."""
    if isinstance(column, Tensor):
        return column.tolist() if column.is_cpu else 0
    return column


def _check_range(values: int | list[int], most: int, place: str) -> None:
    """Raise if a value is negative or above `most`. `place` names one, given its index."""
    if not isinstance(values, list):
        values, place = [values], place.removesuffix("[{}]")
    if values and (min(values) < 0 or max(values) > most):
        index = next(i for i, value in enumerate(values) if not 0 <= value <= most)
        raise out_of_range(place.format(index), values[index], most)


def out_of_range(place: str, value: int, width: int) -> ShapeError:
    """Describe a length or a position that is negative, or past the width."""
    if value < 0:
        return ShapeError(f"{place} is {value}, but lengths and positions are never negative.")
    if place.startswith("q_start"):
        fix = (
            "It is the first query's position among the keys. Pass a size, or a keep, that covers "
            "all the keys, those of a cache too."
        )
    else:
        fix = (
            "Pass the padded tensor's width as size, or like= with its time axis as dim. "
            "If the tensor was truncated, clamp the lengths; if downsampled, use conv_lengths."
        )
    return ShapeError(f"{place} is {value}, past the width of {width}. {fix}")


def as_keep(keep: Integers) -> Tensor:
    keep = as_tensor(keep, "keep")
    if keep.ndim != 2:
        raise ShapeError(
            f"keep has shape {tuple(keep.shape)}, but must be a tokenizer's 0/1 mask, "
            "(batch, tokens). For one sequence's mask, pass keep[None]. If these are lengths, "
            "pass them as the first argument."
        )
    return keep


class KeptSpans(NamedTuple):
    """Describes a 0/1 mask by the span from each row's first real token to its last."""

    lengths: Tensor
    start: Tensor
    holes: Tensor | None  # The pads inside those spans. None if there are known to be none.


def real_of(keep: Tensor) -> Tensor:
    """Return a 0/1 mask as bool. Raise if it holds any other value."""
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


def _read_natively(keep: Tensor) -> KeptSpans | None:
    """Return the spans from one native call, or None to leave them to a dozen torch calls."""
    is_whole = keep.dtype == torch.bool or keep.dtype in INTEGER_DTYPES
    if not (is_readable(keep) and is_whole and extension.module and keep.numel()):
        return None
    keep, (batch, keys) = keep.resolve_neg().contiguous(), keep.shape
    lengths = keep.new_empty(batch, dtype=torch.int64)
    start, holes = torch.empty_like(lengths), torch.empty_like(keep, dtype=torch.bool)
    count = extension.module.span_read_keep(keep, keep.itemsize, batch, keys, lengths, start, holes)
    return None if count < 0 else KeptSpans(lengths, start, holes if count else None)


def spans_of_keep(keep: Tensor, counted_by: str | None) -> KeptSpans:
    """Return the spans of a 0/1 mask. With `counted_by`, the name of an option, holes raise."""
    kept = _read_natively(keep)
    if kept is not None and (kept.holes is None or counted_by is None):
        return kept
    real = real_of(keep)
    counts = real.long().cumsum(1)
    started = counts > 0
    inside = started & (real | (counts < counts[:, -1:]))
    lengths, start, holes = inside.sum(1), (~started).sum(1), inside & ~real
    if is_readable(keep) and not holes.any():
        return KeptSpans(lengths, start, None)
    if counted_by is None:
        return KeptSpans(lengths, start, holes)
    if is_readable(keep):
        raise ValueError(
            f"keep has a hole in row {int(holes.any(1).nonzero()[0])}: padding between real "
            f"tokens. {counted_by} could count those pads or not, so it takes no holes. Move each "
            "row's real tokens together. If 1 marks padding, pass keep == 0."
        )
    lengths = checked(lengths, ~holes, f"with {counted_by}, keep must have no holes")
    return KeptSpans(lengths, start, None)
