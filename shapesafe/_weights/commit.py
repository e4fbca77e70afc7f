"""Puts all the new values into the model, or none.

Ctrl-C can land between any two instructions. So all changes are prepared before any is made, and
`undo` is right whether `do` ran in full, in part or not at all.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.torch_private.dispatch import no_subclass_function
from .._runtime.torch_private.dtensor import shard_state, with_local_shard
from .._runtime.torch_private.tensor_objects import (
    PARAMETER_FLAG,
    can_share_data,
    identity_of,
    is_wrapper,
    reattach_gradient_hooks,
    storage_identity,
    swap_impl,
)
from .deferred.history import is_dense
from .deferred.session import original_class
from .distributed import tell_fsdp
from .model import ATTRIBUTE, ITEM, Attribute, Modules, Slot, table_of
from .plan.load_plan import KEPT, VIEW, LoadPlan
from .staging import view_of

_ABSENT = object()


class Transaction:
    """Makes every change to the model, or undoes those that it has made."""

    def __init__(self) -> None:
        self._changes: list[Change] = []
        self._modules: Modules = ()
        self._has_shards = self._has_begun = False

    def prepare(
        self, plan: LoadPlan, values: dict[Slot, Tensor], attributes: list[Attribute]
    ) -> None:
        with no_subclass_function():
            self._changes = changes_for(plan, values, [*plan.attributes, *attributes])
        self._modules = plan.inventory.modules
        self._has_shards = any(slot.is_sharded for slot in values)

    def do(self) -> None:
        self._has_begun = True
        with no_subclass_function():
            for change in self._changes:
                change.do()
        if self._has_shards:
            tell_fsdp(self._modules)
        for module in [module for _, module in self._modules if isinstance(module, nn.RNNBase)]:
            module.flatten_parameters()

    def undo(self) -> None:
        """Restore the model and drop the new values, without stopping for another Ctrl-C."""
        while self._has_begun:
            with suppress(KeyboardInterrupt):
                with no_subclass_function():
                    while self._changes:
                        self._changes[-1].undo()
                        self._changes.pop()
                if self._has_shards:
                    tell_fsdp(self._modules)
                self._has_begun = False
        self._changes.clear()


class _Swaps:
    """Swaps each tensor's contents, and keeps its Python object, which an optimizer may hold.

    `torch.utils.swap_tensors` would drop their attributes and hooks, and refuse an RNN's weights.
    This is the change for every meta tensor, so it keeps lists instead of an object for each.
    """

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.carriers: list[Tensor] = []
        self.classes: list[type[Tensor]] = []
        self.identities: list[int] = []
        self.shards: list[tuple[Tensor, str, object, object]] = []  # An attribute, old and new.

    def add(self, tensor: Tensor, value: Tensor, slot: Slot) -> None:
        carrier = value.detach() if slot.tied else value
        if slot.is_sharded:
            carrier = with_local_shard(tensor, carrier)
            old, new = shard_state(tensor), shard_state(carrier)
            self.shards += [(tensor, name, old[name], new[name]) for name in old]
        if tensor.requires_grad:
            carrier.requires_grad_()
        self.tensors.append(tensor)
        self.carriers.append(carrier)
        self.classes.append(type(tensor))
        self.identities.append(identity_of(tensor))

    def do(self) -> None:
        for tensor, carrier, old in zip(self.tensors, self.carriers, self.classes, strict=True):
            swap_impl(tensor, carrier)
            reattach_gradient_hooks(tensor)
            if old is not nn.Parameter and (kind := original_class(tensor)) is not old:
                tensor.__class__ = kind
                if kind is nn.Parameter:
                    vars(tensor).pop(PARAMETER_FLAG, None)
        for tensor, name, _, value in self.shards:
            setattr(tensor, name, value)

    def undo(self) -> None:
        columns = self.tensors, self.carriers, self.classes, self.identities
        for tensor, carrier, kind, identity in zip(*columns, strict=True):
            if identity_of(tensor) != identity:
                swap_impl(tensor, carrier)
            if type(tensor) is not kind:
                if type(tensor) is nn.Parameter:
                    setattr(tensor, PARAMETER_FLAG, True)
                tensor.__class__ = kind
        for tensor, name, value, _ in self.shards:
            setattr(tensor, name, value)


class _SetData:
    """Sets a real tensor's `data`, as `Module.to` does, so that DDP's gradient hooks survive."""

    __slots__ = ("new", "new_grad", "old", "old_grad", "tensor")

    def __init__(self, tensor: Tensor, value: Tensor) -> None:
        self.tensor, self.old, self.new = tensor, tensor.data, value
        self.old_grad = grad = tensor.grad
        self.new_grad = None if grad is None else grad.to(value.device, value.dtype)

    def do(self) -> None:
        self.tensor.data, self.tensor.grad = self.new, self.new_grad

    def undo(self) -> None:
        self.tensor.data, self.tensor.grad = self.old, self.old_grad


class _Rebind:
    """Sets one key of a module's dict."""

    __slots__ = ("key", "new", "old", "table")

    def __init__(self, table: dict[str, object], key: str, new: Any) -> None:
        self.table, self.key, self.new = table, key, new
        self.old = table[key] if key in table else _ABSENT  # noqa: SIM401 (TorchScript has no get)

    def do(self) -> None:
        self.table[self.key] = self.new

    def undo(self) -> None:
        if self.old is _ABSENT:
            self.table.pop(self.key, None)
        else:
            self.table[self.key] = self.old


class _RebindView(_Rebind):
    """Sets the key to a view of `(base, slot)`, once an earlier change has filled the base."""

    def do(self) -> None:
        with torch.enable_grad():  # Gradients must still reach the parameter.
            self.table[self.key] = view_of(*self.new)


class _Overwrite:
    """Writes into shared memory, so that the other processes see the new values too."""

    def __init__(self, tensor: Tensor, value: Tensor) -> None:
        self.memory, self.old, self.new = tensor.data, tensor.data.clone(), value

    def do(self) -> None:
        self.memory.copy_(self.new)

    def undo(self) -> None:
        self.memory.copy_(self.old)


class _Evaluate:
    """Puts the model in eval mode."""

    def __init__(self, modules: Modules) -> None:
        self.old = [(module, module.training) for _, module in modules]

    def do(self) -> None:
        self.old[0][0].eval()

    def undo(self) -> None:
        for module, was_training in self.old:
            vars(module)["training"] = was_training


Change = _Swaps | _SetData | _Rebind | _Overwrite | _Evaluate


def changes_for(
    plan: LoadPlan, values: dict[Slot, Tensor], attributes: list[Attribute]
) -> list[Change]:
    """Return the changes that put `values` into the model. It takes over their tensor objects."""
    swaps = _Swaps()
    changes: list[Change] = [swaps]
    rebinds: list[Change] = []  # These come last, so that a view is taken of the new value.
    changed: set[int] = set()
    overwritten = _keep_shared(plan, values)
    for choice in plan.choices:
        slot = choice.slot
        if (value := values.get(slot)) is None:
            continue
        for place in slot.places:
            tensor, stays = place.tensor, slot in overwritten
            is_meta = tensor.is_meta
            if not stays and place.kind != ITEM and tensor.grad_fn is not None:
                if choice.origin == VIEW:
                    base = plan.inventory.bases[slot].tensor
                    rebinds.append(_RebindView(table_of(place), place.leaf, (base, slot)))
                else:
                    rebinds.append(_Rebind(table_of(place), place.leaf, value.detach()))
            elif not (stays or is_meta) and (place.kind == ATTRIBUTE or _is_foreign(slot, tensor)):
                if tensor is not slot.tensor or not slot.is_saved or _is_foreign(slot, tensor):
                    new = _as_kind_of(tensor, value)  # Others may share the old one.
                    rebinds.append(_Rebind(table_of(place), place.leaf, new))
            elif id(tensor) not in changed:
                changed.add(id(tensor))
                if is_meta:  # A tied name that is still on meta joins the shared memory.
                    swaps.add(tensor, slot.tensor.detach() if stays else value, slot)
                elif stays:
                    changes.append(_Overwrite(tensor, value))
                elif not slot.is_sharded and can_share_data(tensor, value):
                    changes.append(_SetData(tensor, value))
                else:
                    swaps.add(tensor, value, slot)
    rebinds += [_Rebind(table_of(p), p.leaf, tensor) for p, tensor in plan.inventory.ties]
    rebinds += [_Rebind(vars(module), name, value) for module, name, value in attributes]
    if plan.ends_in_eval_mode:
        rebinds.append(_Evaluate(plan.inventory.modules))
    return [*changes, *rebinds, *_marks(plan)]


def _keep_shared(plan: LoadPlan, values: dict[Slot, Tensor]) -> set[Slot]:
    """Return the slots whose shared memory can hold their new values; share the others' anew."""
    fitting, bases = set(), plan.inventory.bases
    shared = [slot for slot in values if not slot.is_meta and _is_shared(slot.tensor)]
    for slot in sorted(shared, key=bases.__contains__):
        value, base = values[slot], bases.get(slot, slot)
        fits = value.is_cpu and (value.dtype, value.shape) == (slot.dtype, slot.shape)
        if base in fitting and storage_identity(value) == storage_identity(values[base]):
            del values[slot]  # It is a view, and sees what is written to its base.
        elif base is slot and fits and is_dense(slot.shape, slot.tensor.stride()):
            fitting.add(slot)
        elif value.is_cpu:
            value.share_memory_()
    return fitting


def _is_shared(x: Tensor) -> bool:
    is_plain = x.is_cpu and x.layout is torch.strided and not is_wrapper(x)
    return is_plain and x.untyped_storage().is_shared()


def _marks(plan: LoadPlan) -> Iterator[Change]:
    """Yield the changes that mark what was filled, so that no library initialises it again."""
    for library in plan.libraries:
        if (mark := library.mark()) is not None:
            places = [(p, c.origin) for c in plan.choices for p in c.slot.places if p.kind != ITEM]
            places = [(p, origin) for p, origin in places if p.name.startswith(library.prefix)]
            kept = {id(p.module) for p, origin in places if origin == KEPT}
            filled = (x for p, origin in places if origin != KEPT for x in (p.tensor, p.module))
            marked = {id(x): x for x in filled if id(x) not in kept}
            yield from (_Rebind(vars(x), mark, True) for x in marked.values())


def _is_foreign(slot: Slot, tensor: Tensor) -> bool:
    """Return True for another library's wrapper tensor, which only that library can fill."""
    return not slot.is_sharded and is_wrapper(tensor)


def _as_kind_of(tensor: Tensor, value: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(value, tensor.requires_grad)
    return value.detach().requires_grad_(tensor.requires_grad)
