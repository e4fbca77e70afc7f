"""Runs a call as a trial, at other sizes: for the shapes of its outputs, or for their values."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..._align import fit
from ..._runtime.torch_private import dispatch
from ..._runtime.trees import tensors_of, values_of
from ..._runtime.trial import Trial, is_out_of_memory
from ..wrap import Order, drop_layers
from .calls import Call, Follower
from .flow import Flow, NoCollectives, held_tensors
from .quick_meta import QuickMeta
from .trace import NotCopied, Trace

Sizes = tuple[int, ...]
Shapes = dict[str, Sizes | None]  # By path. An output that is no tensor has None.
Result = TypeVar("Result")
Watch = Callable[[nn.Module, Call], Any]  # Makes the mode that watches one pass of a copy.


class _Way(NamedTuple):
    device: str | None  # None for the model's own.
    creates_on_meta: bool = False  # For a forward that makes tensors with no device=.


_ON_META = _Way("meta"), _Way("meta", creates_on_meta=True)
_ON_CPU, _ON_OWN_DEVICE = _Way("cpu"), _Way(None)


class Outcome(NamedTuple):
    shapes: Shapes | None
    error: Exception | None
    trace: Any  # What watched the pass, if anything did.


class Prober:
    """Runs one call of one model, each time in the cheapest way that the model allows."""

    def __init__(
        self,
        module: nn.Module,
        method: str,
        call: Call,
        axes: tuple[int, ...],
        followers: dict[str, Follower],
        tries_meta: bool = True,
        is_alone: bool = False,
    ) -> None:
        """With `is_alone`, other ranks may not be probing, so a collective fails the pass."""
        self.module, self.method, self.call = module, method, call
        self.axes, self.followers = axes, followers
        self.sizes: Sizes = tuple(call.input().shape[axis] for axis in axes)
        tensors = (*module.parameters(), *module.buffers(), *call.tensors().values())
        self.has_values = not any(x.is_meta for x in tensors)
        # A bad index kills a CUDA context, so the model's own device comes last.
        self._real_ways = [_ON_CPU] if all(x.is_cpu for x in tensors) else [_ON_CPU, _ON_OWN_DEVICE]
        self._ways = list(_ON_META) if tries_meta or not self.has_values else []
        if self.has_values:
            self._ways += self._real_ways
        self._scopes: list[Any] = [NoCollectives()] if is_alone else []
        self._trials: dict[str | None, Trial] = {}
        self._quick = QuickMeta()
        self._shapes: dict[Sizes, Shapes | None] = {}

    @property
    def is_cheap(self) -> bool:
        """True if a pass needs no memory."""
        return self._ways[0] in _ON_META

    def real_error(self) -> Exception | None:
        """Return the given call's error. A copy on meta sees no index that is out of range."""
        if not self.has_values:
            return None
        return self._in_turn(list(self._real_ways), self.sizes, None, _needs_device).error

    def shapes_at(self, sizes: Sizes) -> Shapes | None:
        """Return the outputs' shapes, or None where the model fails."""
        if min(sizes) < 1:
            return None
        if sizes not in self._shapes:
            self._shapes[sizes] = self._in_turn(self._ways, sizes, None, _needs_values).shapes
        return self._shapes[sizes]

    def trace_at(self, sizes: Sizes) -> Outcome:
        """Return the pass with its `Trace`. A failure is the real model's, not one of meta."""
        ways = list(self._ways)
        outcome = self._in_turn(
            ways, sizes, lambda model, call: Trace(model, call.input(), self.module), lambda _: True
        )
        self._shapes[sizes] = outcome.shapes
        if outcome.error is None:
            self._ways = ways
        return outcome

    def flow_at(self, sizes: Sizes, earlier: Flow | None = None) -> Flow | None:
        """Return how values flow through a pass, or None where the model fails."""

        def watch(model: nn.Module, call: Call) -> Flow:
            return Flow(call, self.axes, self.followers, earlier)

        outcome = self._in_turn(self._ways, sizes, watch, _needs_values)
        self._shapes[sizes] = outcome.shapes
        return None if outcome.error else outcome.trace

    def values_after(
        self, calls: Sequence[Call], *, in_eval: bool = True, draws: int = 0
    ) -> dict[str, Tensor] | None:
        """Make these calls on one new copy, and return the last one's tensors, or None on failure.

        Another number of `draws` gives the model other random numbers.
        """

        def outputs(trial: Trial) -> dict[str, Tensor]:
            if in_eval:
                trial.run(trial.model.eval)
            for call in trial.copy(list(calls)):

                def drawn(call: Call = call) -> Any:
                    torch.rand(draws, device=call.input().device)
                    return run(trial.model, self.method, call)

                result = trial.run(drawn, torch.no_grad(), *self._scopes)
            return {path: y.detach().cpu() for path, y in tensors_of(result).items()}

        return self.attempt(outputs)[0] if self.has_values else None

    def attempt(self, use: Callable[[Trial], Result]) -> tuple[Result | None, Exception | None]:
        """Return what `use` gives on a new trial, or its error. It has values if the model has."""
        failure = None
        for way in self._real_ways if self.has_values else _ON_META[:1]:
            try:
                with _apart():
                    return use(_new_trial(self.module, way.device)), None
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                failure = error
            if not _needs_device(failure):
                break
        return None, failure

    def call_at(self, sizes: Sizes, call: Call) -> Call:
        if sizes == self.sizes:
            return call
        tensors = {path: x.detach() for path, x in call.tensors().items()}
        path = next(iter(tensors))
        new = {path: fit(tensors[path], sizes, dims=self.axes, anchor="start", fill="reflect")}
        for path, follower in self.followers.items():
            new[path] = follower.at(tensors[path], sizes, "reflect")
        return call.with_tensors(new)

    def _in_turn(
        self,
        ways: list[_Way],
        sizes: Sizes,
        watch: Watch | None,
        blames_meta: Callable[[Exception], bool],
    ) -> Outcome:
        """Run in the first way that is not itself the cause of a failure, and drop those before."""
        while True:
            outcome = self._run(ways[0], sizes, watch)
            if (error := outcome.error) is None:
                return outcome
            if is_out_of_memory(error) and ways[0] == _ON_META[0]:
                # The model may make a large tensor on the CPU, and then move it.
                outcome = self._run(_ON_META[1], sizes, watch)
                if outcome.error is None:
                    return outcome
            if isinstance(error, NotCopied) or is_out_of_memory(error):
                raise error
            blames_way = blames_meta if ways[0] in _ON_META else _needs_device
            if len(ways) == 1 or not blames_way(error):
                return outcome
            del ways[0]

    def _run(self, way: _Way, sizes: Sizes, watch: Watch | None) -> Outcome:
        watcher = None
        try:
            with _apart():
                trial = self._trials.pop(way.device, None) or _new_trial(self.module, way.device)
                call = self.call_at(sizes, trial.copy(self.call))
                scopes: list[Any] = [torch.no_grad(), *self._scopes]
                scopes += [torch.device("meta")] if way.creates_on_meta else []
                scopes += [self._quick] if way in _ON_META else []
                if watch is not None:
                    scopes.append(watcher := watch(trial.model, call))
                state = _state_of(trial.model)
                try:
                    result = trial.run(lambda: run(trial.model, self.method, call), *scopes)
                finally:
                    if _state_of(trial.model) == state:  # Or one size would spoil the next.
                        self._trials[way.device] = trial
                shapes = shapes_of(result)
                if isinstance(watcher, Flow):
                    watcher.note_outputs(result)
                    del result
                    watcher.note_state(trial.model)
                return Outcome(shapes, None, watcher)
        except Exception as error:
            return Outcome(None, error, watcher)


def _new_trial(module: nn.Module, device: str | None) -> Trial:
    """Return a trial whose model keeps its `patch`, but neither pads nor skips padding."""
    trial = Trial(module, device)
    for each in trial.model.modules():
        drop_layers(each, keeping=Order.PATCH)
    return trial


def run(model: nn.Module, method: str, call: Call) -> Any:
    return (model if method == "forward" else getattr(model, method))(*call.args, **call.kwargs)


def shapes_of(outputs: Any) -> Shapes:
    values = values_of(outputs)
    return {path: tuple(x.shape) if isinstance(x, Tensor) else None for path, x in values.items()}


def _state_of(model: nn.Module) -> list[Any]:
    """Return the shapes of the tensors that a model holds, other than its parameters."""
    return [(name, x.shape) for name, x in held_tensors(model)]


def _apart() -> AbstractContextManager[Any]:
    """Hide a trial from the caller's dispatch modes, and let it see each operator's parts."""
    stack = ExitStack()
    if dispatch.dispatch_modes():
        stack.enter_context(dispatch.modes_lifted(dispatch.DispatchMode))
    if torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(False))
    return stack


def _needs_values(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or "meta" in str(error).lower()


def _needs_device(error: Exception) -> bool:
    """True if the CPU may be the cause. The autocast of a GPU does not cast on the CPU."""
    words = r"cuda|cpu|gpu|device|not implemented|dtype|input type"
    return isinstance(error, NotImplementedError) or bool(re.search(words, str(error), re.I))
