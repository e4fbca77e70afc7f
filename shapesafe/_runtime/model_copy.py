"""Copies a model and its arguments for a trial. The parameters' memory is shared, not copied."""

import collections
import copy
import functools
import operator
import random
import sys
import types
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, nn

from .torch_private import modules
from .torch_private.tensor_objects import is_wrapper, make_subclass, storage_identity
from .trees import slots_of, with_items

Copy = TypeVar("Copy")

# How many ordinary objects in a row are copied. Further ones are shared, since an attribute such
# as `trainer` leads to the whole program. Modules and containers do not count.
_MODEL_DEPTH, _ARGUMENT_DEPTH = 2, 4
_SHARED = (str, bytes, int, float, type, types.NoneType, types.ModuleType, torch.dtype, torch.Size)
_SELF_CONTAINED = (numpy.ndarray, random.Random)


def has_storage(x: object) -> bool:
    """Return True if `x` is a tensor whose values lie in its own strided memory."""
    return (
        isinstance(x, Tensor)
        and not (is_wrapper(x) or nn.parameter.is_lazy(x))
        and x.layout == torch.strided
        and not (x.is_nested or x.is_meta or x.is_quantized)
    )


def view_on(storage: torch.UntypedStorage, x: Tensor) -> Tensor:
    """Return a tensor that lies in `storage` as `x` lies in its own."""
    view = torch.empty(0, dtype=x.dtype, device=storage.device)
    return view.set_(storage, x.storage_offset(), x.shape, x.stride())


class Copier:
    """Copies one model and its arguments. Whatever they share, the copies share too.

    `copy.deepcopy` would fail on a lock or a file, would leave a closure pointing at the real
    model, and would fail if another thread added an attribute meanwhile.
    """

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self._copies: dict[int, tuple[object, object]] = {}  # The original is held, to keep its id.
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._own_hooks = OwnHooks(())
        # The storages of all real tensors that were met. A trial must not write to them. They
        # are held, or a new storage could get the address of one.
        self.real_storages: dict[int, torch.UntypedStorage] = {}

    def model(self, model: nn.Module) -> nn.Module:
        """Return the copy of a model."""
        self._own_hooks = OwnHooks(list(model.modules()))
        # First, so that an attribute that views a parameter still does.
        for parameter in model.parameters():
            self._copy(parameter, 0)
        return self._copy(model, _MODEL_DEPTH)

    def arguments(self, tree: object) -> object:
        """Return a new copy of a call's arguments. What the model holds is copied only once."""
        others = copy.copy(self)
        others._copies, others._storages = dict(self._copies), dict(self._storages)
        return others._copy(tree, _ARGUMENT_DEPTH)

    def _copy(self, value: object, depth: int) -> Any:
        if isinstance(value, _SHARED):
            return value
        if id(value) not in self._copies:
            self._note(value, self._new_copy(value, depth))
        return self._copies[id(value)][1]

    def _note(self, value: object, copied: Copy) -> Copy:
        self._copies[id(value)] = value, copied
        return copied

    def _new_copy(self, value: object, depth: int) -> object:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, torch.jit.ScriptModule):
            with torch.no_grad():  # Or the copied parameters would be no leaves.
                return copy.deepcopy(value).to(self._device)
        if isinstance(value, nn.Module):
            return self._module(value, depth)
        if isinstance(value, torch.device):
            return value if self._device is None or value.type == "cpu" else self._device
        if isinstance(value, torch.Generator):
            return torch.Generator(value.device).set_state(value.get_state())
        # Named only here, since `numpy.random` is imported when it is first used.
        if isinstance(value, (*_SELF_CONTAINED, numpy.random.Generator, numpy.random.RandomState)):
            return copy.deepcopy(value)
        if isinstance(value, tuple):
            items = [self._copy(item, depth) for item in value]
            return value if all(map(operator.is_, items, value)) else with_items(value, items)
        if isinstance(value, (dict, list, set, collections.deque)):
            return self._object(value, depth)
        if isinstance(value, (types.MethodType, types.FunctionType, functools.partial)):
            return self._function(value, depth)
        if isinstance(value, weakref.ref) and id(value()) in self._copies:
            return weakref.ref(self._copy(value(), depth))
        has_attributes = hasattr(value, "__dict__") or hasattr(type(value), "__slots__")
        return self._object(value, depth - 1) if depth and has_attributes else value

    def _tensor(self, x: Tensor) -> Tensor:
        """Copy a tensor. A parameter's copy shares its memory, unless it changes device."""
        is_parameter = isinstance(x, nn.Parameter)
        if nn.parameter.is_lazy(x):
            return type(x)(x.requires_grad, self._device or x.device, x.dtype)  # type: ignore[call-arg, arg-type]
        if not has_storage(x):
            data = x.detach().to(self._device, copy=True)
            return nn.Parameter(data, x.requires_grad) if is_parameter else data
        self.real_storages[key := storage_identity(x)] = x.untyped_storage()
        if self._device not in (None, x.device) or x.is_conj() or x.is_neg():
            data = x.detach().to(self._device, copy=True)
        elif is_parameter or key in self._storages or x.nbytes >= x.untyped_storage().nbytes():
            if key not in self._storages:
                storage = x.untyped_storage()
                self._storages[key] = storage if is_parameter else storage.clone()
            data = view_on(self._storages[key], x)
        else:  # It may be one batch of a whole data set.
            data = x.detach().clone()
        copied = self._note(x, make_subclass(type(x), data, x.requires_grad and x.is_leaf))
        vars(copied).update(self._copy(vars(x).copy(), 0))
        if x.requires_grad and not x.is_leaf:  # Unlike a leaf, it may be changed in place.
            with torch.enable_grad():
                return copied.requires_grad_().clone()
        return copied

    def _module(self, module: nn.Module, depth: int) -> nn.Module:
        copied = self._note(module, object.__new__(type(module)))
        fields = modules.fields_for_copy(module, self._own_hooks)
        for name, value in fields.items():
            vars(copied)[name] = self._copy(value, depth)
            # A hook's handle must lead to the copy's table, or a lazy module would lose its hook.
            if isinstance(value, dict) and name in modules.MODULE_FIELDS:
                self._note(vars(module)[name], vars(copied)[name])
        modules.call_without_global_hooks(copied)
        return copied

    def _function(self, function: Any, depth: int) -> object:
        """Copy a function, so that what was bound to the model is bound to the copy."""
        if isinstance(function, types.MethodType):
            return types.MethodType(function.__func__, self._copy(function.__self__, depth))
        if isinstance(function, functools.partial):
            parts = function.func, function.args, function.keywords
            inner, args, keywords = self._copy(parts, depth)
            copied: Any = functools.partial(inner, *args, **keywords)
        elif (eager := modules.uncompiled(function)) is not function:
            return self._copy(eager, depth)
        elif function.__closure__:
            cells = tuple(types.CellType() for _ in function.__closure__)
            copied = types.FunctionType(
                function.__code__, function.__globals__, None, function.__defaults__, cells
            )
            copied.__kwdefaults__ = function.__kwdefaults__
            self._note(function, functools.update_wrapper(copied, function, updated=()))
            del copied.__wrapped__
            for new, old in zip(cells, function.__closure__, strict=True):
                with suppress(ValueError):  # The variable has no value yet.
                    new.cell_contents = self._copy(old.cell_contents, min(depth, 1))
        else:
            return function
        vars(copied).update(vars(function))
        return copied

    def _object(self, value: object, depth: int) -> object:
        try:
            copied = self._note(value, copy.copy(value))
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # A handle to something outside Python, such as a file or a group.
            return value
        if copied is value:  # An enum's member, or a logger.
            return value
        if isinstance(copied, (dict, list, collections.deque)):
            items = copied.items() if isinstance(copied, dict) else enumerate(copied)
            for key, item in list(items):
                if (new := self._copy(item, depth)) is not item:
                    copied[key] = new
        for name, item in list(getattr(copied, "__dict__", {}).items()):
            vars(copied)[name] = self._copy(item, depth)
        for name, item in slots_of(copied).items():
            if (new := self._copy(item, depth)) is not item:
                object.__setattr__(copied, name, new)
        return copied


class OwnHooks:
    """Tells whether a hook belongs to the model itself: `hook in own_hooks`.

    Transformers and timm gather a model's features with hooks, and torch computes weights in them.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules

    def __contains__(self, hook: object) -> bool:
        while isinstance(hook, functools.partial):
            hook = hook.func
        return (
            id(getattr(hook, "__self__", None)) in self._ids or _library_of(hook) in self._libraries
        )

    @functools.cached_property
    def _ids(self) -> set[int]:
        return set(map(id, self._modules))

    @functools.cached_property
    def _libraries(self) -> set[str | None]:
        kinds = set(map(type, self._modules))
        return {_library_of(base) for kind in kinds for base in kind.__mro__} - {None}


def _library_of(value: object) -> str | None:
    """Return the name of the installed package that defines `value`, or None."""
    name = (getattr(value, "__module__", None) or "").partition(".")[0]
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name if name in ("torch", "transformers") or "-packages" in file else None
