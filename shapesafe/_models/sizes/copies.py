"""A copy of a model that can be run without changing the model, or anything else."""

import copy
import random
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._runtime.own_hooks import OwnHooks
from ..._runtime.torch_private.modules import forward_hooks_of, global_forward_hooks, other_hooks_of
from ..joins.mender import Settings
from ..wrapping import drop_layers

OWN_ORDER = 1  # Of the layer that `any_size` adds.


class NotCopied(TypeError):
    def __init__(self, why: str) -> None:
        super().__init__(
            f"The model cannot be copied ({why}), and probing runs only on a copy. Probe a new "
            "instance of it and pass that rule, or pass a SizeRule that you write yourself."
        )


class _Copying(TorchFunctionMode):
    """It also copies tensors that are part of a graph, as the old `weight_norm` leaves."""

    def __init__(self, on_meta: bool) -> None:
        super().__init__()
        self.on_meta = on_meta

    def tensor(self, x: Tensor) -> Tensor:
        return x.detach().to("meta") if self.on_meta else x.detach().clone()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (
            self.tensor(args[0]) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))
        )


def copy_of(value: Any, on_meta: bool, memo: dict[int, Any] | None = None) -> Any:
    try:
        with _Copying(on_meta):
            return copy.deepcopy(value, memo)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise NotCopied(f"{type(error).__name__}: {error}") from error


def copy_of_model(model: nn.Module, on_meta: bool) -> nn.Module:
    """It has none of the user's hooks, and neither pads nor skips padding."""
    modules, copying = list(model.modules()), _Copying(on_meta)
    memo: dict[int, Any] = {
        id(p): nn.Parameter(copying.tensor(p), p.requires_grad)
        for p in model.parameters()
        if not nn.parameter.is_lazy(p)
    }
    own = OwnHooks(modules)
    for module in modules:
        memo.update({id(hooks): OrderedDict() for hooks in other_hooks_of(module)})
        for hooks in forward_hooks_of(module):
            for hook in hooks.values():
                if hook not in own:
                    memo[id(hook)] = _ignore
    copied = copy_of(model, on_meta, memo)
    for module in copied.modules():
        drop_layers(module, keeping=Settings.order)
    return copied


def _ignore(*args: Any) -> None:
    return None


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Restores the random generators, and silences warnings, global hooks and compilation."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(list(gpus)))
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for hooks in global_forward_hooks():
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.no_grad())
        yield
