"""Puts the staged values into the model: all of them, or none.

Ctrl-C can land between any two instructions. So a change is prepared whole before any is made,
and `undo` is right whether `do` ran in full, in part or not at all.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._runtime.torch_private.dispatch import no_subclass_function
from .._runtime.torch_private.dtensor import shard_state, with_local_shard
from .._runtime.torch_private.modules import load_result, post_load_hooks
from .._runtime.torch_private.tensor_objects import (
    PARAMETER_FLAG,
    can_share_data,
    identity_of,
    is_wrapper,
    reattach_gradient_hooks,
    swap_impl,
)
from .deferred import original_class
from .inventory import ATTRIBUTE, ITEM, VIEW, Modules, Place, Slot
from .shadow import is_fsdp_hook, table_for
from .staging import view_of

_ABSENT = object()


class Change(Protocol):
    def do(self) -> None: ...

    def undo(self) -> None: ...


class _Swap:
    """Gives a Python tensor another C++ one. Whoever holds it, an optimizer say, sees the value.

    `torch.utils.swap_tensors` would drop its attributes and hooks, and refuse an RNN's weights.
    """

    __slots__ = ("carrier", "kind", "old", "shard", "tensor")

    def __init__(self, tensor: Tensor, value: Tensor, is_sharded: bool) -> None:
        self.tensor = tensor
        self.kind = type(tensor)
        self.old = identity_of(tensor)
        self.carrier = value.detach()
        self.shard = None
        if is_sharded:
            self.carrier = with_local_shard(tensor, self.carrier)
            self.shard = shard_state(tensor), shard_state(self.carrier)
        if tensor.requires_grad:
            self.carrier.requires_grad_()

    def do(self) -> None:
        tensor = self.tensor
        swap_impl(tensor, self.carrier)
        reattach_gradient_hooks(tensor)
        kind = original_class(tensor)
        if kind is not self.kind:
            tensor.__class__ = kind
            if kind is nn.Parameter:
                vars(tensor).pop(PARAMETER_FLAG, None)
        if self.shard is not None:
            self._set(self.shard[1])

    def undo(self) -> None:
        tensor = self.tensor
        if identity_of(tensor) != self.old:
            swap_impl(tensor, self.carrier)
        if type(tensor) is not self.kind:
            if type(tensor) is nn.Parameter:
                setattr(tensor, PARAMETER_FLAG, True)
            tensor.__class__ = self.kind
        if self.shard is not None:
            self._set(self.shard[0])

    def _set(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self.tensor, name, value)


class _SetData:
    """For a real tensor, as `Module.to` does: DDP's hooks on its accumulator then survive."""

    __slots__ = ("new", "old", "tensor")

    def __init__(self, tensor: Tensor, value: Tensor) -> None:
        self.tensor = tensor
        grad = tensor.grad
        self.old = (tensor.data, grad)
        self.new = (value, None if grad is None else grad.to(value.device, value.dtype))

    def do(self) -> None:
        self.tensor.data, self.tensor.grad = self.new

    def undo(self) -> None:
        self.tensor.data, self.tensor.grad = self.old


class _Rebind:
    """Sets one key of a module's dict, to a value that may exist only after earlier changes."""

    __slots__ = ("key", "make", "old", "table")

    def __init__(self, table: Any, key: str, make: Callable[[], Any]) -> None:
        self.table, self.key, self.make = table, key, make
        self.old = table[key] if key in table else _ABSENT  # noqa: SIM401 (TorchScript has no get)

    def do(self) -> None:
        self.table[self.key] = self.make()

    def undo(self) -> None:
        if self.old is _ABSENT:
            self.table.pop(self.key, None)
        else:
            self.table[self.key] = self.old


class Commit:
    """Every change to the model, ready to be made."""

    def __init__(
        self,
        modules: Modules,
        slots: list[Slot],
        values: dict[Slot, Tensor],
        attributes: list[tuple[nn.Module, str, Any]],
    ) -> None:
        self.changes: list[Change] = []
        self.rebinds: list[Change] = []
        self.has_begun = False
        with no_subclass_function():
            for slot in slots:
                if slot in values:
                    self._prepare(slot, values[slot])
                for place, tensor in slot.ties:
                    self._rebind(place, tensor)
        for module, name, value in attributes:
            self.rebinds.append(_Rebind(vars(module), name, _always(value)))
        self.changes += self.rebinds
        self.recurrent = [module for _, module in modules if isinstance(module, nn.RNNBase)]
        is_sharded = any(slot.is_sharded for slot in values)
        self.fsdp_hooks = [
            (hook, module)
            for _, module in (modules if is_sharded else ())
            for hook in post_load_hooks(module).values()
            if is_fsdp_hook(hook)
        ]

    def _prepare(self, slot: Slot, value: Tensor) -> None:
        done = set()
        for place in slot.places:
            tensor = place.tensor
            if place.kind != ITEM and tensor.grad_fn is not None:
                self._rebind_computed(slot, place, value)
            elif not tensor.is_meta and (place.kind == ATTRIBUTE or _is_foreign(slot, tensor)):
                if tensor is not slot.tensor or not slot.is_saved or _is_foreign(slot, tensor):
                    self._rebind(place, _as_kind_of(tensor, value))  # Others may share it.
            elif id(tensor) not in done:
                done.add(id(tensor))
                is_plain = not (tensor.is_meta or slot.is_sharded)
                if is_plain and can_share_data(tensor, value):
                    self.changes.append(_SetData(tensor, value))
                else:
                    self.changes.append(_Swap(tensor, value, slot.is_sharded))

    def _rebind(self, place: Place, tensor: Tensor) -> None:
        self.rebinds.append(_Rebind(table_for(place), place.leaf, _always(tensor)))

    def _rebind_computed(self, slot: Slot, place: Place, value: Tensor) -> None:
        base = slot.base if slot.origin == VIEW else None
        if base is None:
            self._rebind(place, value.detach())
            return

        def view() -> Tensor:
            with torch.enable_grad():  # Gradients must still reach the parameter.
                return view_of(base.tensor, slot)

        self.rebinds.append(_Rebind(table_for(place), place.leaf, view))

    def do(self) -> None:
        self.has_begun = True
        with no_subclass_function():
            for change in self.changes:
                change.do()
        self._tell_fsdp()
        for module in self.recurrent:
            module.flatten_parameters()

    def undo(self) -> None:
        """Does not stop for another Ctrl-C."""
        while self.has_begun:
            try:
                with no_subclass_function():
                    while self.changes:
                        self.changes[-1].undo()
                        self.changes.pop()
                self._tell_fsdp()
                self.has_begun = False
            except KeyboardInterrupt:
                continue

    def _tell_fsdp(self) -> None:
        """FSDP keeps a padded view of each shard, which these hooks of its own renew."""
        for hook, module in self.fsdp_hooks:
            hook(module, load_result([]))


def _always(value: Any) -> Callable[[], Any]:
    return lambda: value


def _is_foreign(slot: Slot, tensor: Tensor) -> bool:
    """Another library's wrapper, whose insides only it knows."""
    return not slot.is_sharded and is_wrapper(tensor)


def _as_kind_of(tensor: Tensor, value: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(value, tensor.requires_grad)
    return value.detach().requires_grad_(tensor.requires_grad)
