"""The modes that a check's passes run under."""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._runtime.torch_private import dispatch
from .layout import RunPadded
from .rules import operators

_DROPOUTS = frozenset(
    operators("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
)
# Where each takes its `dropout_p`.
_ATTENTIONS = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


def refuse_gradients(*_: Any) -> NoReturn:
    raise RunPadded("takes gradients in its forward pass")


class NoDropout(TorchFunctionMode):
    """Turns dropout off, since it draws other numbers for packed tokens. It allows no backward."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func in _DIFFERENTIATING:
            refuse_gradients()
        if (at := _ATTENTIONS.get(func)) is not None:
            if at < len(args):
                args = (*args[:at], 0.0, *args[at + 1 :])
            else:
                kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **kwargs)


class NoCollectives(dispatch.QuietMode):
    """Stops a collective before it runs, since the other ranks are not in a check."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RunPadded("calls a collective, which its ranks would reach at different times")
        return func(*args, **(kwargs or {}))
