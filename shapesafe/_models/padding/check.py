"""The check: a plain pass, a packed one, and one with noise on the stand-in must all agree."""

import gc
import sys
import traceback
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..._runtime.trees import map_nested
from .comparing import Output, first_difference, has_only_padding, has_values, outputs_of
from .finding import Found
from .guard import LEFT_PADDING
from .layout import Layout, RunPadded
from .passes import run_as
from .places import Places
from .snapshot import Generators, Snapshot
from .tokens import Batch, Tokens
from .watching import Steady, Watch, refuse_gradients


class Subject(Protocol):
    """The call that is checked."""

    owner: Any
    module: nn.Module
    inner: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    returned: set[Any]

    @property
    def own_hooks(self) -> Container[Any]: ...

    def layout_for(self, site: str, found: Found, may_be_square: bool) -> Layout | None: ...


class _Trial:
    """One pass. It leaves the model, its arguments and the generators as they were."""

    is_trial = True

    def __init__(
        self, check: "Check", packs: bool, noisy: bool = False, logs: bool = False
    ) -> None:
        self.owner, self._call = check.call.owner, check.call
        self.own_hooks = check.call.own_hooks
        self._packs, self._logs = packs, logs
        self._noise = torch.Generator().manual_seed(0) if noisy else None
        self._watch = Watch(check.snapshots)
        self._known: dict[int, tuple[Layout, Places]] = {}
        self._held: list[Tensor] = []  # So that no other tensor gets one of their ids.
        self._alive: list[Any] = []
        self.layouts: list[Layout] = []
        self.sites: list[tuple[str, Found, Layout]] = []
        self.log: list[tuple[nn.Module | None, str, dict[str, Output]]] = []
        try:
            self.outputs = outputs_of(self._run(check), self._known)
            self._held.clear()
            self.state = self._state(check.snapshots[0])
        finally:
            for remembered in *check.snapshots, check.generators:
                remembered.restore()

    def _run(self, check: "Check") -> Any:
        copies: dict[int, Tensor] = {}  # A forward may change its arguments in place.
        args, kwargs = map_nested(
            lambda x: copies.setdefault(id(x), x.clone()),
            Tensor,
            (self._call.args, self._call.kwargs),
        )
        with ExitStack() as stack:
            # No backward follows, so the graph need keep no activation.
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(lambda x: None, refuse_gradients)
            )
            stack.enter_context(check.steady)
            stack.enter_context(self._watch)
            return run_as(self, lambda: self._call.inner(*args, **kwargs))

    def _state(self, model: Snapshot) -> dict[str, Output]:
        changes = model.changes()
        for path, value in changes.items():
            if self._watch.has_reached(value):
                raise RunPadded(
                    f"keeps something made from its tokens in `{path}`, padding and all"
                )
        if any(ref() is not None for ref in self._alive):
            gc.collect()
            if any(ref() is not None for ref in self._alive):
                raise RunPadded("keeps its tokens after the call, as a cache does")
        kept = {k: v for k, v in changes.items() if isinstance(v, (Tensor, int, float))}
        return {k: Output(x.clone()) for k, (x, _) in outputs_of(kept, {}).items()}

    def batch_for(self, site: str, found: Found, may_be_square: bool) -> Batch | None:
        layout = self._call.layout_for(site, found, may_be_square)
        if layout is None:
            return None
        if not self._packs:
            self._watch.follow(found.tokens)
            return None
        self.layouts.append(layout)
        self.sites.append((site, found._replace(tokens=found.tokens.detach()), layout))
        on_unpacking = self._note if self._logs else None
        disturb = self._disturb if self._noise else None
        return Batch(
            layout, disturb, frozenset(self._call.returned), on_unpacking, alive=self._alive
        )

    def leaving(self, tokens: Tokens) -> Tensor:
        if tokens.was_read and tokens.data.requires_grad:
            self._call.returned.add(tokens.origin)
        self._held.append(padded := tokens.padded())
        self._known[id(padded)] = tokens.batch.layout, tokens.places
        return padded

    def _disturb(self, tokens: Tokens) -> None:
        layout, values = tokens.batch.layout, tokens.data.detach()
        if values.is_floating_point() and values.numel():
            row = layout.by_token(values, tokens.places, tokens.shape)[layout.stand_in]
            noise = torch.randn(row.shape, generator=self._noise, device="cpu").to(row)
            row.copy_(noise * (4 * values.abs().mean() + 0.01))

    def _note(self, func: Any, result: Any) -> None:
        outputs = outputs_of(map_nested(Tokens.unpacked, Tokens, result), {})
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        copies = {k: Output(x.clone()) for k, (x, _) in outputs.items()}
        self.log.append((_first_module(frames), getattr(func, "__name__", "an operator"), copies))


class Check:
    def __init__(self, call: Subject, weights: Sequence[Tensor], device: torch.device) -> None:
        self.call = call
        objects = map_nested(lambda x: None, Tensor, (call.args, call.kwargs))
        self.snapshots = Snapshot(call.module, depth=1), Snapshot(objects, depth=4)
        self.generators, self.steady = Generators(device), Steady(weights)
        self._rounding = _rounding(weights, device)

    def run(self) -> list[tuple[str, Found, Layout]]:
        """The places where tokens were packed. It raises `RunPadded` if that changed the result."""
        try:
            return self._run()
        except Exception as error:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            where = self._named(_first_module(reversed(frames)))
            if isinstance(error, RunPadded):
                raise RunPadded(f"{error}{where}") from None
            first_line = f"{error}".partition("\n")[0]
            raise RunPadded(
                f"raised {type(error).__name__} in the check{where}: {first_line}"
            ) from None

    def _run(self) -> list[tuple[str, Found, Layout]]:
        plain = _Trial(self, packs=False)
        if not has_values(plain.outputs):
            raise RunPadded("returns no finite tensor or number, so there is nothing to check")
        packed = _Trial(self, packs=True)
        # Sums come in another order, and their rounding grows from layer to layer.
        what = self._difference(plain, packed, max(1e-4, 8 * self._rounding))
        for path, (x, _) in () if what else plain.outputs.items():
            if x.is_floating_point() and has_only_padding(x, packed.outputs[path].where):
                raise RunPadded(
                    "gives zeros on all real tokens, so its mask must have the other polarity. "
                    "Pass mask= a function that is True on real tokens"
                )
        del plain
        # Only a mixture of experts rounds differently now, as its experts get other rows.
        what = what or self._difference(
            packed, _Trial(self, True, noisy=True), max(2e-5, 2 * self._rounding)
        )
        if what:
            is_left = any(not layout.real[:, 0].all() for layout in packed.layouts)
            advice = f". {LEFT_PADDING}" * (is_left and "loss" in what)
            raise RunPadded(f"{self._culprit()}, which changes {what}{advice}")
        return packed.sites

    def _difference(self, a: _Trial, b: _Trial, tolerance: float) -> str | None:
        if (path := first_difference(a.outputs, b.outputs, b.layouts, tolerance)) is not None:
            return f"its output `{path}`" if path else "its output"
        if (path := first_difference(a.state, b.state, (), tolerance)) is not None:
            return f"its attribute `{path}`"
        return None

    def _culprit(self) -> str:
        """The first operator whose result on real tokens follows the stand-in."""
        quiet, noisy = (_Trial(self, True, noisy, logs=True) for noisy in (False, True))
        tolerance = max(2e-5, 2 * self._rounding)
        for (module, name, a), (_, _, b) in zip(quiet.log, noisy.log, strict=False):
            if first_difference(a, b, quiet.layouts, tolerance) is not None:
                return f"reads its padding{self._named(module)}, with {name}"
        return f"reads its padding{self._named(self.call.module)}, or writes through a view"

    def _named(self, module: nn.Module | None) -> str:
        if module is None:
            return ""
        names = [name for name, other in self.call.module.named_modules() if other is module]
        kind = type(module).__name__
        return f" in `{names[0]}` ({kind})" if names and names[0] else f" in {kind}"


def _first_module(frames: Iterable[FrameType]) -> nn.Module | None:
    """Of those that belong to the pass, and not to its caller."""
    for frame in frames:
        if isinstance(owner := frame.f_locals.get("self"), nn.Module):
            return owner
    return None


def _rounding(weights: Sequence[Tensor], device: torch.device) -> float:
    """The coarsest precision that the model computes in."""
    dtypes = {x.dtype for x in weights if x.is_floating_point() and x.itemsize > 1} | {
        torch.float64
    }
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    if device.type == "cuda":  # TF32, which cuDNN uses by default, has float16's precision.
        dtypes.add(torch.float16)
    return max(torch.finfo(dtype).eps for dtype in dtypes)
