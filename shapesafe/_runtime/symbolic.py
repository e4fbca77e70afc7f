"""Questions about sizes that a tracer may have made symbolic. None of them adds a guard."""

from typing import Any

import torch
from torch.compiler import is_compiling

from .torch_private import assert_async

# Its Dynamo cannot trace `statically_known_true`, so only constants are known there.
_OLD_DYNAMO = torch.__version__ < "2.8"


def known(condition: Any) -> bool:
    """Whether `condition` holds for every input that the graph being traced may get."""
    if isinstance(condition, torch.Tensor):  # jit.trace gives sizes as tensors.
        return False
    if not is_compiling() and isinstance(condition, bool):
        return condition
    if _OLD_DYNAMO and torch.compiler.is_dynamo_compiling():
        return condition is True
    # Importing this takes most of a second, which only a tracer has already paid.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def assert_in_graph(condition: torch.Tensor, message: str) -> None:
    """Check a one-element tensor whenever the graph runs. ONNX and jit.trace drop the check."""
    assert_async(condition, message)
