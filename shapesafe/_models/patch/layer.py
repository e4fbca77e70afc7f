"""The mode that a patched model runs under. It mends the joins that torch would refuse."""

import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ..._align import api
from ..._align.options import A_THIRD
from ..._align.shapes import is_one
from ..._runtime.errors import ShapeError
from ..._runtime.frames import users_line
from ..._runtime.symbolic import known
from ..._runtime.torch_private.shortcuts import torch_cat
from ..._runtime.torch_private.tracing import innermost_function_mode
from ..._runtime.trees import tensors_of
from ..._runtime.trial import is_in_trial
from ..wrap import Order
from .resizing import fast_interpolate
from .tables import FOLLOWED, Tables, is_dense, may_be_masks

_CATS = (torch_cat, torch.concat, torch.concatenate)
# A strict export gives the mode the operator, and not the method.
_ADDS = (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__, operator.add)
_IN_PLACE_ADDS = (Tensor.add_, Tensor.__iadd__, operator.iadd)
_INTERPOLATE = torch.nn.functional.interpolate
_JOINS = (*_CATS, torch.stack, *_ADDS, *_IN_PLACE_ADDS)

_PATCHED_CURE = 'In a patched model the options go to patch(), with size="min" or "max" for like=.'
_ROUNDED = "the output's size", 0  # Among the places that have been warned of.


@dataclass(eq=False)
class Settings:
    """The layer that the modules of one patched model share. Pickles name it, and its fields."""

    options: dict[str, Any]
    dims: tuple[int, ...] | None
    warned: set[tuple[str, int]]  # By file and line.
    fast_resize: bool = False
    # The places that join feature maps, by their values. Pickles of 0.1 and 0.2 have none.
    joins_features: set[tuple[str, int]] = field(default_factory=set)
    order = Order.PATCH
    is_optional = True  # Without it, sizes that differ raise.
    mended = 0  # How many joins have been changed.

    def __getstate__(self) -> dict[str, Any]:
        """`A_THIRD` is stored as 0.2 stored it: by the lack of the field that followed it."""
        state = {**vars(self), "joins_features": set()}
        if self.options.get("tolerance") is A_THIRD:
            state["options"] = {**self.options, "tolerance": None}
            del state["joins_features"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, joins_features=set())
        is_old, options = "joins_features" not in state, self.options
        if is_old and options.get("size") is not None and options.get("tolerance") is None:
            self.options = {**options, "tolerance": A_THIRD}

    def run(self, module: Any, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        mode = innermost_function_mode()
        if isinstance(mode, Mender) and mode.settings is self:
            return inner(*args, **kwargs)
        before = 0 if is_compiling() else self.mended
        with Mender(self, Tables(module)):
            result = inner(*args, **kwargs)
        if not is_compiling() and self.mended > before and self.options.get("size") is None:
            _warn_if_rounded(self, (args, kwargs), result)
        return result


class Suspension:
    """The layer of a module that must run outside the mode. Pickles name it."""

    order, is_optional = Order.PATCH, True

    def run(self, module: Any, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        mode = None if is_compiling() else innermost_function_mode()
        if not isinstance(mode, Mender):
            return inner(*args, **kwargs)
        mode.__exit__(None, None, None)
        try:
            return self.run(module, inner, args, kwargs)
        finally:
            mode.__enter__()


class Mender(TorchFunctionMode):
    def __init__(self, settings: Settings, tables: Tables) -> None:
        super().__init__()
        self.settings, self.tables = settings, tables

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _JOINS:
            mend = _mend_list if func in _CATS or func is torch.stack else _mend_sum
            try:
                result = mend(self, func, args, kwargs or {})
            except ShapeError as error:
                raise ShapeError(f"{error}\n{_PATCHED_CURE}") from None
            if result is not None:
                return result
        elif func is _INTERPOLATE and self.settings.fast_resize:
            result = fast_interpolate(*args, **(kwargs or {}))
            if result is not None:
                return result
        result = func(*args, **kwargs) if kwargs else func(*args)
        if (name := getattr(func, "__name__", "")) in FOLLOWED:
            self.tables.follow(name, args or list((kwargs or {}).values()), result)
        return result

    def are_features(self, tensors: Sequence[Tensor]) -> bool:
        """False if one is a table or a mask. Values are read until they have cleared this place."""
        if any(self.tables.kind_of(x) is not None for x in tensors):
            return False
        if is_compiling() or (site := users_line()[0]) in self.settings.joins_features:
            return True
        verdict = may_be_masks(tensors)
        if verdict is False:
            self.settings.joins_features.add(site)
        return not verdict


def _mend_list(mode: Mender, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """A cat or a stack. None leaves the call to torch."""
    settings = mode.settings
    tensors = args[0] if args else kwargs["tensors"]
    dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
    stacks = func is torch.stack
    if not isinstance(dim, int) or not all(map(is_dense, tensors)):
        return None
    shapes = [x.shape for x in tensors if stacks or x.dim() != 1]
    rank = len(shapes[0]) if shapes else 0
    if not -rank <= dim < rank + stacks or any(len(shape) != rank for shape in shapes):
        return None
    if not _should_mend(settings, shapes, None if stacks else dim % rank):
        return None
    if not mode.are_features(tensors):
        return None
    if stacks:
        result = func(api.align(*tensors, **settings.options), dim, out=kwargs.get("out"))
    else:
        result = api.cat(tensors, dim, out=kwargs.get("out"), **settings.options)
    _warn(settings, "stack" if stacks else "cat", shapes, result)
    return result


def _mend_sum(mode: Mender, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """A sum of two feature maps. Anything else that torch refuses is a bug, and stays one."""
    operands = [*args, *[kwargs[name] for name in ("input", "other") if name in kwargs]]
    if len(operands) != 2 or not all(map(is_dense, operands)):
        return None
    settings, (a, b) = mode.settings, operands
    shapes = [a.shape, b.shape]
    if a.dim() != b.dim() or not _should_mend(settings, shapes, None):
        return None
    changing = range(2, a.dim()) if settings.dims is None else [d % a.dim() for d in settings.dims]
    for axis, (n, m) in enumerate(zip(*shapes, strict=True)):
        if is_one(n) != is_one(m) or (axis not in changing and known(n != m)):
            return None
        if not is_one(n) and any(known(x.stride(axis) == 0) for x in operands):
            return None  # An expanded mask is a broadcast one too.
    if torch.bool in (a.dtype, b.dtype) or not mode.are_features(operands):
        return None
    rest = {name: value for name, value in kwargs.items() if name not in ("input", "other")}
    options = settings.options
    if func in _IN_PLACE_ADDS:  # The destination is the target, whichever size is odd.
        if options.get("size") is None:
            options = {**options, "tolerance": 1 if options.get("tolerance") != 0 else 0}
        result = func(a, api.align(b, **{**options, "like": a, "size": None})[0], **rest)
    elif rest:
        result = func(*api.align(a, b, **options), **rest)
    else:
        result = api.add(a, b, **options)
    _warn(settings, "+", shapes, result)
    return result


def _should_mend(settings: Settings, shapes: Sequence[Sequence[Any]], joined: int | None) -> bool:
    """Whether the options fit these shapes, and an axis that may change is not known to agree."""
    rank = len(shapes[0])
    if settings.dims is not None:
        if not all(-rank <= d < rank and d % rank != joined for d in settings.dims):
            return False
        axes = [d % rank for d in settings.dims]
    elif rank >= 4 if joined is None else joined == 1:
        axes = list(range(2, rank))
    else:
        return False
    return any(not known(shape[a] == shapes[0][a]) for shape in shapes[1:] for a in axes)


def _warn_if_rounded(settings: Settings, arguments: Any, result: Any) -> None:
    """A net with no skip at full size returns a rounded size, however its joins are fixed."""
    given = [] if _ROUNDED in settings.warned else [*tensors_of(arguments).values()]
    if not given or given[0].is_nested:
        return
    x = given[0]
    axes = [axis for axis in settings.dims or range(2, x.dim()) if -x.dim() <= axis < x.dim()]
    sizes = tuple(x.shape[axis] for axis in axes)
    alike = [y for y in tensors_of(result).values() if y.dim() == x.dim() and not y.is_nested]
    outputs = [tuple(y.shape[axis] for axis in axes) for y in alike]
    near = [
        o
        for o in outputs
        if all(abs(m - n) <= max(n // 4, 1) for m, n in zip(o, sizes, strict=True))
    ]
    inputs = {
        tuple(y.shape[a] for a in axes) for y in given if y.dim() == x.dim() and not y.is_nested
    }
    if near and inputs.isdisjoint(near):
        settings.warned.add(_ROUNDED)
        message = (
            f"shapesafe mended this model's joins, but its output has sizes {near[0]}, and its "
            f"input {sizes}. To get the input's size, use shapesafe.any_size(model, example)."
        )
        warnings.warn(message, UserWarning, stacklevel=users_line()[1])


def _warn(settings: Settings, what: str, shapes: Sequence[Any], result: Tensor) -> None:
    # A tracer may not know whether this input needs mending, and a graph cannot warn.
    if is_compiling() or not all(type(size) is int for shape in shapes for size in shape):
        return
    if is_in_trial():
        return
    settings.mended += 1
    site, level = users_line()
    if site not in settings.warned:
        settings.warned.add(site)
        given = " and ".join(str(tuple(shape)) for shape in dict.fromkeys(shapes))
        # Programs filter this warning by its first words, so they must stay.
        message = f"shapesafe mended this {what} of {given}, to give {tuple(result.shape)}."
        warnings.warn(message, UserWarning, stacklevel=level)
