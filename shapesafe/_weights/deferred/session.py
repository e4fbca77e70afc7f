"""A block in which new tensors are deferred."""

import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._runtime.torch_private.dispatch import (
    modes_lifted,
    no_torch_function,
)
from .common_calls import record_if_common
from .functions import DEVICE, IS_META, SPECIAL_CALLS, caller, record_skipped_initialiser
from .history import has_record
from .operators import CPU
from .recorder import Recorder
from .tensor import active, watch


class _Building(TorchFunctionMode):
    """Handles what happens above the dispatcher, and notes the tensors that must be watched."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.memos: dict[int, dict[int, Any]] = {}
        # A module whose method opened the block is not one that is being built.
        self.outer_frames = set(_frames_from(sys._getframe()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (tensor := record_if_common(self.recorder, func, args, kwargs)) is not None:
            return self.recorder.meet(tensor)
        if args and isinstance(args[0], Tensor):
            # Registering a parameter asks for its `grad_fn`, so each one passes through here.
            self._meet(args[0])
            if func in (IS_META, DEVICE):
                return self._whereabouts(func, args[0])
        if func is Tensor.clone:
            self._note_deep_copy(caller())
        special = SPECIAL_CALLS.get(func)
        if special is None:
            result = func(*args, **kwargs)
        else:
            result = special(self.recorder, func, args, kwargs)
        for value in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(value, Tensor):
                self._meet(value)
        return result

    def _meet(self, tensor: Tensor) -> None:
        if id(tensor) not in self.recorder.met:
            with no_torch_function():
                if tensor.is_meta:
                    self.recorder.meet(tensor)

    def _whereabouts(self, func: Any, tensor: Tensor) -> Any:
        """To a module's own code a deferred tensor is on the CPU, so it skips no initialisation."""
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
            if each.f_code.co_varnames[:1] == ("self",) and (
                isinstance(each.f_locals.get("self"), nn.Module)
            ):
                return False if func == IS_META else CPU
        return answer

    def _note_deep_copy(self, frame: types.FrameType) -> None:
        """A deep copy makes parameters that nothing registers; only its memo lists them."""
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
        self.outer_frames.clear()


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
    building = _Building(recorder)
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
        with modes_lifted(Recorder, _Building):
            yield
    finally:
        active.recorder = recorder
