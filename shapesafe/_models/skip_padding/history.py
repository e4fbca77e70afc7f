"""Remembers a model's calls: which kinds passed the check or were refused, and what it warned of.

Calls are of one *kind* if they have the same arguments, flags and sort of padding.
"""

import collections
import enum
import functools
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..._runtime.frames import users_line
from ..._runtime.model_copy import OwnHooks
from ..._runtime.torch_private.autograd import running_node_number
from ..._runtime.torch_private.modules import (
    forward_hooks_of,
    global_forward_hooks,
    has_hooks,
    is_compiled,
    is_sharded,
    tables_of,
)
from ..._runtime.torch_private.tracing import version_of
from ..._runtime.trees import Args, Function, Kwargs
from .layout import Layout

_MOST_KINDS, _MOST_DECISIONS = 256, 4096
# How many calls in a row may save nothing before the warning: where the cause lies in the model,
# where it may lie in the batches, and where earlier calls did save.
_IDLE_BY_MODEL, _IDLE_BY_BATCH, _IDLE_AFTER_SAVING = 3, 10, 100
# A number counts only as zero or not, since it may change with every batch.
_FLAGS = frozenset({bool, int, float, str})
_DATA = (Tensor, Mapping, tuple, enum.Enum)


@dataclass
class Passed:
    """Records the width and the weights with which a kind of call passed the check."""

    width: int
    weights: Hashable
    changes_state: bool
    is_trained: bool = False  # A backward followed its last call, under the other guard.
    differing: frozenset[str] | None = None  # After a short check: see `try_short_rows`.


class Decisions:
    """Records whether the latest forward passes packed their tokens, by module and mask.

    A checkpoint's second pass, in backward, must do as its first did. Dropout draws one number for
    each value, so a packed pass and a padded one drop different values.
    """

    def __init__(self) -> None:
        self.sites: set[str] = set()  # The modules that have ever packed with gradients on.
        self._made = collections.deque[tuple[int, int, bool]](maxlen=_MOST_DECISIONS)

    def note(self, site: str, layout: Layout, first_node: int, packs: bool) -> None:
        """Record a pass whose nodes in the graph have numbers from `first_node` on."""
        if packs:
            self.sites.add(site)
        self._made.append((_key(site, layout), first_node, packs))

    def packed(self, site: str, layout: Layout) -> bool:
        """Return what the pass did that backward is now repeating."""
        key, node = _key(site, layout), running_node_number()
        passes = [(first, packs) for other, first, packs in [*self._made] if other == key]
        earlier = [packs for first, packs in passes if first <= node]
        return earlier[-1] if earlier else bool(passes) and passes[-1][1]


def _key(site: str, layout: Layout) -> int:
    return hash((site, layout.width, bytes(layout.real.reshape(-1).tolist())))


@dataclass(eq=False)
class History:
    """Remembers one model's calls, for all of its layers. A pickle holds the first four fields."""

    mask: Function | None
    check: bool
    weights: int  # The number of parameters outside embeddings, to estimate the work saved.
    modules: int  # The number of modules, to estimate the host's time.
    passed: dict[Hashable, Passed] = field(default_factory=dict)
    # The reason, by the kind of call and, if they may be the cause, the kind of the user's hooks.
    refused: dict[tuple[Hashable, Hashable], str] = field(default_factory=dict)
    returned: dict[Hashable, set[Hashable]] = field(default_factory=dict)
    decisions: Decisions = field(default_factory=Decisions)
    backward_passes: int = 0  # An optimizer may change weights without raising their versions.
    checked_after: int = 0  # How many backward passes came before the last check.
    rounding: float = 0.0  # The precision of a softmax that is masked and normalised again.
    # Only `work_skipped` sets it. Each call adds why it saved nothing, or None, and does not warn.
    outcomes: list[str | None] | None = None
    # These decide the warnings.
    has_found_mask: bool = False
    has_saved: bool = False
    has_warned: bool = False
    has_warned_of_refusal: bool = False
    idle_calls: int = 0
    misfit: str | None = None
    outside_site: str | None = None

    def __copy__(self) -> "History":
        return self  # The copy in a trial belongs to the same calls.

    def limit_size(self) -> None:
        """Empty each table that has grown too large. Its kinds of call are then checked again."""
        for table in self.passed, self.refused, self.returned:
            if len(table) > _MOST_KINDS:
                table.clear()

    def saved_nothing(self, module: nn.Module, why: str, is_lasting: bool = False) -> None:
        """Count a call that saved nothing, and warn if there have been too many in a row."""
        self.idle_calls += 1
        most = _IDLE_BY_MODEL if is_lasting else _IDLE_BY_BATCH
        if self.idle_calls >= (_IDLE_AFTER_SAVING if self.has_saved else most):
            self._warn(
                f"skip_padding has saved nothing in the last {self.idle_calls} calls of "
                f"{type(module).__name__}: {why}."
            )

    def warn_of_no_mask(self, module: nn.Module) -> None:
        name = type(module).__name__
        if self.misfit:
            self._warn(
                f"skip_padding found no mask that it can use in this call of {name}, so it ran "
                f"padded: {self.misfit}.\nIf that mask does describe the tokens of a submodule, "
                "call skip_padding on that submodule, with mask= a function that gives it."
            )
        else:
            self._warn(
                f"skip_padding found no mask in this call of {name}, so it ran padded. It looks "
                "for an attention_mask, lengths or a *padding_mask, in the arguments of the model "
                "and its submodules.\nPass the mask, or say where it is: "
                "skip_padding(model, mask=lambda tokens, *others: tokens != 0)."
            )

    def warn_of_refusal(self, module: nn.Module, reason: str) -> None:
        if not self.has_warned_of_refusal and self.outcomes is None:
            self.has_warned_of_refusal = self.has_warned = True
            warnings.warn(
                f"skip_padding: this {type(module).__name__} {reason}.\nCalls of this kind run "
                "padded, with the model's own results and speed. Other kinds are checked anew.",
                stacklevel=users_line()[1],
            )

    def _warn(self, message: str) -> None:
        if not self.has_warned and self.outcomes is None:
            self.has_warned = True
            warnings.warn(message, stacklevel=users_line()[1])


class Survey:
    """Describes a model at the start of a call: its hooks, its flags and its weights."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules())
        self.own_hooks = OwnHooks(self.modules)
        self.hooked = [module for module in self.modules[1:] if has_hooks(module, self.own_hooks)]
        self.is_compiled = any(map(is_compiled, self.modules))
        self.is_sharded = any(map(is_sharded, self.modules))
        self.weights: list[Tensor] = [
            x for module in self.modules for x in tables_of(module)[0].values() if x is not None
        ]

    def users_hooks(self) -> list[Function]:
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
        """Return a key that changes with `train()`, checkpointing, or any switch on a module."""
        values = [
            value for m in self.modules for value in [*vars(m).values()] if type(value) in _FLAGS
        ]
        return hash(tuple([x if type(x) is str else not x for x in values]))

    def fingerprint(self) -> int:
        """Return a key that changes with the weights."""
        return hash(
            tuple((id(x), x.dtype, 0 if x.is_inference() else version_of(x)) for x in self.weights)
        )


def kind_of_call(args: Args, kwargs: Kwargs, device: torch.device) -> Hashable:
    """Return a key for which arguments there are, and the values of those that are flags."""
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return _kind(args), _kind(kwargs), torch.is_grad_enabled(), autocast


def _kind(value: object) -> object:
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
    """Return a key for where the padding lies: left, right, between tokens, or in whole rows."""
    batch, width = real.shape
    runs = (real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, 0]
    left, right = (bool((~real[:, column] & (runs > 0)).any()) for column in (0, -1))
    return left, right, bool((runs > 1).any()), bool((runs == 0).any()), batch == 1, batch == width


def labels_on(skipped: Tensor, arguments: list[Tensor]) -> Hashable:
    """Say, for each argument with an integer for each token, if a pad's could be a class."""
    return tuple(
        bool((x.cpu()[skipped] >= 0).any())
        for x in arguments
        if x.shape == skipped.shape and x.dtype in (torch.int64, torch.int32)
    )


def has_cache(args: Args, kwargs: Kwargs) -> bool:
    """Return True if an argument is an object that the call may add to, such as a cache."""
    return any(
        hasattr(value, "__dict__") and not callable(value) and not isinstance(value, _DATA)
        for value in (*args, *kwargs.values())
    )
