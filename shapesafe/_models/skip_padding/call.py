"""One real call of a model: whether it packs, whether a check is due, and what it warns of."""

import functools
import warnings
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.frames import users_line
from ..._runtime.torch_private.autograd import (
    is_in_backward,
    is_in_custom_forward,
    next_node_number,
)
from ..._runtime.torch_private.tracing import function_mode_is_active, is_recording, version_of
from ..._runtime.trees import nested, tensors_of
from ..find_mask import Found, may_be_a_pattern, real_tokens
from .check import Check, Pads
from .followed import Followed, Origin, follow, release
from .guard import Guard
from .hooks import surround_hooks
from .layout import Layout, RunPadded
from .passes import run_as
from .recompute import Decisions
from .survey import Survey, has_cache, kind_of_call, kind_of_padding, labels_on
from .tokens import Batch, Tokens

_FEWEST_PADS, _LEAST_PADDING = 50, 0.1
_MOST_KINDS = 256
# Estimates for a fast GPU, which no card has confirmed. The saved work must be twice the host's
# cost.
_FLOPS_BY_ITEMSIZE = {2: 400e12, 4: 50e12}
_HOST_SECONDS_A_MODULE = 2 * 60e-6
# A call has saved something if its packed tokens met this share of the weights.
_LEAST_WEIGHTS = 0.01
# How many calls in a row may save nothing before the warning: where the cause lies in the model,
# where it may lie in the batches, and where earlier calls did save.
_IDLE_BY_MODEL, _IDLE_BY_BATCH, _IDLE_AFTER_SAVING = 3, 10, 100

_LITTLE_PADDING = (
    f"its batches have too little padding: under {_LEAST_PADDING:.0%}, or under {_FEWEST_PADS} pads"
)
_NO_RULES = (
    "its work is in operators that mix tokens, such as convolutions and RNNs, which get padded "
    "tensors"
)


@dataclass
class _Passed:
    """A kind of call that has passed the check."""

    width: int
    weights: Hashable
    changes_state: bool
    is_trained: bool = False  # A backward followed its last call, under the other guard.


@dataclass(eq=False)
class Skipping:
    """What the layers of one model share. Pickles name it, and hold only its first four fields."""

    mask: Callable[..., Any] | None
    check: bool
    weights: int  # The number of parameters outside embeddings, to estimate the work saved.
    modules: int
    passed: dict[Hashable, _Passed] = field(default_factory=dict)
    refused: dict[Hashable, str] = field(default_factory=dict)  # The reason, by kind of call.
    returned: dict[Hashable, set[Hashable]] = field(default_factory=dict)
    decisions: Decisions = field(default_factory=Decisions)
    backward_passes: int = 0  # An optimizer may change weights without raising their versions.
    # These decide the warnings.
    has_found_mask: bool = False
    has_saved: bool = False
    has_warned: bool = False
    has_warned_of_refusal: bool = False
    idle_calls: int = 0
    misfit: str | None = None
    outside_site: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Skipping, (self.mask, self.check, self.weights, self.modules)

    def __copy__(self) -> "Skipping":
        return self  # The copy in a trial belongs to the same calls.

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
        if not self.has_warned_of_refusal:
            self.has_warned_of_refusal = self.has_warned = True
            warnings.warn(
                f"skip_padding: this {type(module).__name__} {reason}.\nCalls of this kind run "
                "padded, with the model's own results and speed. Other kinds are checked anew.",
                stacklevel=users_line()[1],
            )

    def _warn(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(message, stacklevel=users_line()[1])


class Call:
    """A call of the model, or of a submodule in `generate()` or in a checkpoint's second pass."""

    is_trial = False

    def __init__(
        self, owner: Skipping, module: nn.Module, enter: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        self.owner, self.module, self.enter = owner, module, enter
        self.args, self.kwargs = args, kwargs
        self.allows_fast_path = not function_mode_is_active()
        self.returned: set[Hashable] = set()
        self.why_not: str | None = None  # Why a mask that was found saved nothing.
        self._needs_grad = torch.is_grad_enabled()
        self._has_backward = self._needs_grad or is_in_custom_forward()
        self._first_node = next_node_number() - 1  # A reentrant checkpoint has made its own.
        self._layouts: dict[Hashable, tuple[Layout | None, Tensor]] = {}
        self._batches: list[Batch] = []
        self._kind: Any = None
        self._versions: list[tuple[Tensor, int]] = []
        self._first_site: tuple[str, Found, Layout] | None = None
        self._passed: dict[Hashable, _Passed] = {}
        self._pads: dict[str, Pads] = {}
        self._refusal: tuple[Hashable, str] | None = None

    @property
    def has_packed(self) -> bool:
        return bool(self._batches)

    @property
    def has_saved(self) -> bool:
        products = sum(batch.products for batch in self._batches)
        return self.has_packed and products >= _LEAST_WEIGHTS * self.owner.weights

    def run(self, forward: Callable[..., Any]) -> Any:
        arguments = self.module, forward, self.args, self.kwargs
        try:
            result = run_as(self, self.enter, *arguments)
        except RunPadded as reason:
            self._give_up(reason)
            result = run_as(self, self.enter, *arguments)
        # Only now: a call that fails padded too had bad arguments, and says nothing of the model.
        if self._refusal is not None:
            self._remember_refusal(*self._refusal)
        for passed in self._passed.values():
            if passed.changes_state:  # The check has seen what the call does to its own weights.
                passed.weights = self._weights()
        if self._pads:
            self._follow(result)
        return result

    def _give_up(self, reason: RunPadded) -> None:
        """Prepare to run a call again, padded, that has stopped halfway. Raise if it cannot be."""
        if self._first_site is None:
            raise reason
        kind = self._kind_at(*self._first_site), self._survey.kind_of_hooks()
        self._refusal, self._pads, self._batches = (kind, f"{reason}"), {}, []
        if self._changes_state() or any(version_of(x) != was for x, was in self._versions):
            self.owner.refused[kind] = f"{reason}"
            raise RuntimeError(
                f"skip_padding: this {type(self.module).__name__} {reason}. It cannot start again "
                "padded, since it may already have changed a cache, an argument or its own state."
                "\nCalls of this kind run padded from now on. To run padded from the start, do "
                "not call skip_padding, or call shapesafe.unpatch(model)."
            ) from None

    def _changes_state(self) -> bool:
        is_stateful = any(passed.changes_state for passed in self._passed.values())
        return is_stateful or has_cache(self.args, self.kwargs)

    def _remember_refusal(self, kind: Hashable, reason: str) -> None:
        if len(self.owner.refused) > _MOST_KINDS:
            self.owner.refused.clear()
        self.owner.refused[kind] = reason
        self.owner.warn_of_refusal(self.module, reason)

    def _follow(self, result: Any) -> None:
        """Follow the outputs whose pads are not the padded model's. A misuse repeats the check."""
        layouts = dict.fromkeys(batch.layout for batch in self._batches)
        forget = functools.partial(_forget, self.owner, list(self._passed))
        origin = Origin(type(self.module).__name__, [~each.real for each in layouts], forget)
        for path, x in tensors_of(result).items():
            pads = self._pads.get(path)
            if pads is None or (x.shape, x.dtype) != (pads.other.shape, pads.other.dtype):
                continue
            if type(x) is Tensor and (not pads.were_equal or x.detach()[pads.where].any()):
                follow(x, pads.where, pads.other, origin)
        self._pads = {}

    @functools.cached_property
    def _survey(self) -> Survey:
        return Survey(self.module)

    @property
    def own_hooks(self) -> Container[Any]:
        return self._survey.own_hooks

    def layout_for(self, site: str, found: Found, may_be_square: bool) -> Layout | None:
        """Return None where packing would not pay. Each mask is read once."""
        batch, width = found.sizes
        if found.tokens.is_meta or is_recording():
            return self._decline("its tokens have no values, or are being traced")
        if batch * width <= _FEWEST_PADS:
            return self._decline(_LITTLE_PADDING)
        key = id(found.mask), found.name, batch, width
        if key not in self._layouts:
            self._layouts[key] = self._new_layout(found, may_be_square), found.mask
        return self._layouts[key][0]

    def _decline(self, why: str) -> Any:
        self.why_not = self.why_not or why
        return None

    def _new_layout(self, found: Found, may_be_square: bool) -> Layout | None:
        device, slots = found.tokens.device, found.sizes[0] * found.sizes[1]
        too_fast = f"on {device.type}, its padding takes less time than skipping it would"
        if not self._pays(slots, device):
            return self._decline(too_fast)
        if (real := real_tokens(found)) is None:
            return self._decline(f"the values of its `{found.name}` do not mark padding")
        pads = slots - int(real.count_nonzero())
        if pads < max(_FEWEST_PADS, _LEAST_PADDING * slots):
            return self._decline(_LITTLE_PADDING)
        if not self._pays(pads, device):
            return self._decline(too_fast)
        if not may_be_square and may_be_a_pattern(found, real):
            return self._decline(f"its `{found.name}` is square, and may be a causal mask")
        layout = Layout(real, device)
        return layout if layout.count < slots else self._decline(_LITTLE_PADDING)

    def _pays(self, pads: int, device: torch.device) -> bool:
        if device.type == "cpu":
            return True
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        is_half = torch.is_autocast_enabled(device.type) or any(
            x.itemsize < 4 for x in self._survey.weights[:1]
        )
        saved = 2 * self.owner.weights * pads / _FLOPS_BY_ITEMSIZE[2 if is_half else 4]
        return saved > self.owner.modules * _HOST_SECONDS_A_MODULE

    def batch_for(self, site: str, found: Found, may_be_square: bool) -> Batch | None:
        layout = self.layout_for(site, found, may_be_square)
        if layout is None:
            return None
        if is_in_backward():
            packs = self.owner.decisions.packed(site, layout)
            self._prepare(found.tokens.device)
        else:
            packs = self._may_pack(site, found, layout)
        if self._has_backward:
            self.owner.decisions.note(site, layout, self._first_node, packs)
        if not packs:
            return None
        self.why_not = _NO_RULES
        self._first_site = self._first_site or (site, found, layout)
        if type(found.tokens) is Followed:
            release(found.tokens)
        guard = Guard(functools.partial(_note_backward, self.owner, self._passed)).watch
        batch = Batch(layout, guard if self.owner.check else None, frozenset(self.returned))
        batch.is_guarded, batch.has_backward = self.owner.check, self._has_backward
        self._batches.append(batch)
        return batch

    def note_padded(self, site: str, found: Found, may_be_square: bool) -> None:
        """Record that these tokens stay padded, for a checkpoint that repeats the call."""
        if (layout := self.layout_for(site, found, may_be_square)) is not None:
            self.owner.decisions.note(site, layout, self._first_node, packs=False)

    def leaving(self, tokens: Tokens) -> Tensor:
        if tokens.was_read and tokens.data.requires_grad:
            self.returned.add(tokens.origin)
        return tokens.padded()

    def _may_pack(self, site: str, found: Found, layout: Layout) -> bool:
        owner, survey = self.owner, self._survey
        if self._refusal is not None or any(map(nn.parameter.is_lazy, survey.weights)):
            return False
        if survey.is_compiled:
            return bool(self._decline("it holds a compiled module, which runs padded"))
        if survey.is_sharded:
            reason = "is sharded, and its ranks would reach their collectives at different times"
            self._refusal = None, reason
            return False
        self._prepare(found.tokens.device)
        kind = self._kind_at(site, found, layout) if owner.check or owner.refused else None
        for key in (kind, (kind, survey.kind_of_hooks())) if owner.refused else ():
            if (known := owner.refused.get(key)) is not None:
                self._refusal = key, known
                return False
        if owner.check:
            try:
                self._check_if_due(kind, layout, found.tokens.device)
            except RunPadded as reason:
                self._refusal = kind, f"{reason}"
                return False
        # No check runs a user's hook. One that changes tokens makes the call start again.
        if survey.hooked and survey.users_hooks() and self._changes_state():
            return bool(self._decline("it has hooks of yours, and updates a cache or a buffer"))
        return True

    def _prepare(self, device: torch.device) -> None:
        if self._kind is not None:
            return
        surround_hooks(self._survey.hooked)
        tensors = [x for x in nested(Tensor, (self.args, self.kwargs)) if not x.is_inference()]
        self._versions = [(x, version_of(x)) for x in tensors]
        call = kind_of_call(self.args, self.kwargs, device)
        self._kind = type(self.module), call, self.allows_fast_path
        if len(self.owner.returned) > _MOST_KINDS:
            self.owner.returned.clear()
        self.returned = self.owner.returned.setdefault(self._kind, set())

    def _kind_at(self, site: str, found: Found, layout: Layout) -> Hashable:
        labels = labels_on(layout.skipped, list(tensors_of((self.args, self.kwargs)).values()))
        where = site, found.name, found.time_first
        return self._kind, self._survey.flags, where, kind_of_padding(layout.real), labels

    def _weights(self) -> Hashable:
        return self._survey.fingerprint(), self.owner.backward_passes

    def _check_if_due(self, kind: Hashable, layout: Layout, device: torch.device) -> None:
        owner, weights = self.owner, self._weights()
        passed = owner.passed.get(kind)
        if passed is not None and (self.module.training or passed.is_trained):
            passed.weights = weights
        if passed is None or layout.width >= 2 * passed.width or passed.weights != weights:
            sites, self._pads, changes = Check(self, self._needs_grad, device).run()
            if len(owner.passed) > _MOST_KINDS:
                owner.passed.clear()
            passed = _Passed(layout.width, weights, changes)
            others = {self._kind_at(*at): _Passed(at[2].width, weights, changes) for at in sites}
            owner.passed |= others | {kind: passed}
        passed.is_trained = False
        self._passed[kind] = passed


def _note_backward(owner: Skipping, kinds: dict[Hashable, _Passed]) -> None:
    owner.backward_passes += 1
    for passed in kinds.values():
        passed.is_trained = True


def _forget(owner: Skipping, kinds: list[Hashable]) -> None:
    for kind in kinds:
        owner.passed.pop(kind, None)
