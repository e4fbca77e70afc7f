"""Builds a dense mask: on a kernel, or in plain PyTorch where no kernel may run."""

import torch
from torch import Tensor

from .._kernels.span import SPAN, reference
from .._kernels.span.plan import Pattern, Rows, SpanPlan, Values, constants_of
from .._runtime import extension
from .._runtime.launch import cpu_backend, launch
from .._runtime.tensors import graph_keeps_kernel, new_output, repays_operator
from .._runtime.torch_private.tracing import is_tracing
from .arguments import Integers
from .spans import NATIVE_SETTINGS, Spans


def length_mask_at_once(
    lengths: Integers,
    size: int | None,
    like: Tensor | None,
    dim: int,
    pattern: Pattern,
    values: Values,
) -> Tensor | None:
    """Check plain lengths on the CPU and write their mask, in one native call. Or return None."""
    if is_tracing() or (backend := cpu_backend(SPAN)) is None:
        return None
    constants, threads = constants_of(pattern, values), extension.cpu_threads()
    mask = extension.module.span_length_mask(
        NATIVE_SETTINGS, lengths, size, like, dim, constants, values.dtype, threads
    )
    backend.launches += mask is not None
    return mask


def dense_on_cpu(
    rows: Rows,
    sizes: tuple[int, int, int, int],
    pattern: Pattern,
    values: Values,
    shape: tuple[int, ...],
    holes: Tensor | None,
) -> Tensor | None:
    """Allocate and write a mask in one native call. Return None if `build_dense` must do it.

    `sizes` is `(batch, heads, queries, keys)`. The rows must have been checked.
    """
    if (backend := cpu_backend(SPAN)) is None:
        return None
    constants, threads = constants_of(pattern, values), extension.cpu_threads()
    mask = extension.module.span_write_mask(
        NATIVE_SETTINGS, sizes, constants, rows, values.dtype, shape, holes, threads
    )
    backend.launches += mask is not None
    return mask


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
    """Return a new mask of `shape`, which is `(batch, heads, queries, keys)` regrouped.

    `padded` aligns each row in memory. `holes` marks the pads between real tokens.
    """
    rows, batch, keys, device, for_kernel = spans
    stride = _aligned_width(keys, values.dtype) if padded and for_kernel else keys
    plan = SpanPlan(batch, heads, queries, keys, stride, pattern, values)
    if not for_kernel or 0 in shape:
        mask = _build_traced(plan, spans).view(shape)
        return mask if holes is None else _hide(mask, holes, plan, in_place=False)
    plane = queries * stride
    strides = (plane, plane, stride, 1)[-len(shape) :]
    out = new_output((*shape[:-1], stride), strides, values.dtype, device)
    launch(SPAN, device, plan, rows, out)
    mask = out if stride == keys else out[..., :keys]
    return mask if holes is None else _hide(mask, holes, plan, in_place=True)


def _build_traced(plan: SpanPlan, spans: Spans) -> Tensor:
    """Build a mask with operations that a tracer or a transform can see."""
    batch, heads, queries, keys, _, _, values = plan
    if spans.for_kernel:  # The mask is empty, so no kernel will check the rows.
        reference.checked_rows(spans.rows, keys, spans.device)
    tensors = [x for x in spans.rows if isinstance(x, Tensor)]
    size = batch * heads * queries * keys * values.dtype.itemsize
    if tensors and graph_keeps_kernel(tensors) and repays_operator(size):
        from . import compile_op

        return compile_op.record(plan, spans.rows)
    mask = reference.dense(plan, spans.rows, spans.device)
    return mask.expand(batch, heads, queries, keys).contiguous()


def _aligned_width(keys: int, dtype: torch.dtype) -> int:
    """Return a row stride of whole 16 bytes and 8 elements, which GPU attention does not copy."""
    multiple = max(8, 16 // dtype.itemsize)
    return (keys + multiple - 1) // multiple * multiple


def _hide(mask: Tensor, holes: Tensor, plan: SpanPlan, in_place: bool) -> Tensor:
    """Hide the pads between real tokens, given as `(batch, keys)`, in a mask built without them.

    A span starts at a real token, so a query that sees any of its span still has a key afterwards.
    """
    planes = mask.view(plan.batch, plan.heads, plan.queries, plan.keys)
    holes, values = holes[:, None, None], plan.values
    if not in_place and values.dtype == torch.bool:  # `jit.trace` cannot fill with a bool.
        return (planes | holes if values.outside else planes & ~holes).view(mask.shape)
    if not in_place:
        return planes.masked_fill(holes, values.outside).view(mask.shape)
    # Each of these is vectorised, as `masked_fill_` and the operators on bool are not.
    if values.dtype != torch.bool:
        planes.clamp_max_(holes.to(values.dtype) * values.outside + 0)
    elif values.outside:
        planes.view(torch.uint8).bitwise_or_(holes.view(torch.uint8))
    else:
        planes.view(torch.uint8).bitwise_and_((~holes).view(torch.uint8))
    return mask
