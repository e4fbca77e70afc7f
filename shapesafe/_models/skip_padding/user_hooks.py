"""Gives a user's hooks ordinary tensors that are part of the graph.

Two layers go round the hooks. The outer one unpacks what goes in and packs what comes out, and
the inner one, round `forward`, does the reverse. A trial runs only the model's own hooks, so
another that changes its tokens is unchecked, and the model then runs padded.
"""

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.torch_private.modules import has_hooks
from ..._runtime.torch_private.tracing import version_of
from ..._runtime.trees import Args, Function, Kwargs, map_values, nested
from ..wrap import Order, call_with, layers_of, original_class, wrap
from .forward_pass import thread
from .layout import RunPadded
from .packed_tensor import Packed, as_tensor, tokens_of
from .tokens import Tokens


class _Loan:
    """Holds the padded tensors that one module's hooks have now."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._lent: dict[Hashable, tuple[Tokens, Tensor, int]] = {}

    def lend(self, tree: object) -> Any:
        return map_values(lambda _, x: self._unpacked(x) if type(x) is Packed else x, tree)

    def take_back(self, tree: object) -> Any:
        lent, self._lent, back = self._lent, {}, {}

        def packed(path: str, x: Tensor) -> Tensor:
            # A backward hook replaces each tensor with a view of all of it.
            key = _memory(x) if type(x) is Tensor and x.layout == torch.strided else None
            if key not in lent:
                return x
            tokens, padded, version = lent[key]
            if key not in back and version_of(padded) == version:
                back[key] = as_tensor(tokens.with_padded(x))
            return back.get(key, x)

        tree = map_values(packed, tree) if lent else tree
        if len(back) < len(lent):
            name = type(self.module).__name__
            raise RunPadded(f"has a hook on its {name} that changes the tokens")
        return tree

    def _unpacked(self, x: Packed) -> Tensor:
        tokens = tokens_of(x)
        padded = tokens.padded()
        if padded.is_inference():  # It would have no version.
            with torch.inference_mode(False):
                padded = padded.clone()
        self._lent[_memory(padded)] = tokens, padded, version_of(padded)
        return padded


def _memory(x: Tensor) -> Hashable:
    return x.data_ptr(), x.shape, x.stride()


class _Thread(threading.local):
    current: _Loan | None = None  # The loan whose module's pre-hooks are running.


_thread = _Thread()


class OutsideHooks:
    """Unpacks what a module's pre-hooks get, and packs what its hooks return."""

    order, is_optional = Order.OUTSIDE_HOOKS, True

    def run(self, module: nn.Module, inner: Function, args: Args, kwargs: Kwargs) -> object:
        if torch.compiler.is_compiling() or not has_hooks(module):
            return inner(*args, **kwargs)
        current = thread.current
        if current is not None and current.is_trial:  # Its copy runs no hook of the user's.
            return inner(*args, **kwargs)
        own = () if current is None else current.call.survey.own_hooks
        if not (has_hooks(module, own) and nested(Packed, (args, kwargs))):
            return inner(*args, **kwargs)
        if current is not None and current.call.has_backward and _may_checkpoint_its_hooks(module):
            # Backward would repeat the call from the unpacked tensors, and with no loan.
            raise RunPadded(f"has a hook on its {type(module).__name__}, inside a checkpoint")
        loan = _Loan(module)
        args, kwargs = loan.lend((args, kwargs))
        return loan.take_back(call_with(_thread, loan, lambda: inner(*args, **kwargs)))


def _may_checkpoint_its_hooks(module: nn.Module) -> bool:
    """Return True if the module has its own `__call__`, where older transformers checkpoints."""
    has_own_call = original_class(type(module)).__call__ is not nn.Module.__call__
    return has_own_call and module.training and getattr(module, "gradient_checkpointing", True)


class InsideHooks:
    """Packs what `forward` gets, and unpacks what it returns."""

    order, is_optional = Order.INSIDE_HOOKS, True

    def run(self, module: nn.Module, inner: Function, args: Args, kwargs: Kwargs) -> object:
        loan = None if torch.compiler.is_compiling() else _thread.current
        if loan is None or loan.module is not module:
            return inner(*args, **kwargs)
        args, kwargs = loan.take_back((args, kwargs))
        _thread.current = None
        return loan.lend(inner(*args, **kwargs))


def surround_hooks(modules: Sequence[nn.Module]) -> None:
    """Put both layers on each of these modules that lacks them."""
    new = [m for m in modules if OutsideHooks not in map(type, layers_of(m).get("__call__", ()))]
    outside = [(m, "__call__", OutsideHooks()) for m in new]
    wrap([*outside, *((m, "forward", InsideHooks()) for m in new)])
