"""Hides the usual `cat` on a CPU from Dynamo, as one operator. Only `torch.compile` imports it.

Dynamo guards every function and constant that it traces, and for our planner those checks take
50 µs of each call. The operator falls apart afterwards, into what Dynamo would have recorded.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._kernels.align.plan import Change
from .._runtime.digest import sources_digest
from .._runtime.tensors import describe, may_record_operator
from .._runtime.torch_private.tracing import is_tracing
from . import compile_op
from .dispatch import plan_cat, run_cat, suits_operator
from .options import parse_options


def record_cat(
    tensors: Sequence[Tensor],
    dim: int,
    like: Tensor | None,
    anchor: str,
    fill: Any,
    resize: str | None,
    align_corners: bool,
) -> Tensor | None:
    """Put a whole `cat` into the graph. Return None if Dynamo must trace the call after all."""
    if not _may_record() or type(tensors) not in (list, tuple):
        return None
    for x in tensors if like is None else (*tensors, like):
        if type(x) is not Tensor or not x.is_cpu:
            return None
    name, value = (fill, 0) if type(fill) is str else (None, fill)
    kinds = type(dim), type(anchor), type(value), type("" if resize is None else resize)
    if not tensors or kinds != (int, str, int, str) or type(align_corners) is not bool:
        return None
    if abs(value) >= 1 << 63:  # An operator's integers have 64 bits.
        return None
    return _OPERATOR(tensors, dim, like, anchor, name, value, resize, align_corners)


@torch.compiler.assume_constant_result
def _may_record() -> bool:
    return may_record_operator()


def _cat(
    tensors: Sequence[Tensor],
    dim: int,
    like: Tensor | None,
    anchor: str,
    name: str | None,
    value: int,
    resize: str | None,
    align_corners: bool,
) -> Tensor | None:
    is_traced = is_tracing() and describe(tensors) is None
    try:
        fill = value if name is None else name
        options = parse_options(like, None, None, anchor, fill, resize, None, align_corners)
        plan = plan_cat(tensors, dim, like, options)
        if is_traced and isinstance(plan, Change) and suits_operator(plan, tensors):
            return compile_op.record(plan, tensors)
        return run_cat(plan, tensors, dim, like, options, None)
    except Exception:
        if is_traced:  # Dynamo would wrap an error from here in one of its own.
            return None
        raise


# The compiler's cache on disk knows an operator only by name. Another release's must not match.
_OVERLOAD = f"v{sources_digest(Path(__file__).parents[1])}"
_library = torch.library.Library("shapesafe", "FRAGMENT")
_library.define(
    f"cat.{_OVERLOAD}(Tensor[] tensors, SymInt dim, Tensor? like, str anchor, str? fill, "
    "Scalar value, str? resize, bool align_corners) -> Tensor?"
)
_library.impl(f"cat.{_OVERLOAD}", _cat, "CompositeImplicitAutograd")
_OPERATOR = getattr(torch.ops.shapesafe.cat, _OVERLOAD)
