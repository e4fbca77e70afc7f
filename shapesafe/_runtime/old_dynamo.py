"""Gives `statically_known_true` to the Dynamo of torch 2.6 and 2.7, which cannot trace it.

Only the compiler may import this module, whose decorator would import the compiler.
"""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true


@torch.compiler.allow_in_graph
def _answer_as_length(condition: Any) -> torch.Tensor:
    """Return a tensor of length 1 if `condition` surely holds, and otherwise of length 0.

    A call that Dynamo does not look into must return a tensor, but its size is a constant.
    """
    return torch.empty(int(statically_known_true(condition)), device="cpu")


def known(condition: Any) -> bool:
    """Return True if `condition` holds for every input of the graph being traced."""
    if condition is True or condition is False:
        return condition
    return _answer_as_length(condition).shape[0] == 1
