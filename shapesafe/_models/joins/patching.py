"""patch and unpatch: put a model's calls under the mode that mends its joins.

Each module gets a subclass of its own class, of the same name. A hook would not end the mode on
Ctrl-C, and a bound method in the instance would tie every replica to the original.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_compiling

from ..._align.options import parse_options
from ..._runtime.torch_private.tracing import innermost_function_mode
from .mender import Mender, Settings

Model = TypeVar("Model", bound=nn.Module)

_SETTINGS = "_shapesafe_settings"
_ORIGINAL = "_shapesafe_original"
_OPTIONS = {
    "like": None,
    "size": None,
    "dims": None,
    "anchor": "center",
    "fill": "replicate",
    "resize": None,
    "align_corners": False,
    "tolerance": None,
}

# Under any mode these leave their fused paths, and their results change in the last bits.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

_subclasses: "weakref.WeakValueDictionary[tuple[type, str], type]" = weakref.WeakValueDictionary()


def patch(model: Model, **options: Any) -> Model:
    """Make a model mend its own `cat`, `stack` and `+`, with `cat`'s options. Changes it in place.

    A call that torch accepts is left alone. Each call site that is mended warns once. With
    `fast_resize=True`, the model's own `F.interpolate` calls run on shapesafe's kernels too.

    >>> class Join(torch.nn.Module):
    ...     def forward(self, up, skip):
    ...         return torch.cat([up, skip], 1)
    >>> patch(Join())(torch.ones(1, 2, 16, 16), torch.ones(1, 2, 15, 15)).shape
    torch.Size([1, 4, 15, 15])
    """
    _check_module("patch", model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("A TorchScript model runs no Python to patch. Patch it, then trace it.")
    fast_resize = options.pop("fast_resize", False)
    if not isinstance(fast_resize, bool):
        raise TypeError(f"fast_resize must be True or False, not {fast_resize!r}.")
    for name in options.keys() - _OPTIONS.keys():
        known = ", ".join([*_OPTIONS, "fast_resize"])
        raise TypeError(f"patch() has no option {name!r}. It takes {known}.")
    parsed = parse_options(**(_OPTIONS | options))
    if options.get("like") is not None or parsed.size not in (None, "min", "max"):
        raise ValueError('One size cannot suit every join of a model. Pass size="min" or "max".')
    settings = Settings(options, parsed.dims, set(), fast_resize)
    # Every module enters the mode itself, since checkpointing calls it again during backward.
    classes = [(module, _patched_class(module, fast_resize)) for module in model.modules()]
    for module, patched in classes:
        if patched is not None:
            module.__class__ = patched
            module.__dict__[_SETTINGS] = settings
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place. A model that was never patched is left as it is."""
    _check_module("unpatch", model)
    for module in model.modules():
        # Where another library has subclassed ours since, ours stays, and does nothing.
        if module.__dict__.pop(_SETTINGS, None) is not None:
            module.__class__ = vars(type(module)).get(_ORIGINAL, type(module))
    return model


def _check_module(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}() takes a torch.nn.Module, not a {type(model).__name__}.")


def _patched_class(module: nn.Module, fast_resize: bool) -> type | None:
    """None for torch's own layers, which join nothing that could need mending."""
    original = type(module)
    if hasattr(original, _ORIGINAL):
        return original
    if isinstance(module, torch.jit.ScriptModule):
        return None
    # The subclass's forward would be hidden by one in the instance, as accelerate's hooks set.
    if "forward" in module.__dict__ and not isinstance(module, _FUSED):
        return _subclass(original, "__call__")
    for method in ("forward", "__call__"):
        if not (getattr(getattr(original, method), "__module__", None) or "").startswith("torch."):
            return _subclass(original, method)
    if fast_resize and isinstance(module, nn.Upsample):
        return _subclass(original, "forward")
    return _subclass(original, "suspend") if isinstance(module, _FUSED) else None


def _subclass(original: type, kind: str) -> type:
    subclass = _subclasses.get((original, kind))
    if subclass is None:
        method = "forward" if kind == "suspend" else kind
        wrap = _suspending if kind == "suspend" else _mending

        def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
            return _new_patched, (original, kind), self.__getstate__()

        members = {
            method: wrap(getattr(original, method)),
            _ORIGINAL: original,
            "__reduce_ex__": reduce,
            "__module__": original.__module__,
            "__qualname__": original.__qualname__,
            "__doc__": original.__doc__,
        }
        subclass = type(original)(original.__name__, (original,), members)
        _subclasses[original, kind] = subclass
    return subclass


def _new_patched(original: type, kind: str) -> Any:
    """Pickles of patched models name this function, so it keeps its name and its arguments."""
    return object.__new__(_subclass(original, kind))


def _mending(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def mending(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        settings = getattr(self, _SETTINGS, None)
        mode = innermost_function_mode()
        if settings is None or (isinstance(mode, Mender) and mode.settings is settings):
            return method(self, *args, **kwargs)
        with Mender(settings):
            return method(self, *args, **kwargs)

    return mending


def _suspending(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def suspending(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        mode = None if is_compiling() else innermost_function_mode()
        if not isinstance(mode, Mender):
            return method(self, *args, **kwargs)
        mode.__exit__(None, None, None)
        try:
            return suspending(self, *args, **kwargs)
        finally:
            mode.__enter__()

    return suspending
