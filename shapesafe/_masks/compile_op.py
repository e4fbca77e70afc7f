"""Defines what a graph calls in place of our Python. Only `torch.compile` imports this module."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from .._kernels.span import SPAN
from .._kernels.span.plan import Pattern, Rows, SpanPlan, Values
from .._runtime.launch import launch
from .._runtime.tensors import new_output
from .binning import bin_sequences

_CPU = torch.device("cpu")


def record(plan: SpanPlan, rows: Rows) -> Tensor:
    """Put a `(batch, heads, queries, keys)` mask into the graph. -1 stands for None in a list."""
    columns = [x if isinstance(x, Tensor) else None for x in rows]
    constants = [0 if isinstance(x, Tensor) else x for x in rows]
    pattern = [-1 if x is None else x for x in plan.pattern[1:]]
    sizes = [plan.batch, plan.heads, plan.queries, plan.keys]
    operator = torch.ops.shapesafe.span.default
    return operator(columns, sizes, constants, plan.pattern.pad_left, pattern, *plan.values)


def _span(
    columns: Sequence[Tensor | None],
    sizes: Sequence[int],
    constants: Sequence[int],
    pad_left: bool,
    pattern: Sequence[int],
    *values: Any,
) -> Tensor:
    batch, heads, queries, keys = sizes
    rows = Rows(*[n if x is None else x for x, n in zip(columns, constants, strict=True)])
    seen = Pattern(pad_left, *[None if x < 0 else x for x in pattern])
    plan = SpanPlan(batch, heads, queries, keys, keys, seen, Values(*values))
    strides = heads * queries * keys, queries * keys, keys, 1
    out = new_output((batch, heads, queries, keys), strides, plan.values.dtype, _CPU)
    if out.numel():
        launch(SPAN, _CPU, plan, rows, out)
    return out


def _fake_span(
    columns: Any, sizes: Any, constants: Any, pad_left: Any, pattern: Any, dtype: Any, *_: Any
) -> Tensor:
    return torch.empty(sizes, dtype=dtype, device=_CPU)


_library = torch.library.Library("shapesafe", "FRAGMENT")
_library.define(
    "span(Tensor?[] columns, SymInt[] sizes, SymInt[] constants, bool pad_left, SymInt[] pattern, "
    "ScalarType dtype, Scalar inside, Scalar outside, bool rescue) -> Tensor"
)
_library.impl("span", _span, "CompositeExplicitAutograd")
torch.library.register_fake("shapesafe::span", _fake_span, lib=_library)


@torch.compiler.assume_constant_result
def constant_bins(lengths: tuple[int, ...], size: int) -> tuple[tuple, tuple, tuple]:
    """Bin constant lengths while compiling, so that the graph holds only the result.

    Return the lengths, each sequence's first slot, and the rows' document lengths.
    """
    bins = bin_sequences(numpy.array(lengths, numpy.int64), size)
    return lengths, tuple(bins.first_slots.tolist()), tuple(map(tuple, bins.doc_lengths.tolist()))
