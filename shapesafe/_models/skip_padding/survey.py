"""What a model is like at the start of a call: its hooks, its flags and its weights."""

import enum
import functools
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.model_copy import OwnHooks
from ..._runtime.torch_private.modules import (
    forward_hooks_of,
    global_forward_hooks,
    has_hooks,
    is_compiled,
    is_sharded,
    tables_of,
)
from ..._runtime.torch_private.tracing import version_of

# A number counts only as zero or not, since it may change with every batch.
_FLAGS = frozenset({bool, int, float, str})
_DATA = (Tensor, Mapping, tuple, enum.Enum)


class Survey:
    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules())
        self.own_hooks = OwnHooks(self.modules)
        self.hooked = [module for module in self.modules[1:] if has_hooks(module, self.own_hooks)]
        self.is_compiled = any(map(is_compiled, self.modules))
        self.is_sharded = any(map(is_sharded, self.modules))
        self.weights: list[Tensor] = [
            x for module in self.modules for x in tables_of(module)[0].values() if x is not None
        ]

    def users_hooks(self) -> list[Any]:
        """Return the forward hooks that the user has put on the model's submodules."""
        tables = [table for module in self.hooked for table in forward_hooks_of(module)]
        return [
            hook for table in tables for hook in [*table.values()] if hook not in self.own_hooks
        ]

    def kind_of_hooks(self) -> Hashable:
        """Return a key that stays the same when a hook is removed and added again."""
        hooks = [*self.users_hooks(), *(h for t in global_forward_hooks() for h in [*t.values()])]
        return frozenset(getattr(hook, "__code__", type(hook)) for hook in hooks)

    @functools.cached_property
    def flags(self) -> int:
        """Changes with `train()`, with checkpointing, and with any other switch on a module."""
        values = [
            value for m in self.modules for value in [*vars(m).values()] if type(value) in _FLAGS
        ]
        return hash(tuple([x if type(x) is str else not x for x in values]))

    def fingerprint(self) -> int:
        """Changes with the weights."""
        return hash(
            tuple((id(x), x.dtype, 0 if x.is_inference() else version_of(x)) for x in self.weights)
        )


def kind_of_call(args: Any, kwargs: Any, device: torch.device) -> Hashable:
    """Which arguments there are, and the values of those that are flags."""
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return _kind(args), _kind(kwargs), torch.is_grad_enabled(), autocast


def _kind(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.ndim, value.dtype
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return value if value.isidentifier() else str
    if isinstance(value, (int, float)):  # A count that changes with every batch is no flag.
        return type(value), value if value in (0, 1) else None
    if isinstance(value, Mapping):
        return frozenset((key, _kind(item)) for key, item in value.items())
    if isinstance(value, tuple):
        return tuple(map(_kind, value))
    return frozenset(map(type, value)) if isinstance(value, list) else type(value)


def kind_of_padding(real: Tensor) -> Hashable:
    batch, width = real.shape
    runs = (real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, 0]
    left, right = (bool((~real[:, column] & (runs > 0)).any()) for column in (0, -1))
    return left, right, bool((runs > 1).any()), bool((runs == 0).any()), batch == 1, batch == width


def labels_on(skipped: Tensor, arguments: list[Tensor]) -> Hashable:
    """For each argument with an integer for each token: whether any pad's could be a class."""
    return tuple(
        bool((x.cpu()[skipped] >= 0).any())
        for x in arguments
        if x.shape == skipped.shape and x.dtype in (torch.int64, torch.int32)
    )


def has_cache(args: Any, kwargs: Any) -> bool:
    """True if an argument is an object that the call may add to, as it does to a cache of keys."""
    return any(
        hasattr(value, "__dict__") and not callable(value) and not isinstance(value, _DATA)
        for value in (*args, *kwargs.values())
    )
