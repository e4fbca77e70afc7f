"""Runs a call as a trial, at other sizes: for the shapes of its outputs, or for their values."""

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._align import fit
from ..._runtime.torch_private import dispatch
from ..._runtime.trees import Args, Kwargs, map_nested, tensors_of
from ..._runtime.trial import NoCollectives, Trial, is_out_of_memory
from ..wrap import Order, drop_layers
from .arguments import Arguments, CallKind, Follower, Sizes
from .flow import ValueFlow, held_tensors
from .outputs import Shapes, shapes_of
from .trace import NotCopied, StrideTrace

# It makes the mode that watches one pass of a copy.
Watch = Callable[[nn.Module, Arguments], StrideTrace | ValueFlow]

# Their first result has the input's shape, and no other depends on the sizes that probes change.
_NORMS = (torch.ops.aten.native_batch_norm.default, torch.ops.aten.native_group_norm.default)


class _Placement(NamedTuple):
    """Says on which device a probe runs."""

    device: str | None  # None for the model's own.
    creates_on_meta: bool = False  # For a forward that makes tensors with no device=.


_ON_META = _Placement("meta"), _Placement("meta", creates_on_meta=True)
_ON_CPU, _ON_OWN_DEVICE = _Placement("cpu"), _Placement(None)


class ProbeResult(NamedTuple):
    """Holds what one pass gave: the outputs' shapes, or an error."""

    shapes: Shapes | None
    error: Exception | None
    trace: Any  # What watched the pass, if anything did and it ran.


class Prober:
    """Runs one call of one model at any size, on the cheapest device that the model allows.

    With `is_alone`, other ranks may not be probing, so a collective fails the pass.
    """

    def __init__(
        self,
        module: nn.Module,
        method: str,
        call: Arguments,
        axes: tuple[int, ...],
        followers: dict[str, Follower],
        tries_meta: bool = True,
        is_alone: bool = False,
    ) -> None:
        self.module, self.method, self.call = module, method, call
        self.axes, self.followers = axes, followers
        self.sizes: Sizes = tuple(call.input().shape[axis] for axis in axes)
        given = call.tensors()
        self.kind: CallKind = call.kind(given)
        tensors = (*module.parameters(), *module.buffers(), *given.values())
        self.has_values = not any(x.is_meta for x in tensors)
        # A bad index kills a CUDA context, so the model's own device comes last.
        real = [_ON_CPU] if all(x.is_cpu for x in tensors) else [_ON_CPU, _ON_OWN_DEVICE]
        self._real_placements = real if self.has_values else []
        on_meta = _ON_META if tries_meta or not self.has_values else ()
        self._placements = [*on_meta, *self._real_placements]
        self._scopes = [NoCollectives()] if is_alone else []
        self._trials: dict[str | None, Trial] = {}
        self._quick = _QuickMeta()
        self._shapes: dict[Sizes, Shapes | None] = {}

    @property
    def is_cheap(self) -> bool:
        """Return True if a pass needs no memory."""
        return self._placements[0] in _ON_META

    def shapes_at(self, sizes: Sizes) -> Shapes | None:
        """Return the outputs' shapes, or None where the model fails."""
        if min(sizes) < 1:
            return None
        if sizes not in self._shapes:
            self._in_turn(self._placements, sizes)
        return self._shapes[sizes]

    def trace_at(self, sizes: Sizes) -> ProbeResult:
        """Return the pass with its trace. A failure is the real model's, not one of meta."""

        def watch(model: nn.Module, call: Arguments) -> StrideTrace:
            return StrideTrace(model, call.input(), self.module)

        placements = list(self._placements)
        outcome = self._in_turn(placements, sizes, watch, blames_meta=True)
        if outcome.error is None:
            self._placements = placements
        return outcome

    def flow_at(self, sizes: Sizes, other: Sizes | None = None) -> ValueFlow | None:
        """Return how values flow through a pass, or None where the model fails.

        A pass at the `other` sizes comes first, to show which lengths follow the input.
        """
        earlier = None if other is None else self.flow_at(other)
        if other is not None and earlier is None:
            return None

        def watch(model: nn.Module, call: Arguments) -> ValueFlow:
            return ValueFlow(call, self.axes, self.followers, earlier)

        return self._in_turn(self._placements, sizes, watch).trace

    def values_after(
        self, calls: Sequence[Arguments], *, in_eval: bool = True, draws: int = 0
    ) -> dict[str, Tensor] | None:
        """Make these calls on one new copy, and return the last one's tensors, or None on failure.

        Another number of `draws` gives the model other random numbers.
        """

        def drawn(model: nn.Module, call: Arguments) -> object:
            torch.rand(draws, device=call.input().device)
            return call_method(model, self.method, call)

        for placement in self._real_placements:
            try:
                with _apart():
                    trial = _new_trial(self.module, placement.device)
                    if in_eval:
                        trial.run(trial.model.eval)
                    for call in trial.copy(list(calls)):
                        run = functools.partial(drawn, trial.model, call)
                        result = trial.run(run, torch.no_grad(), *self._scopes)
                    return {path: y.detach().cpu() for path, y in tensors_of(result).items()}
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                if not _needs_device(error):
                    break
        return None

    def call_at(self, sizes: Sizes, call: Arguments) -> Arguments:
        """Return `call`, with its input and its followers cropped or reflected to these sizes."""
        if sizes == tuple(call.input().shape[axis] for axis in self.axes):
            return call
        tensors = {path: x.detach() for path, x in call.tensors().items()}
        path = next(iter(tensors))
        new = {path: fit(tensors[path], sizes, dims=self.axes, anchor="start", fill="reflect")}
        for path, follower in self.followers.items():
            new[path] = follower.at(tensors[path], sizes, "reflect")
        return call.with_tensors(new)

    def _in_turn(
        self,
        placements: list[_Placement],
        sizes: Sizes,
        watch: Watch | None = None,
        blames_meta: bool = False,
    ) -> ProbeResult:
        """Run in the first placement that does not cause a failure, and drop those before it."""
        while True:
            outcome = self._run(placements[0], sizes, watch)
            error = outcome.error
            if error is not None and is_out_of_memory(error) and placements[0] == _ON_META[0]:
                # The model may make a large tensor on the CPU, and then move it.
                outcome = self._run(_ON_META[1], sizes, watch)
            if error is None or outcome.error is None:
                break
            if isinstance(error, NotCopied) or is_out_of_memory(error):
                raise error
            on_meta = placements[0] in _ON_META
            is_cause = (blames_meta or _needs_values(error)) if on_meta else _needs_device(error)
            if len(placements) == 1 or not is_cause:
                break
            del placements[0]
        self._shapes[sizes] = outcome.shapes
        return outcome

    def _run(self, placement: _Placement, sizes: Sizes, watch: Watch | None) -> ProbeResult:
        device = placement.device
        try:
            with _apart():
                trial = self._trials.pop(device, None) or _new_trial(self.module, device)
                call = self.call_at(sizes, trial.copy(self.call))
                scopes: list[Any] = [torch.no_grad(), *self._scopes]
                scopes += [torch.device("meta")] if placement.creates_on_meta else []
                scopes += [self._quick] if placement in _ON_META else []
                watcher = None if watch is None else watch(trial.model, call)
                scopes += [] if watcher is None else [watcher]
                state = _state_of(trial.model)
                try:
                    result = trial.run(lambda: call_method(trial.model, self.method, call), *scopes)
                finally:
                    if _state_of(trial.model) == state:  # Or one size would spoil the next.
                        self._trials[device] = trial
                shapes = shapes_of(result)
                if isinstance(watcher, ValueFlow):
                    watcher.note_outputs(result)
                    del result
                    watcher.note_state(trial.model)
                return ProbeResult(shapes, None, watcher)
        except Exception as error:
            return ProbeResult(None, error, None)


def _new_trial(module: nn.Module, device: str | None) -> Trial:
    """Return a trial whose model keeps its `patch`, but neither pads nor skips padding."""
    trial = Trial(module, device)
    for each in trial.model.modules():
        drop_layers(each, keeping=Order.PATCH)
    return trial


def call_method(model: nn.Module, method: str, call: Arguments) -> Any:
    """Call a model's method. For `forward`, call the model, so that its own hooks run."""
    return (model if method == "forward" else getattr(model, method))(*call.args, **call.kwargs)


def _state_of(model: nn.Module) -> list[tuple[str, torch.Size]]:
    """Return the shapes of the tensors that a model holds, other than its parameters."""
    return [(name, x.shape) for name, x in held_tensors(model)]


def _apart() -> ExitStack:
    """Hide a trial from the caller's dispatch modes, and let it see each operator's parts."""
    stack = ExitStack()
    if dispatch.dispatch_modes():
        stack.enter_context(dispatch.modes_lifted(dispatch.DispatchMode))
    if torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(False))
    return stack


def _needs_values(error: Exception) -> bool:
    """Return True if the meta device may be the cause."""
    return isinstance(error, NotImplementedError) or "meta" in str(error).lower()


def _needs_device(error: Exception) -> bool:
    """Return True if the CPU may be the cause. A GPU's autocast does not cast on the CPU."""
    words = r"cuda|cpu|gpu|device|not implemented|dtype|input type"
    return isinstance(error, NotImplementedError) or bool(re.search(words, str(error), re.I))


class _NotMeta(Exception):
    """Signals that an operand has values, or cannot be part of a key."""


class _QuickMeta(dispatch.QuietMode):
    """Makes a pass on the meta device several times quicker, by remembering each result.

    Torch works out many meta results in Python, and takes milliseconds for one batch norm. An
    operator that treats every size alike is remembered without its sizes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Hashable, Any] = {}

    def __torch_dispatch__(self, func: Any, types: object, args: Args, kwargs: Kwargs) -> object:
        if not _makes_new_tensors(func):
            return func(*args, **kwargs)
        full = _operand_of_results_shape(func, args)
        described = (args[:3], full.shape[1]) if full is not None and func in _NORMS else args
        try:
            key = func, full is None, _key((described, *kwargs.items()), full is None)
        except _NotMeta:
            return func(*args, **kwargs)
        if key not in self._known:
            result = func(*args, **kwargs)
            results = [result] if isinstance(result, Tensor) else result
            are_meta = isinstance(results, (list, tuple)) and all(map(_is_meta, results))
            if are_meta and (full is None or results[0].is_contiguous()):
                self._known[key] = map_nested(_blank, Tensor, result)  # The model may change it.
            return result
        known = self._known[key]
        if full is None:
            return map_nested(_blank, Tensor, known)
        if func in _NORMS:
            return _blank(full, known[0].dtype), *map(_blank, known[1:])
        return map_nested(lambda x: _blank(full, x.dtype), Tensor, known)


def _blank(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=dtype or like.dtype, device="meta")


def _is_meta(x: Any) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.is_meta and x.layout == torch.strided


@functools.cache
def _makes_new_tensors(func: Any) -> bool:
    schema = dispatch.schema_of(func)
    return func.namespace == "aten" and not any(x.alias_info for x in schema.arguments)


def _operand_of_results_shape(func: Any, args: Args) -> Tensor | None:
    """Return the operand whose shape the result surely has, if the operator cannot fail."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    if func not in _NORMS and not (tensors and torch.Tag.pointwise in func.tags):
        return None
    first = tensors[0]
    others = () if func in _NORMS else tensors[1:]
    is_full = all(_broadcasts(x.shape, first.shape) for x in others)
    return first if is_full and _is_meta(first) and first.is_contiguous() else None


def _broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, other) for size, other in pairs)


def _key(value: object, with_sizes: bool) -> Hashable:
    if isinstance(value, Tensor):
        if not _is_meta(value):
            raise _NotMeta
        return value.dtype, (value.shape, value.stride()) if with_sizes else not value.ndim
    if isinstance(value, (list, tuple)):
        return tuple([_key(item, with_sizes) for item in value])
    if not isinstance(value, Hashable):
        raise _NotMeta
    return type(value), value
