"""Keeps a deferred tensor's history true after the block that built it has ended.

While a model is built its tensors keep their own classes, so that `Parameter` subclasses work.
Afterwards each gets a class that records what is done to it: `.half()`, a deep copy, a new init.
"""

import functools
import threading
from typing import Any

from torch import Tensor, nn

from ..._runtime.torch_private.dispatch import (
    no_subclass_function,
)
from ..._runtime.torch_private.tensor_objects import PARAMETER_FLAG, is_wrapper, make_subclass
from .functions import IS_META, SPECIAL_CALLS, caller, record_skipped_initialiser
from .history import found_in, has_record
from .recorder import Recorder
from .shard import WatchedShards

# These give no tensor and change no value.
_QUESTIONS = frozenset(
    [
        getattr(Tensor, name).__get__
        for name in ("shape", "dtype", "device", "requires_grad", "grad", "grad_fn", "is_leaf")
    ]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__hash__]
)


class _Active(threading.local):
    recorder: Recorder | None = None


active = _Active()


class DeferredTensor(Tensor):
    """A meta tensor that knows how its values are made."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with no_subclass_function():
            if func in _QUESTIONS:
                return func(*args, **kwargs)
            if active.recorder is not None:
                result = func(*args, **kwargs)
            else:
                result = _call_recorded(func, args, kwargs)
            for tensor in found_in(Tensor, [result]):
                watch(tensor)
            return result

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Libraries remake a parameter as `type(p)(data, requires_grad)`."""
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
                copy = type(twin).__deepcopy__
                recorded = active.recorder is not None
                memo[id(self)] = (
                    copy(twin, memo) if recorded else _call_recorded(copy, (twin, memo), {})
                )
                watch(memo[id(self)])
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        with no_subclass_function():
            return _unwatched_twin(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        with no_subclass_function():
            return repr(_unwatched_twin(self))


def _call_recorded(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with Recorder(building=False) as recorder:
        if func == IS_META:
            record_skipped_initialiser(recorder, args[0], caller())
        special = SPECIAL_CALLS.get(func)
        return func(*args, **kwargs) if special is None else special(recorder, func, args, kwargs)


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
    """The class that `tensor` would have if it were not deferred."""
    kind = type(tensor)
    if kind is DeferredTensor:
        return nn.Parameter if getattr(tensor, PARAMETER_FLAG, False) else Tensor
    return kind.__bases__[1] if issubclass(kind, (DeferredTensor, WatchedShards)) else kind
