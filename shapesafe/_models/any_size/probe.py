"""Runs a call as a trial, at other sizes: for the shapes of its outputs, or for their values."""

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..._align import fit
from ..._runtime.torch_private import dispatch
from ..._runtime.trees import tensors_of
from ..._runtime.trial import NoCollectives, Trial, is_out_of_memory
from ..wrap import Order, drop_layers
from .arguments import Arguments, Follower, Sizes
from .flow import ValueFlow, held_tensors
from .outputs import Shapes, shapes_of
from .trace import NotCopied, StrideTrace

Result = TypeVar("Result")
Watch = Callable[[nn.Module, Arguments], Any]  # Makes the mode that watches one pass of a copy.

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
    trace: Any  # What watched the pass, if anything did.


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
        tensors = (*module.parameters(), *module.buffers(), *call.tensors().values())
        self.has_values = not any(x.is_meta for x in tensors)
        # A bad index kills a CUDA context, so the model's own device comes last.
        self._real_placements = (
            [_ON_CPU] if all(x.is_cpu for x in tensors) else [_ON_CPU, _ON_OWN_DEVICE]
        )
        self._placements = list(_ON_META) if tries_meta or not self.has_values else []
        if self.has_values:
            self._placements += self._real_placements
        self._scopes: list[Any] = [NoCollectives()] if is_alone else []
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
            self._shapes[sizes] = self._in_turn(self._placements, sizes, None, _needs_values).shapes
        return self._shapes[sizes]

    def trace_at(self, sizes: Sizes) -> ProbeResult:
        """Return the pass with its trace. A failure is the real model's, not one of meta."""
        placements = list(self._placements)
        outcome = self._in_turn(
            placements,
            sizes,
            lambda model, call: StrideTrace(model, call.input(), self.module),
            lambda _: True,
        )
        self._shapes[sizes] = outcome.shapes
        if outcome.error is None:
            self._placements = placements
        return outcome

    def flow_at(self, sizes: Sizes, earlier: ValueFlow | None = None) -> ValueFlow | None:
        """Return how values flow through a pass, or None where the model fails."""

        def watch(model: nn.Module, call: Arguments) -> ValueFlow:
            return ValueFlow(call, self.axes, self.followers, earlier)

        outcome = self._in_turn(self._placements, sizes, watch, _needs_values)
        self._shapes[sizes] = outcome.shapes
        return None if outcome.error else outcome.trace

    def values_after(
        self, calls: Sequence[Arguments], *, in_eval: bool = True, draws: int = 0
    ) -> dict[str, Tensor] | None:
        """Make these calls on one new copy, and return the last one's tensors, or None on failure.

        Another number of `draws` gives the model other random numbers.
        """

        def outputs(trial: Trial) -> dict[str, Tensor]:
            if in_eval:
                trial.run(trial.model.eval)
            for call in trial.copy(list(calls)):

                def drawn(call: Arguments = call) -> Any:
                    torch.rand(draws, device=call.input().device)
                    return call_method(trial.model, self.method, call)

                result = trial.run(drawn, torch.no_grad(), *self._scopes)
            return {path: y.detach().cpu() for path, y in tensors_of(result).items()}

        return self.attempt(outputs)[0] if self.has_values else None

    def attempt(self, use: Callable[[Trial], Result]) -> tuple[Result | None, Exception | None]:
        """Return what `use` gives on a new trial, or its error. It has values if the model has."""
        failure = None
        for placement in self._real_placements if self.has_values else _ON_META[:1]:
            try:
                with _apart():
                    return use(_new_trial(self.module, placement.device)), None
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                failure = error
            if not _needs_device(failure):
                break
        return None, failure

    def call_at(self, sizes: Sizes, call: Arguments) -> Arguments:
        """Return `call`, with its input and its followers cropped or reflected to these sizes."""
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
        placements: list[_Placement],
        sizes: Sizes,
        watch: Watch | None,
        blames_meta: Callable[[Exception], bool],
    ) -> ProbeResult:
        """Run in the first placement that does not cause a failure, and drop those before it."""
        while True:
            outcome = self._run(placements[0], sizes, watch)
            if (error := outcome.error) is None:
                return outcome
            if is_out_of_memory(error) and placements[0] == _ON_META[0]:
                # The model may make a large tensor on the CPU, and then move it.
                outcome = self._run(_ON_META[1], sizes, watch)
                if outcome.error is None:
                    return outcome
            if isinstance(error, NotCopied) or is_out_of_memory(error):
                raise error
            is_to_blame = blames_meta if placements[0] in _ON_META else _needs_device
            if len(placements) == 1 or not is_to_blame(error):
                return outcome
            del placements[0]

    def _run(self, placement: _Placement, sizes: Sizes, watch: Watch | None) -> ProbeResult:
        watcher = None
        try:
            with _apart():
                trial = self._trials.pop(placement.device, None) or _new_trial(
                    self.module, placement.device
                )
                call = self.call_at(sizes, trial.copy(self.call))
                scopes: list[Any] = [torch.no_grad(), *self._scopes]
                scopes += [torch.device("meta")] if placement.creates_on_meta else []
                scopes += [self._quick] if placement in _ON_META else []
                if watch is not None:
                    scopes.append(watcher := watch(trial.model, call))
                state = _state_of(trial.model)
                try:
                    result = trial.run(lambda: call_method(trial.model, self.method, call), *scopes)
                finally:
                    if _state_of(trial.model) == state:  # Or one size would spoil the next.
                        self._trials[placement.device] = trial
                shapes = shapes_of(result)
                if isinstance(watcher, ValueFlow):
                    watcher.note_outputs(result)
                    del result
                    watcher.note_state(trial.model)
                return ProbeResult(shapes, None, watcher)
        except Exception as error:
            return ProbeResult(None, error, watcher)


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


def _apart() -> AbstractContextManager[Any]:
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


class _Outline(NamedTuple):
    shape: tuple[int, ...] | None  # None for that of the operands, broadcast.
    stride: tuple[int, ...]
    dtype: torch.dtype


class _NotMeta(Exception):
    """An operand has values, or cannot be part of a key."""


class _QuickMeta(dispatch.QuietMode):
    """Makes a pass on the meta device several times quicker, by remembering each result.

    Torch works out many meta results in Python, and takes milliseconds for one batch norm. An
    operator that treats every size alike is remembered without its sizes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Hashable, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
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
            if isinstance(results, (list, tuple)) and all(map(_is_meta, results)):
                outlines = [_Outline(x.shape, x.stride(), x.dtype) for x in results]
                if full is not None:
                    outlines[0] = outlines[0]._replace(shape=None)
                if full is None or results[0].is_contiguous():
                    self._known[key] = type(result), outlines
            return result
        kind, outlines = self._known[key]
        made = [_made(outline, full) for outline in outlines]
        return made[0] if kind is Tensor else kind(made)


def _is_meta(x: Any) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.is_meta and x.layout == torch.strided


@functools.cache
def _makes_new_tensors(func: Any) -> bool:
    schema = dispatch.schema_of(func)
    return func.namespace == "aten" and not any(x.alias_info for x in schema.arguments)


def _operand_of_results_shape(func: Any, args: Any) -> Tensor | None:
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
        return (
            (value.shape, value.stride(), value.dtype)
            if with_sizes
            else (not value.ndim, value.dtype)
        )
    if isinstance(value, (list, tuple)):
        return tuple([_key(item, with_sizes) for item in value])
    if not isinstance(value, Hashable):
        raise _NotMeta
    return type(value), value


def _made(outline: _Outline, full: Tensor | None) -> Tensor:
    shape, stride, dtype = outline
    if shape is None:
        assert full is not None
        shape, stride = full.shape, full.stride()
    return torch.empty_strided(shape, stride, dtype=dtype, device="meta")
