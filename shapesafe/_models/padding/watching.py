"""The modes that a check's passes run under."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._runtime.torch_private import dispatch
from ..._runtime.torch_private.tensor_objects import storage_identity
from ..._runtime.trees import map_nested, nested
from .layout import RunPadded
from .rules import operators
from .snapshot import Snapshot, has_storage

_DROPOUTS = frozenset(
    operators("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
)
# Where each takes its `dropout_p`.
_ATTENTIONS = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


def refuse_gradients(*_: Any) -> NoReturn:
    raise RunPadded("takes gradients in its forward pass")


class Steady(TorchFunctionMode):
    """No dropout, and no trainable weight that is all zeros.

    A gate that starts at zero hides what lies behind it from the outputs, but not from its own
    gradient. So the check opens every such gate.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        trained = [
            x for x in weights if x.requires_grad and has_storage(x)
        ] * torch.is_grad_enabled()
        generator = torch.Generator().manual_seed(0)
        self._opened = {
            id(x): x
            + (torch.rand(x.shape, generator=generator, device="cpu") + 1).to(x)
            / (4 * max(x.shape[-1:], default=1) ** 0.5)
            for x in trained
            if x.is_floating_point() and x.numel() and not (x.flatten()[-1] or x.any())
        }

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
        if self._opened:
            args, kwargs = map_nested(lambda x: self._opened.get(id(x), x), Tensor, (args, kwargs))
        return func(*args, **kwargs)


class Watch(dispatch.QuietMode):
    """Stops a collective before it runs, copies state before it is written, and follows tokens."""

    def __init__(self, snapshots: Sequence[Snapshot]) -> None:
        super().__init__()
        self._snapshots = snapshots
        self._reached: set[int] = set()  # The storages that hold anything made from tokens.

    def follow(self, tokens: Tensor) -> None:
        self._reached |= _storages(tokens)

    def has_reached(self, value: Any) -> bool:
        return not self._reached.isdisjoint(_storages(value))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            raise RunPadded("calls a collective, which its ranks would reach at different times")
        schema, written = dispatch.schema_of(func), []
        for at, parameter in enumerate(schema.arguments if schema.is_mutable else ()):
            if parameter.alias_info and parameter.alias_info.is_write:
                written += nested(
                    Tensor, args[at] if at < len(args) else kwargs.get(parameter.name)
                )
        for x in filter(has_storage, written):
            for snapshot in self._snapshots:
                snapshot.before_writing(x)
        result = func(*args, **kwargs)
        if self._reached:
            takes_values = "::new_" not in schema.name and not schema.name.endswith("_like")
            if takes_values and self.has_reached((args, kwargs)):
                self._reached |= _storages((result, written))
            else:  # A new storage may lie where a freed one did.
                self._reached -= _storages(result)
        return result


def _storages(tree: Any) -> set[int]:
    return {storage_identity(x) for x in nested(Tensor, tree) if has_storage(x)}
