"""One real call of a model: whether it packs, whether a check is due, and what it warns of."""

import functools
import threading
import warnings
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.torch_private.autograd import is_in_backward
from ..._runtime.torch_private.tracing import is_recording
from ..._runtime.trees import map_nested, tensors_of
from ..folders import users_line
from .check import Check
from .finding import Found, may_be_a_pattern, real_tokens
from .guard import Guard
from .hooks import surround_hooks
from .layout import Layout, RunPadded
from .passes import run_as
from .snapshot import Generators, Snapshot
from .survey import Survey, kind_of_call, kind_of_padding, labels_on
from .tokens import Batch, Tokens

_FEWEST_PADS, _LEAST_PADDING = 50, 0.1
_MOST_KINDS = 256
# Estimates for a fast GPU, which no card has confirmed. The saved work must be twice the host's
# cost.
_FLOPS_BY_ITEMSIZE = {2: 400e12, 4: 50e12}
_HOST_SECONDS_A_MODULE = 2 * 60e-6


@dataclass
class _Passed:
    """A kind of call that has passed the check."""

    width: int
    weights: Hashable
    is_trained: bool = False  # A backward followed its last call, under the other guard.


@dataclass(eq=False)
class Skipping:
    """What the layers of one model share. Pickles name it, and hold only its first four fields."""

    mask: Callable[..., Any] | None
    check: bool
    weights: int  # How many each token meets.
    modules: int
    refusal: str | None = None
    has_found_mask: bool = False
    has_warned: bool = False
    backward_passes: int = 0  # An optimizer may change weights without raising their versions.
    passed: dict[Hashable, _Passed] = field(default_factory=dict)
    returned: dict[Hashable, set[Hashable]] = field(default_factory=dict)
    lock: Any = field(default_factory=threading.RLock)

    def __reduce__(self) -> tuple[Any, ...]:
        return Skipping, (self.mask, self.check, self.weights, self.modules)


class Call:
    """The outermost call of any of a model's wrapped modules. A check repeats all of it."""

    is_trial = False

    def __init__(
        self, owner: Skipping, module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        self.owner, self.module, self.inner, self.args, self.kwargs = (
            owner,
            module,
            inner,
            args,
            kwargs,
        )
        self.returned: set[Hashable] = set()
        self._needs_grad = torch.is_grad_enabled()
        self._refusal = owner.refusal
        self._layouts: dict[Hashable, tuple[Layout | None, Tensor]] = {}
        self._before: tuple[Snapshot, Generators] | None = None
        self._kind: Any = None
        self._passed: list[_Passed] = []

    def run(self) -> Any:
        try:
            result = run_as(self, self._forward)
        except RunPadded as reason:
            if self._before is None:
                raise
            for remembered in self._before:
                remembered.restore()
            self._refusal = f"{reason}"
            result = run_as(self, self._forward)
        # Only now: a call that fails padded too had bad arguments, and says nothing of the model.
        if self._refusal is not self.owner.refusal and self._refusal is not None:
            self._refuse()
        return result

    def _forward(self) -> Any:
        return self.inner(*self.args, **self.kwargs)

    def _refuse(self) -> None:
        with self.owner.lock:
            is_first, self.owner.refusal = self.owner.refusal is None, self._refusal
        if is_first:
            warnings.warn(
                f"skip_padding: this {type(self.module).__name__} {self._refusal}.\nIt runs padded "
                "from now on, with its own results and speed. Once the cause is gone, call "
                "skip_padding(model) again.",
                stacklevel=users_line()[1],
            )

    @functools.cached_property
    def _survey(self) -> Survey:
        return Survey(self.module)

    @property
    def own_hooks(self) -> Container[Any]:
        return self._survey.own_hooks

    def layout_for(self, site: str, found: Found, may_be_square: bool) -> Layout | None:
        """None where packing would not pay. Each mask is read once."""
        batch, width = found.sizes
        if batch * width <= _FEWEST_PADS or found.tokens.is_meta or is_recording():
            return None
        key = id(found.mask), found.name, batch, width
        if key not in self._layouts:
            self._layouts[key] = self._new_layout(found, may_be_square), found.mask
        return self._layouts[key][0]

    def _new_layout(self, found: Found, may_be_square: bool) -> Layout | None:
        device, slots = found.tokens.device, found.sizes[0] * found.sizes[1]
        if not self._pays(slots, device) or (real := real_tokens(found)) is None:
            return None
        pads = slots - int(real.count_nonzero())
        if pads < max(_FEWEST_PADS, _LEAST_PADDING * slots) or not self._pays(pads, device):
            return None
        if not may_be_square and may_be_a_pattern(found, real):
            return None
        layout = Layout(real, device)
        return layout if layout.skipped_count > 1 else None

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
        layout = None if self._refusal else self.layout_for(site, found, may_be_square)
        if layout is None or self._survey.is_compiled:
            return None
        if self._survey.is_sharded:
            self._refusal = (
                "is sharded, and its ranks would reach their collectives at different times"
            )
        if any(map(nn.parameter.is_lazy, self._survey.weights)):  # This call makes them.
            return None
        if self._before is None and not self._refusal:
            self._prepare(found.tokens.device)
        if self.owner.check and not self._refusal and not is_in_backward():
            with self.owner.lock:
                self._check_if_due(site, found, layout)
        if self._refusal:
            return None
        guard = Guard(functools.partial(_note_backward, self.owner, self._passed)).watch
        watch = guard if self.owner.check else None
        return Batch(layout, watch, frozenset(self.returned), is_guarded=self.owner.check)

    def leaving(self, tokens: Tokens) -> Tensor:
        if tokens.was_read and tokens.data.requires_grad:
            self.returned.add(tokens.origin)
        return tokens.padded()

    def _prepare(self, device: torch.device) -> None:
        surround_hooks(self._survey.hooked)
        objects = map_nested(lambda x: None, Tensor, (self.args, self.kwargs))
        self._before = Snapshot(objects, depth=4), Generators(device)
        self._kind = type(self.module), kind_of_call(self.args, self.kwargs, device)
        if len(self.owner.returned) > _MOST_KINDS:
            self.owner.returned.clear()
        self.returned = self.owner.returned.setdefault(self._kind, set())

    def _kind_at(self, site: str, found: Found, layout: Layout) -> Hashable:
        labels = labels_on(layout.skipped, list(tensors_of((self.args, self.kwargs)).values()))
        where = site, found.name, found.time_first
        return self._kind, self._survey.flags(), where, kind_of_padding(layout.real), labels

    def _check_if_due(self, site: str, found: Found, layout: Layout) -> None:
        owner, kind = self.owner, self._kind_at(site, found, layout)
        weights = self._survey.fingerprint(), owner.backward_passes
        passed = owner.passed.get(kind)
        if passed is not None and (self.module.training or passed.is_trained):
            passed.weights = weights
        if owner.refusal:  # Another thread's check failed while this one waited.
            self._refusal = owner.refusal
            return
        if passed is None or layout.width >= 2 * passed.width or passed.weights != weights:
            try:
                with torch.set_grad_enabled(self._needs_grad):
                    sites = Check(self, self._survey.weights, found.tokens.device).run()
            except RunPadded as reason:
                self._refusal = f"{reason}"
                return
            if len(owner.passed) > _MOST_KINDS:
                owner.passed.clear()
            owner.passed |= {self._kind_at(*at): _Passed(at[2].width, weights) for at in sites}
            passed = owner.passed[kind] = _Passed(layout.width, weights)
        passed.is_trained = False
        self._passed.append(passed)


def _note_backward(owner: Skipping, kinds: list[_Passed]) -> None:
    owner.backward_passes += 1
    for passed in kinds:
        passed.is_trained = True
