"""The table of the operators that can work on packed tokens. Any other gets padded tensors."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Of the operator, and its arguments with `Tokens` among them. None declines the call.
Apply = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Rule(NamedTuple):
    apply: Apply
    is_cheap: bool  # Whole tokens stay whole through a cheap operator.


RULES: dict[Any, Rule] = {}


def operators(names: str) -> Iterator[Any]:
    """Torch's functions, methods and properties of these names, with their in-place forms."""
    for name in names.split():
        for space in torch, Tensor, F, torch.special, torch.linalg:
            for found in getattr(space, name, None), getattr(space, f"{name}_", None):
                if callable(found):
                    yield found
                elif hasattr(found, "__get__"):
                    yield found.__get__  # type: ignore[union-attr]


def rule(names: str, *, is_cheap: bool = True) -> Callable[[Apply], Apply]:
    def register(apply: Apply) -> Apply:
        RULES.update(dict.fromkeys(operators(names), Rule(apply, is_cheap)))
        return apply

    return register


def argument(args: tuple[Any, ...], kwargs: Any, index: int, name: str, default: Any = None) -> Any:
    return args[index] if index < len(args) else kwargs.get(name, default)
