"""Plans a dense mask, and builds it on a kernel, or in plain PyTorch where none may run.

Pickles of masks from version 0.1 name `Pattern` here.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.span import SPAN, reference
from .._kernels.span.plan import Pattern, Plan, Rows, Values, fits_kernels
from .._runtime.compiling import graph_keeps_kernel
from .._runtime.launch import backend_for, launch
from .._runtime.tensors import new_output
from .holes import hide

PAD_RIGHT, PAD_LEFT = Pattern(), Pattern(pad_left=True)


class Spans(NamedTuple):
    """Where a batch's real tokens are. The rows are on `device`, and checked if they could be."""

    rows: Rows
    batch: int
    keys: int
    device: torch.device
    for_kernel: bool  # Whether a kernel may take the rows. On a GPU it is what checks them.


def build_dense(
    spans: Spans,
    pattern: Pattern,
    values: Values,
    shape: tuple[int, ...],
    heads: int = 1,
    queries: int = 1,
    padded: bool = False,
    holes: Tensor | None = None,
) -> Tensor:
    """`shape` is `(batch, heads, queries, keys)`, regrouped. `padded` aligns each row."""
    rows, batch, keys, device, for_kernel = spans
    stride = _aligned_width(keys, values.dtype) if padded and for_kernel else keys
    plan = Plan(batch, heads, queries, keys, stride, pattern, values)
    if not for_kernel or 0 in shape:
        mask = _build_traced(plan, spans).view(shape)
        return mask if holes is None else hide(mask, holes, plan, in_place=False)
    plane = queries * stride
    strides = (plane, plane, stride, 1)[-len(shape) :]
    out = new_output(
        shape if stride == keys else (*shape[:-1], stride), strides, values.dtype, device
    )
    if holes is not None and backend_for(SPAN, device) == "cpu" and fits_kernels(plan):
        launch(SPAN, device, plan, rows, out, holes.contiguous())
        holes = None
    else:
        launch(SPAN, device, plan, rows, out)
    mask = out if stride == keys else out[..., :keys]
    return mask if holes is None else hide(mask, holes, plan, in_place=True)


def _build_traced(plan: Plan, spans: Spans) -> Tensor:
    batch, heads, queries, keys, _, _, values = plan
    if spans.for_kernel:  # The mask is empty, so no kernel will check the rows.
        reference.checked_rows(spans.rows, keys, spans.device)
    tensors = [x for x in spans.rows if isinstance(x, Tensor)]
    if tensors and graph_keeps_kernel(
        tensors, batch * heads * queries * keys * values.dtype.itemsize
    ):
        from . import compiled

        return compiled.record(plan, spans.rows)
    mask = reference.dense(plan, spans.rows, spans.device)
    return mask.expand(batch, heads, queries, keys).contiguous()


def _aligned_width(keys: int, dtype: torch.dtype) -> int:
    """A row stride of whole 16 bytes and 8 elements, which GPU attention takes without a copy."""
    multiple = max(8, 16 // dtype.itemsize)
    return (keys + multiple - 1) // multiple * multiple
