"""Asks a model's own methods for the values that no checkpoint or record holds.

They run on a copy whose tensors are deferred, so they cost nothing for the tensors that are not
wanted. A value is trusted only if the method wrote every element of it.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.torch_private.dispatch import no_torch_function
from ..deferred.history import Ref, ref_of
from ..deferred.operators import blank, constant
from ..deferred.replay import is_defined
from ..deferred.session import recording
from ..model.shadow import Shadow, blamed_on, stand_in_with_value
from ..model.slots import Modules, Slot

ByPrefix = dict[str, nn.Module]
# The prefix of the module that a method belongs to, its name, and the module that it is given.
Call = tuple[str, str, "nn.Module | None"]


def _library_hooks(modules: ByPrefix, prefix: str) -> Iterator[Call]:
    """transformers' `_init_weights`, from the nearest model that has one, and timm's hook."""
    for outer in _outwards(prefix):
        if _initialises_modules(type(modules[outer])):
            yield outer, "_init_weights", modules[prefix]
            break
    if hasattr(type(modules[prefix]), "init_non_persistent_buffers"):
        yield prefix, "init_non_persistent_buffers", None


def _reset_methods(modules: ByPrefix, prefix: str) -> Iterator[Call]:
    for name in ("reset_parameters", "_reset_parameters"):
        if hasattr(type(modules[prefix]), name):
            yield prefix, name, None
            break


def _initialises_modules(kind: Any) -> bool:
    method = getattr(kind, "_init_weights", None)
    # timm has methods of this name too, but they are only a part of its constructors' work.
    if not inspect.isfunction(method) or method.__module__.startswith("timm."):
        return False
    code = inspect.unwrap(method).__code__
    defaults = len(inspect.unwrap(method).__defaults__ or ())
    is_static = isinstance(inspect.getattr_static(kind, "_init_weights"), staticmethod)
    return code.co_argcount - defaults + is_static == 2


def _outwards(prefix: str) -> Iterator[str]:
    """`prefix`, then each of its ancestors'."""
    while prefix:
        yield prefix
        prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
    yield ""


def trace_init_hooks(
    named: Modules, seeds: torch.Generator, slots: list[Slot], use_reset: bool
) -> dict[Slot, Ref]:
    """The values that the libraries' hooks, or else `reset_parameters()`, give these slots."""
    if not slots:
        return {}
    modules, find = dict(named), _reset_methods if use_reset else _library_hooks
    prefixes = {id(module): prefix for prefix, module in reversed(named)}
    owners = {prefixes[id(place.module)] for slot in slots for place in slot.places}
    involved = {outer for prefix in owners for outer in _outwards(prefix)}
    # Children first, as in a constructor: a parent may rescale what its children drew.
    order = [prefix for prefix, _ in named if prefix in involved]
    order.sort(key=lambda prefix: -prefix.count("."))
    calls = [call for prefix in order for call in find(modules, prefix)]
    if not calls:
        return {}

    wanted = {id(place.tensor) for slot in slots for place in slot.places}

    def stand_in(tensor: Tensor) -> Tensor:
        if id(tensor) in wanted:
            return blank(tensor.shape, tensor.dtype)
        return stand_in_with_value(tensor)

    # Untied, since constructors tie last: a head must not overwrite an embedding's padding row.
    shadow = Shadow(stand_in, keep_ties=False)
    bound = [
        (prefix, name, shadow.of(modules[prefix]), () if target is None else (shadow.of(target),))
        for prefix, name, target in calls
    ]
    with recording(seeds, watched=False):
        for prefix, name, copy, arguments in bound:
            with blamed_on(prefix, copy, f"{name}()"):
                getattr(copy, name)(*arguments)

    values = {}
    with no_torch_function():
        for slot in slots:
            for tensor in map(shadow.at, slot.places):
                if tensor is None:
                    continue
                ref = ref_of(tensor if tensor.is_meta else constant(tensor))
                if ref.shape == slot.shape and is_defined(ref):
                    values[slot] = ref
                    break
    return values
