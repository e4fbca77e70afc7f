"""Records the few calls that make up most of any constructor, without a trip through dispatch.

Each gives the step that the recorder would, more cheaply. One that is not sure
of its arguments returns `NotImplemented`, and the call goes the long way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.torch_private.dispatch import (
    is_only_dispatch_mode,
    pop_dispatch_mode,
    push_dispatch_mode,
)
from .history import Ref, Step, has_record, record_of
from .operators import META
from .recorder import Recorder, draw_seed

_PLAIN = (Tensor, nn.Parameter)
_SIMPLE = (int, float, str, type(None))


def _empty(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    sizes = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
    is_plain = all(type(size) is int and size > 0 for size in sizes)
    if not (args and is_plain and kwargs.keys() <= {"device", "dtype"}):
        return NotImplemented
    tensor = func(*args, dtype=kwargs.get("dtype"), device=META)
    record_of(tensor)
    return recorder.meet(tensor)


def _initialise(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`torch.nn.init`'s overridable functions, which pass every argument by name."""
    rest = dict(kwargs)
    tensor = rest.pop("tensor", None)
    if args or not _is_simple(tensor, rest.values()):
        return NotImplemented
    if func.__name__ == "kaiming_uniform_" and tensor.dim() < 2:
        return NotImplemented
    return _overwrite(recorder, Step(func, (), rest), tensor, is_random="generator" in rest)


def _fill(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs or not _is_simple(args[0], args[1:]):
        return NotImplemented
    if args[0].requires_grad and torch.is_grad_enabled():
        return NotImplemented
    return _overwrite(recorder, Step(func, args[1:]), args[0], is_random=False)


def _is_simple(tensor: Any, others: Any) -> bool:
    return (
        type(tensor) in _PLAIN
        and all(type(other) in _SIMPLE for other in others)
        and has_record(tensor)
        and tensor.is_floating_point()
        and tensor.numel() > 0
    )


def _overwrite(recorder: Recorder, step: Step, tensor: Tensor, *, is_random: bool) -> Any:
    record = record_of(tensor)
    if record.live is not None:
        return NotImplemented
    ref = Ref(record, tensor)
    step.args = (ref, *step.args)
    if is_random:
        step.seed = draw_seed(recorder.seeds)
    record.writes.append((step, ref.leading_bytes()))
    return recorder.meet(tensor)


# By name, since libraries replace the functions in `torch.nn.init` for a while, and then the
# replacement is what is passed to a mode.
_INITIALISERS = frozenset({"uniform_", "normal_", "constant_", "kaiming_uniform_"})
_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    torch.empty: _empty,
    Tensor.zero_: _fill,
    Tensor.fill_: _fill,
}


def try_shortcut(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    shortcut = _SHORTCUTS.get(func)
    if shortcut is None:
        if "tensor" not in kwargs or getattr(func, "__name__", None) not in _INITIALISERS:
            return NotImplemented
        shortcut = _initialise
    if not is_only_dispatch_mode(recorder):
        return NotImplemented
    pop_dispatch_mode()
    try:
        return shortcut(recorder, func, args, kwargs)
    finally:
        push_dispatch_mode(recorder)
