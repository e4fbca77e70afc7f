"""Makes a throwaway copy of a model's modules, on which its hooks can run without changing it."""

import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.torch_private.dispatch import no_torch_function
from .._runtime.torch_private.modules import MODULE_FIELDS, RNN_CACHES, tables_of
from .._runtime.torch_private.tensor_objects import PARAMETER_FLAG, is_wrapper, make_subclass
from .deferred.history import has_record
from .deferred.operators import blank, copy_of, produced_by
from .deferred.session import original_class
from .model import ITEM, Attribute, Place, Slot

_CONTAINERS = (dict, OrderedDict, list, set)
# transformers' initialisers skip a tensor that has this attribute.
_STALE_MARKS = ("_is_hf_initialized", PARAMETER_FLAG)


def _empty_on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class Shadow:
    """Copies modules on demand. Each tensor is replaced by what `stand_in` gives for it.

    With `keep_ties`, places that share a tensor share its stand-in.
    """

    def __init__(
        self, stand_in: Callable[[Tensor], Tensor] = _empty_on_meta, *, keep_ties: bool = True
    ) -> None:
        self._make = stand_in
        self._keep_ties = keep_ties
        self._copies: dict[int, tuple[nn.Module, nn.Module]] = {}
        self._made: dict[int, Tensor] = {}
        self.stand_ins: dict[int, Tensor] = {}

    def of(self, module: nn.Module) -> Any:
        if id(module) in self._copies:
            return self._copies[id(module)][1]
        copy = object.__new__(type(module))
        self._copies[id(module)] = (module, copy)
        state = vars(copy)
        for name, value in vars(module).items():
            is_empty = type(value) in _CONTAINERS and not value  # As most tables of hooks are.
            state[name] = type(value)() if is_empty else self._copied(value)
        return copy

    def _copied(self, value: Any, nested: bool = False) -> Any:
        if isinstance(value, Tensor):
            return self._stand_in(value)
        if isinstance(value, nn.Module):
            return self.of(value)
        kind = type(value)
        if kind is types.MethodType and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self.of(value.__self__))
        if nested:
            return value
        if kind in (dict, OrderedDict):
            return kind([(key, self._copied(item, True)) for key, item in value.items()])
        if kind in (list, tuple):
            return kind([self._copied(item, True) for item in value])
        return set(value) if kind is set else value

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if self._keep_ties and id(tensor) in self.stand_ins:
            return self.stand_ins[id(tensor)]
        with no_torch_function():
            made = self._make(tensor)
            if isinstance(tensor, nn.Parameter):
                if is_wrapper(made) or is_wrapper(tensor):
                    made = nn.Parameter(made, tensor.requires_grad)
                else:
                    made = make_subclass(original_class(tensor), made, tensor.requires_grad)
        vars(made).update((k, v) for k, v in vars(tensor).items() if k not in _STALE_MARKS)
        self.stand_ins[id(tensor)] = self._made[id(made)] = made
        return made

    def hook(self, hook: Any) -> Any:
        """Return a load hook that acts on the copies, if its own module can be found in it."""
        function = self._copied(getattr(hook, "hook", hook), nested=True)
        if getattr(hook, "with_module", False):
            return types.MethodType(function, self.of(hook.module()))
        return function

    def at(self, place: Place | Slot) -> Tensor | None:
        """Return what the copy holds at `place` now."""
        if place.kind == ITEM or id(place.module) not in self._copies:
            return None
        copy = self.of(place.module)
        parameters, buffers, _ = tables_of(copy)
        for table in (parameters, buffers, vars(copy)):
            if place.leaf in table:
                value = table[place.leaf]
                return value if isinstance(value, Tensor) else None
        return None

    def changed_attributes(self) -> Iterator[Attribute]:
        """Yield the attributes that hooks set on the copies, other than those that hold tensors."""
        for module, copy in self._copies.values():
            old = vars(module)
            for name, value in vars(copy).items():
                if name in MODULE_FIELDS or name in RNN_CACHES:
                    continue
                if not ((name in old and _is_same(value, old[name])) or self._holds_copies(value)):
                    yield module, name, value

    def _holds_copies(self, value: object) -> bool:
        if isinstance(value, dict):
            value = list(value.values())
        for item in value if isinstance(value, (list, tuple)) else [value]:
            owner = getattr(item, "__self__", item) if callable(item) else item
            if isinstance(owner, nn.Module):
                return True
            if isinstance(item, Tensor) and (item.is_meta or id(item) in self._made):
                return True
        return False


def _is_same(new: Any, old: Any) -> bool:
    if new is old or type(new) is not type(old):
        return new is old
    if isinstance(new, dict):
        return new.keys() == old.keys() and all(new[key] is old[key] for key in new)
    if isinstance(new, (list, tuple)):
        return len(new) == len(old) and all(a is b for a, b in zip(new, old, strict=True))
    return isinstance(new, set) and new == old


def stand_in_with_value(tensor: Tensor) -> Tensor:
    """Return a deferred tensor with the value that `tensor` has, as far as that is known."""
    shape, dtype = tensor.shape, tensor.dtype
    if is_wrapper(tensor) or tensor.layout is not torch.strided:
        return blank(shape, dtype)
    if not tensor.is_meta:
        return produced_by(lambda: tensor.detach().to("cpu", copy=True), shape, dtype)
    return copy_of(tensor) if has_record(tensor) else blank(shape, dtype)
