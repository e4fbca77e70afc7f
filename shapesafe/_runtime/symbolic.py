"""Answers questions about sizes that a tracer may have made symbolic, and adds no guard."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from .torch_private.tracing import may_be_exporting

_OLD_TRACER = torch.__version__ < "2.8"


def known(condition: Any) -> bool:
    """Return True if `condition` holds for every input that the graph being traced may get."""
    if isinstance(condition, torch.Tensor):  # jit.trace gives sizes as tensors.
        return False
    if not is_compiling() and isinstance(condition, bool):
        return condition
    if _OLD_TRACER and torch.compiler.is_dynamo_compiling():
        from . import old_dynamo

        return old_dynamo.known(condition)
    # Importing this takes most of a second, which only a tracer has already paid.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def graph_may_drop_assertions() -> bool:
    """Return True if the graph may be for TorchScript, ONNX or an old Inductor."""
    return may_be_exporting() if is_compiling() else torch.jit.is_tracing()


def failing_unless(condition: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Return `x`, read through an index that is out of range unless `condition` holds."""
    index = (~condition).long().reshape(1).to(x.device)
    return x.unsqueeze(0).index_select(0, index).squeeze(0)


def changed_axes(old: Sequence[Any], new: Sequence[Any]) -> list[int]:
    """Return the axes that are not known to keep their size. A new size of None keeps it."""
    return [a for a in range(len(old)) if new[a] is not None and not known(old[a] == new[a])]


def larger(a: Any, b: Any) -> Any:
    """Return the larger of two sizes. Neither may be negative."""
    if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
        return torch.maximum(torch.as_tensor(a), torch.as_tensor(b))
    if known(a >= b):
        return a
    if known(b >= a):
        return b
    return a + _excess(b, a) if _OLD_TRACER else torch.sym_max(a, b)


def smaller(a: Any, b: Any) -> Any:
    """Return the smaller of two sizes. Neither may be negative."""
    if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
        return torch.minimum(torch.as_tensor(a), torch.as_tensor(b))
    if known(a <= b):
        return a
    if known(b <= a):
        return b
    return a - _excess(a, b) if _OLD_TRACER else torch.sym_min(a, b)


def _excess(a: Any, b: Any) -> Any:
    """Return `max(a - b, 0)`. An old `sym_max` would keep whichever won on the example input."""
    return (a - b) * ((2 * a + 1) // (a + b + 1))
