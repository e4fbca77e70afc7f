"""Hands the calls that make up most of a constructor to the recorder, past the dispatcher.

That spares a third of the instructions that building BERT or a 7B model takes. A call with any
unusual argument goes the long way, and raises or warns as it always does.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.torch_private import dispatch
from .history import Step, record_of
from .operators import blank
from .recorder import Recorder

_CALLS = frozenset({torch.empty, Tensor.zero_, Tensor.fill_})
# By name, since libraries put their own functions in `nn.init` for a while.
_INIT = frozenset({"uniform_", "normal_", "constant_", "kaiming_uniform_"})
_SIMPLE = frozenset({int, float, str, type(None)})


def record_if_common(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Tensor | None:
    is_initialiser = not args and "tensor" in kwargs and getattr(func, "__name__", "") in _INIT
    if not ((is_initialiser or func in _CALLS) and dispatch.is_only_dispatch_mode(recorder)):
        return None
    dispatch.pop_dispatch_mode()
    try:
        if func is torch.empty:
            return _empty(args, kwargs)
        named = dict(kwargs)  # The functions of `nn.init` name every argument.
        tensor = named.pop("tensor") if is_initialiser else args[0]
        step = Step(func, args[1:], named)
        if _is_usual(step, tensor, is_initialiser):
            recorder.overwrite(step, tensor, is_random="generator" in named)
            return tensor
        return None
    finally:
        dispatch.push_dispatch_mode(recorder)


def _empty(args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    sizes = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
    is_usual = args and kwargs.keys() <= {"device", "dtype"}
    if is_usual and all(type(size) is int and size > 0 for size in sizes):
        return blank(sizes, kwargs.get("dtype"))
    return None


def _is_usual(step: Step, tensor: Tensor, is_initialiser: bool) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and _SIMPLE.issuperset(map(type, (*step.args, *step.kwargs.values())))
        and tensor.is_meta
        and tensor.layout is torch.strided
        and tensor.is_floating_point()
        and tensor.numel() > 0
        and record_of(tensor).live is None
        and (is_initialiser or not (tensor.requires_grad and torch.is_grad_enabled()))
        and (step.func.__name__ != "kaiming_uniform_" or tensor.dim() >= 2)
    )
