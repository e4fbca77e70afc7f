"""Defers new tensors inside a block, and keeps their history true after it has ended.

While a model is built its tensors keep their own classes, so that `Parameter` subclasses work.
Afterwards each gets a class that records what is done to it: `.half()`, a deep copy, a new init.
"""

import functools
import sys
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._runtime.torch_private.dispatch import modes_lifted, no_subclass_function, no_torch_function
from ..._runtime.torch_private.tensor_objects import PARAMETER_FLAG, is_wrapper, make_subclass
from ..._runtime.trees import nested
from .history import Args, Function, Kwargs, has_record
from .operators import CPU
from .recorder import Recorder
from .shard import IS_META, WatchedShards
from .special_calls import SPECIAL_CALLS, caller, record_skipped_initialiser

_DEVICE = Tensor.device.__get__
# These give no tensor and change no value.
_QUESTIONS = frozenset(
    [
        getattr(Tensor, name).__get__
        for name in ("shape", "dtype", "device", "requires_grad", "grad", "grad_fn", "is_leaf")
    ]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__hash__]
)


class _ConstructorMode(TorchFunctionMode):
    """Handles what happens above the dispatcher, and notes the tensors that must be watched."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.memos: dict[int, dict[int, Any]] = {}
        # A module whose method opened the block is not one that is being built.
        self.outer_frames = set(_frames_from(sys._getframe()))

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], Tensor):
            # Registering a parameter asks for its `grad_fn`, so each one passes through here.
            self._meet(args[0])
            if func in (IS_META, _DEVICE):
                return self._whereabouts(func, args[0])
        if func is Tensor.clone:
            self._note_deep_copy(caller())
        special = SPECIAL_CALLS.get(func)
        result = special(self.recorder, func, args, kwargs) if special else func(*args, **kwargs)
        for value in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(value, Tensor):
                self._meet(value)
        return result

    def _meet(self, tensor: Tensor) -> None:
        if id(tensor) not in self.recorder.met:
            with no_torch_function():
                if tensor.is_meta:
                    self.recorder.meet(tensor)

    def _whereabouts(self, func: Function, tensor: Tensor) -> bool | torch.device:
        """Answer `is_meta` or `device` for a tensor.

        To a module's own code a deferred tensor is on the CPU, so it skips no initialisation.
        """
        with no_torch_function():
            answer, is_deferred = func(tensor), has_record(tensor)
        if not is_deferred:
            return answer
        frame = caller()
        if func == IS_META and record_skipped_initialiser(self.recorder, tensor, frame):
            return True
        for each in _frames_from(frame):
            if each in self.outer_frames:
                break
            is_method = each.f_code.co_varnames[:1] == ("self",)
            if is_method and isinstance(each.f_locals.get("self"), nn.Module):
                return False if func == IS_META else CPU
        return answer

    def _note_deep_copy(self, frame: types.FrameType) -> None:
        """Keep a deep copy's memo, which is the only list of the parameters that it makes."""
        if frame.f_code.co_name == "__deepcopy__" and frame.f_code.co_argcount == 2:
            memo = frame.f_locals.get(frame.f_code.co_varnames[1])
            if isinstance(memo, dict):
                self.memos[id(memo)] = memo

    def watch_all(self) -> None:
        copies = [value for memo in self.memos.values() for value in memo.values()]
        with no_torch_function():
            for value in (*self.recorder.met.values(), *copies):
                if isinstance(value, Tensor):
                    watch(value)
        self.recorder.met.clear()
        self.memos.clear()


def _frames_from(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


@contextmanager
def recording(seeds: torch.Generator | None = None, *, watched: bool = True) -> Iterator[None]:
    """Defer this thread's new tensors. Random steps take their seeds from `seeds`."""
    if active.recorder is not None:
        yield
        return
    recorder = Recorder(building=True, seeds=seeds)
    building = _ConstructorMode(recorder)
    try:
        active.recorder = recorder
        with recorder, building:
            yield
    finally:
        active.recorder = None
        if watched:
            building.watch_all()
        building.outer_frames.clear()


@contextmanager
def own_modes_lifted() -> Iterator[None]:
    """Make real tensors, even inside `deferred_init` or `torch.device("meta")`."""
    recorder, active.recorder = active.recorder, None
    try:
        with modes_lifted(Recorder, _ConstructorMode):
            yield
    finally:
        active.recorder = recorder


class _Active(threading.local):
    recorder: Recorder | None = None


active = _Active()


class DeferredTensor(Tensor):
    """Records what is done to a meta tensor after the block that built it has ended."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with no_subclass_function():
            if func in _QUESTIONS:
                return func(*args, **kwargs)
            result = _call_recorded(func, args, kwargs)
            for tensor in nested(Tensor, result):
                watch(tensor)
            return result

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        """Make a deferred tensor, for libraries that call `type(p)(data, requires_grad)`."""
        kind: Any = nn.Parameter if cls is DeferredTensor else cls.__bases__[1]
        with no_subclass_function():
            bare = [arg.detach() if isinstance(arg, DeferredTensor) else arg for arg in args]
            kwargs.pop(PARAMETER_FLAG, None)
            tensor = kind.__new__(kind, *bare, **kwargs)
            watch(tensor)
        return tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self) not in memo:
            with no_subclass_function():
                twin = _unwatched_twin(self)
                memo.setdefault(id(memo), []).append(twin)  # Its id must not be used again.
                memo[id(self)] = _call_recorded(type(twin).__deepcopy__, (twin, memo), {})
                watch(memo[id(self)])
        return memo[id(self)]

    def __reduce_ex__(self, protocol: object) -> Any:
        with no_subclass_function():
            return _unwatched_twin(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        with no_subclass_function():
            return repr(_unwatched_twin(self))


def _call_recorded(func: Function, args: Args, kwargs: Kwargs) -> object:
    if active.recorder is not None:
        return func(*args, **kwargs)
    with Recorder(building=False) as recorder:
        if func == IS_META:
            record_skipped_initialiser(recorder, args[0], caller())
        special = SPECIAL_CALLS.get(func)
        return special(recorder, func, args, kwargs) if special else func(*args, **kwargs)


def _unwatched_twin(tensor: Tensor) -> Tensor:
    twin = make_subclass(original_class(tensor), tensor, tensor.requires_grad)
    vars(twin).update(vars(tensor))
    vars(twin).pop(PARAMETER_FLAG, None)
    return twin


@functools.lru_cache(maxsize=256)
def _watched_class(kind: type) -> type:
    return type(kind)(kind.__name__, (DeferredTensor, kind), {"__module__": kind.__module__})


def watch(tensor: Tensor) -> None:
    """Record from now on what is done to `tensor`, if it has a history."""
    kind = type(tensor)
    if issubclass(kind, DeferredTensor) or is_wrapper(tensor) or not has_record(tensor):
        return
    # One class serves both, because `nn.Parameter(x)` insists that `x.detach()` keeps x's class.
    if kind is nn.Parameter:
        setattr(tensor, PARAMETER_FLAG, True)
    tensor.__class__ = DeferredTensor if kind in (Tensor, nn.Parameter) else _watched_class(kind)


def original_class(tensor: Tensor) -> type[Tensor]:
    """Return the class that `tensor` would have if it were not deferred."""
    kind = type(tensor)
    if kind is DeferredTensor:
        return nn.Parameter if getattr(tensor, PARAMETER_FLAG, False) else Tensor
    return kind.__bases__[1] if issubclass(kind, (DeferredTensor, WatchedShards)) else kind
