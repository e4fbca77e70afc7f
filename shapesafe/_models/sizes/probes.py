"""Runs a call at other sizes, on a copy of the model, for the shapes of its outputs."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._align import fit
from ..._runtime.trees import values_of
from .calls import Call, Follower
from .copies import NotCopied, copy_of, copy_of_model
from .quick_meta import QuickMeta
from .trace import Trace

Sizes = tuple[int, ...]
Shapes = dict[str, Sizes | None]  # By path. An output that is no tensor has None.


class _Way(NamedTuple):
    on_meta: bool
    creates_on_meta: bool  # For a forward that makes tensors with no device=.


_WAYS = _Way(True, False), _Way(True, True), _Way(False, False)


class Outcome(NamedTuple):
    shapes: Shapes | None
    error: Exception | None
    trace: Trace | None


class Prober:
    """Use it under `leaving_no_trace`."""

    def __init__(
        self,
        module: nn.Module,
        method: str,
        call: Call,
        axes: tuple[int, ...],
        followers: dict[str, Follower],
    ) -> None:
        self.module, self.method, self.call = module, method, call
        self.axes, self.followers = axes, followers
        self.sizes: Sizes = tuple(call.input().shape[axis] for axis in axes)
        tensors = (*module.parameters(), *call.tensors().values())
        self.has_values = not any(x.is_meta for x in tensors)
        self._ways = list(_WAYS if self.has_values else _WAYS[:2])
        self._copies: dict[bool, nn.Module] = {}
        self._quick = QuickMeta()
        self._shapes: dict[Sizes, Shapes | None] = {}

    @property
    def is_cheap(self) -> bool:
        """Whether a pass needs no memory."""
        return self._ways[0].on_meta

    def real_error(self) -> Exception | None:
        """Of the call as it was given. A copy with no values sees no index that is out of range."""
        return self._run(_WAYS[-1], self.sizes, False).error if self.has_values else None

    def shapes_at(self, sizes: Sizes) -> Shapes | None:
        """None where the model fails."""
        if min(sizes) < 1:
            return None
        if sizes not in self._shapes:
            self._shapes[sizes] = self._outcome(sizes, _needs_values, traces=False).shapes
        return self._shapes[sizes]

    def trace_at(self, sizes: Sizes) -> Outcome:
        """A failure is the real model's, and not that of a copy with no values."""
        ways = list(self._ways)
        outcome = self._outcome(sizes, lambda error: True, traces=True)
        self._shapes[sizes] = outcome.shapes
        if outcome.error is not None:
            self._ways = ways
        return outcome

    def call_at(self, sizes: Sizes, call: Call) -> Call:
        if sizes == self.sizes:
            return call
        tensors = call.tensors()
        path = next(iter(tensors))
        new = {path: fit(tensors[path], sizes, dims=self.axes, anchor="start", fill="reflect")}
        for path, follower in self.followers.items():
            new[path] = follower.at(tensors[path], sizes, "reflect")
        return call.with_tensors(new)

    def _outcome(
        self, sizes: Sizes, tries_next_way: Callable[[Exception], bool], traces: bool
    ) -> Outcome:
        while True:
            outcome = self._run(self._ways[0], sizes, traces)
            error = outcome.error
            if error is None or len(self._ways) == 1 or not tries_next_way(error):
                if isinstance(error, (NotCopied, MemoryError, torch.OutOfMemoryError)):
                    raise error
                return outcome
            del self._ways[0]

    def _run(self, way: _Way, sizes: Sizes, traces: bool) -> Outcome:
        trace = None
        try:
            if way.on_meta not in self._copies:
                self._copies[way.on_meta] = copy_of_model(self.module, way.on_meta)
            model = self._copies[way.on_meta]
            call = self.call_at(sizes, copy_of(self.call, way.on_meta))
            trace = Trace(model, call.input(), self.module) if traces else None
            with (
                torch.device("meta") if way.creates_on_meta else nullcontext(),
                self._quick if way.on_meta else nullcontext(),
                trace or nullcontext(),
            ):
                return Outcome(shapes_of(run(model, self.method, call)), None, trace)
        except Exception as error:
            return Outcome(None, error, trace)


def run(model: nn.Module, method: str, call: Call) -> Any:
    return (model if method == "forward" else getattr(model, method))(*call.args, **call.kwargs)


def shapes_of(outputs: Any) -> Shapes:
    values = values_of(outputs)
    return {path: tuple(x.shape) if isinstance(x, Tensor) else None for path, x in values.items()}


def _needs_values(error: Exception) -> bool:
    return isinstance(error, (NotImplementedError, NotCopied)) or "meta" in str(error).lower()
