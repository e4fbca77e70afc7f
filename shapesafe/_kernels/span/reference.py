"""Builds a mask in plain PyTorch, as the reference, the fallback, and what a tracer records.

No branch here reads a size, so one graph serves every width. No operation mixes dtypes, since the
ONNX exporter of torch 2.6 gives the cast that it adds the example's sizes.
"""

from typing import TypeVar

import torch
from torch import Tensor

from ..._runtime.symbolic import failing_unless, graph_may_drop_assertions
from ..._runtime.torch_private.tracing import assert_in_graph, without_transforms
from .plan import UNLIMITED, Column, Pattern, Rows, SpanPlan

Checked = TypeVar("Checked", Tensor, Rows)

# Others, such as MPS, may have no assert of their own.
_ASSERTING_DEVICES = ("cpu", "cuda", "meta")


def run(plan: SpanPlan, rows: Rows, out: Tensor) -> None:
    checked_rows(rows, plan.keys, out.device)
    out = out.view(plan.batch, plan.heads, plan.queries, plan.stride)
    out[..., : plan.keys] = dense(plan, rows, out.device)
    if plan.stride != plan.keys:
        out[..., plan.keys :] = plan.values.outside


def dense(plan: SpanPlan, rows: Rows, device: torch.device) -> Tensor:
    """Return the mask, in a shape that broadcasts to `(batch, heads, queries, keys)`."""
    _, _, queries, keys, _, pattern, (dtype, inside, outside, rescue) = plan
    lo, hi = intervals(rows, pattern, queries, keys, device)
    if rescue:
        position = positions(rows, queries, device)
        own, empty = position.masked_fill(position >= keys, 0), hi <= lo
        lo, hi = torch.where(empty, own, lo), torch.where(empty, own + 1, hi)
    key = torch.arange(keys, device=device)
    mask = (key >= lo[:, None, :, None]) & (key < hi[:, None, :, None])
    if outside in (0, 1):
        mask = (~mask if outside else mask).to(dtype)
    else:
        yes, no = (torch.full((), v, dtype=dtype, device=device) for v in (inside, outside))
        mask = torch.where(mask, yes, no)
    return mask


def intervals(
    rows: Rows, pattern: Pattern, queries: int, keys: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return each query's keys as `[lo, hi)`. Both broadcast to `(batch, queries)`."""
    position = positions(rows, queries, device)
    first, end = real_spans(rows, pattern, position, keys)
    lo, hi = first, end
    if pattern.left is not None:
        lo = torch.maximum(lo, position - pattern.left)
    if pattern.right is not None:
        hi = torch.minimum(hi, position + (pattern.right + 1))
    if pattern.chunk is not None:
        own = position - (position - first) % pattern.chunk
        hi = torch.minimum(hi, own + pattern.chunk)
        if pattern.left_chunks is not None:
            lo = torch.maximum(lo, own - min(pattern.left_chunks * pattern.chunk, UNLIMITED))
    if pattern.right is not None:  # Only a causal mask has a prefix.
        hi = torch.maximum(
            hi, first + torch.minimum(as_int64(rows.prefix_length, device), end - first)
        )
    return lo, hi


def positions(rows: Rows, queries: int, device: torch.device) -> Tensor:
    """Return each query's position among the keys."""
    return as_int64(rows.q_start, device) + torch.arange(queries, device=device)


def real_spans(rows: Rows, pattern: Pattern, position: Tensor, keys: int) -> tuple[Tensor, Tensor]:
    """Return where each query's sequence or document begins and ends."""
    device = position.device
    lengths = as_int64(rows.lengths, device)
    if pattern.documents is None:
        first = keys - lengths if pattern.pad_left else as_int64(rows.start, device)
        return first, first + lengths
    # A position's document is the count of ends up to it. ONNX has no searchsorted.
    zero = lengths.new_zeros(lengths.shape[0], 1)
    ends = lengths.cumsum(1)
    slots = torch.minimum(ends.clamp(min=0), as_int64(keys, device))
    marks = zero.new_zeros(lengths.shape[0], keys + 1).scatter_add(1, slots, torch.ones_like(slots))
    document = marks.cumsum(1)[:, :keys]
    # Padding comes after the last document, and gets an empty span.
    return torch.cat([zero, ends], 1).gather(1, document), torch.cat([ends, zero], 1).gather(
        1, document
    )


def as_int64(column: Column, device: torch.device) -> Tensor:
    """Return a column as int64 with two axes, the first for the batch."""
    if not isinstance(column, Tensor):
        return torch.full((1, 1), column, dtype=torch.int64, device=device)
    column = column.to(device=device, dtype=torch.int64)
    return column if column.dim() == 2 else column.reshape(-1, 1)


def checked_rows(rows: Rows, keys: int, device: torch.device) -> Rows:
    """Make the kernels' check of the rows where no kernel runs. It does not wait for a GPU."""
    lengths, start, q_start, prefix = (as_int64(column, device) for column in rows)
    ends = lengths.cumsum(1)  # One that has wrapped round is negative.
    fits = ((lengths >= 0) & (ends >= 0) & (ends <= keys)).all(1, keepdim=True)
    fits = fits & (start >= 0) & (start <= keys - lengths.sum(1, keepdim=True))
    fits = fits & (q_start >= 0) & (q_start <= keys) & (prefix >= 0)
    return checked(rows, fits, "a length or a start does not fit the mask's width")


def checked(value: Checked, condition: Tensor, message: str) -> Checked:
    """Assert all of `condition`. Use the result in place of `value`, or a graph may skip that."""
    if not torch.compiler.is_compiling():
        condition = without_transforms(condition)  # vmap has no rule for an assert.
    condition = condition.all()
    if condition.device.type not in _ASSERTING_DEVICES:
        condition = condition.cpu()
    assert_in_graph(condition, f"shapesafe: {message}")
    if not graph_may_drop_assertions():
        return value
    if isinstance(value, Tensor):
        return failing_unless(condition, value)
    lengths, start, q_start, prefix_length = value  # Torch 2.6 cannot trace a slice of it.
    if not isinstance(lengths, Tensor):
        lengths = as_int64(lengths, condition.device)[0]
    return Rows(failing_unless(condition, lengths.long()), start, q_start, prefix_length)
