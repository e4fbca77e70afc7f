"""Defines `patch`, and the mode under which a patched model runs.

`patch` gives each module a `PatchLayer`, which enters `PatchMode`. The mode sees each of torch's
functions that the model calls, and crops or pads the operands of one that would raise.
"""

import math
import operator
import struct
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ..._align import api
from ..._align.options import parse_options
from ..._align.shapes import is_one
from ..._kernels.align.plan import is_channels_last
from ..._runtime.errors import ShapeError
from ..._runtime.frames import users_line
from ..._runtime.symbolic import known
from ..._runtime.tensors import FLOATS, kernel_can_take
from ..._runtime.torch_private.shortcuts import torch_cat
from ..._runtime.torch_private.tracing import innermost_function_mode
from ..._runtime.trees import Args, Function, Kwargs, tensors_of
from ..._runtime.trial import is_in_trial
from ..wrap import Layer, Model, Order, check_module, layers_of, original_class, wrap
from .tables import FOLLOWED, TableTracker, holds_any, is_dense, may_be_masks

Site = tuple[str, int]  # A file and a line.

_DEFAULTS = {k: v for k, v in (api.cat.__kwdefaults__ or {}).items() if k not in ("out", "axis")}

# Under any mode these leave their fused paths, and their results change in the last bits.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

_CONCATS = (torch_cat, torch.concat, torch.concatenate, torch.stack)
# A strict export gives the mode the operator, and not the method.
_IN_PLACE_SUMS = (Tensor.add_, Tensor.__iadd__, operator.iadd)
_SUMS = (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__, operator.add, *_IN_PLACE_SUMS)
_INTERPOLATE = F.interpolate
_LINEAR_RANKS = {"linear": 3, "bilinear": 4, "trilinear": 5}

_OPTIONS_HINT = 'In a patched model the options go to patch(), with size="min" or "max" for like=.'
_ROUNDED_OUTPUT: Site = "the output's size", 0


def patch(model: Model, **options: Any) -> Model:
    """Make a model fix the sizes in its own `cat`, `stack` and `+`, and return the model.

    The model changes in place. A call that torch accepts is left alone. Each call site that is
    fixed warns once. With `fast_resize=True`, the model's own `F.interpolate` calls run on
    shapesafe's kernels too.

    Args:
        model: A `torch.nn.Module`. Its submodules are patched too.
        **options: `fast_resize`, and `cat`'s options except `like`. `size` is "min" or "max".

    Raises:
        TypeError: `model` is no module or is TorchScript, or an option is unknown.
        ValueError: An option has a wrong value.

    Examples:
        >>> class Concat(torch.nn.Module):
        ...     def forward(self, up, skip):
        ...         return torch.cat([up, skip], 1)
        >>> patch(Concat())(torch.ones(1, 2, 16, 16), torch.ones(1, 2, 15, 15)).shape
        torch.Size([1, 4, 15, 15])
    """
    check_module("patch", model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("A TorchScript model runs no Python to patch. Patch it, then trace it.")
    fast_resize = options.pop("fast_resize", False)
    if not isinstance(fast_resize, bool):
        raise TypeError(f"fast_resize must be True or False, not {fast_resize!r}.")
    for name in options.keys() - _DEFAULTS.keys():
        takes = ", ".join([*_DEFAULTS, "fast_resize"])
        raise TypeError(f"patch() has no option {name!r}. It takes {takes}.")
    parsed = parse_options(**(_DEFAULTS | options))
    if options.get("like") is not None or parsed.size not in (None, "min", "max"):
        raise ValueError('One size cannot suit every join of a model. Pass size="min" or "max".')
    layer = PatchLayer(options, parsed.dims, set(), fast_resize)
    # Every module enters the mode itself, since checkpointing calls it again during backward.
    wrap(each for module in model.modules() for each in _layer_for(module, layer))
    return model


def _layer_for(module: nn.Module, layer: "PatchLayer") -> Iterator[tuple[nn.Module, str, Layer]]:
    """Yield the module's layer and its method. Most of torch's own modules need none."""
    if isinstance(module, torch.jit.ScriptModule):
        return
    kind = original_class(type(module))
    is_fused = isinstance(module, _FUSED)
    if (
        not _is_from_torch(kind.forward)  # type: ignore[attr-defined]
        or ("forward" in module.__dict__ and not is_fused)
        or (isinstance(module, nn.Upsample) and (layer.fast_resize or layers_of(module)))
    ):
        yield module, "forward", layer
    elif not _is_from_torch(kind.__call__):
        yield module, "__call__", layer
    elif is_fused:
        yield module, "forward", Suspension()


def _is_from_torch(method: object) -> bool:
    return (getattr(method, "__module__", None) or "").startswith("torch.")


@dataclass(eq=False)
class PatchLayer:
    """Runs a method under `PatchMode`. The modules of one model share this layer."""

    options: Kwargs  # As given to `patch`.
    dims: tuple[int, ...] | None  # The parsed `dims` option.
    warned: set[Site] = field(default_factory=set)
    fast_resize: bool = False
    feature_sites: set[Site] = field(default_factory=set)  # Where values have shown no mask.
    order = Order.PATCH
    is_optional = True  # Without it, sizes that differ raise.

    def run(self, module: nn.Module, inner: Function, args: Args, kwargs: Kwargs) -> object:
        outer = innermost_function_mode()
        if isinstance(outer, PatchMode) and outer.layer is self:
            return inner(*args, **kwargs)
        mode = PatchMode(self, TableTracker(module, (*args, *kwargs.values())))
        with mode:
            result = inner(*args, **kwargs)
        if not is_compiling() and mode.has_fixed and self.options.get("size") is None:
            self._warn_if_rounded(args, kwargs, result)
        return result

    def may_differ(self, shapes: Sequence[torch.Size], cat_axis: int | None) -> bool:
        """Return True if these shapes are not known to agree on an axis that we may change."""
        rank = len(shapes[0])
        if self.dims is not None:
            if not all(-rank <= d < rank and d % rank != cat_axis for d in self.dims):
                return False
            axes = [d % rank for d in self.dims]
        elif rank >= 4 if cat_axis is None else cat_axis == 1:
            axes = list(range(2, rank))
        else:
            return False
        is_eager = not is_dynamo_compiling()
        for shape in shapes[1:]:
            for axis in axes:
                agrees = shape[axis] == shapes[0][axis]
                if not ((is_eager and agrees is True) or known(agrees)):
                    return True
        return False

    def _warn_if_rounded(self, args: Args, kwargs: Kwargs, result: Any) -> None:
        """Warn once if the output's size is near the input's, but not equal to it.

        A net with no skip at full size returns such a size, however its concats are fixed.
        """
        is_map = self.dims is None and args and is_dense(args[0]) and is_dense(result)
        if _ROUNDED_OUTPUT in self.warned or (is_map and args[0].shape[2:] == result.shape[2:]):
            return
        given = [*tensors_of((args, kwargs)).values()]
        if not given or given[0].is_nested:
            return
        rank = given[0].dim()
        axes = [axis for axis in self.dims or range(2, rank) if -rank <= axis < rank]

        def sizes_of(tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
            shapes = [x.shape for x in tensors if x.dim() == rank and not x.is_nested]
            return [tuple([shape[axis] for axis in axes]) for shape in shapes]

        inputs = sizes_of(given)
        near = [
            sizes
            for sizes in sizes_of([*tensors_of(result).values()])
            if all(abs(m - n) <= max(n // 4, 1) for m, n in zip(sizes, inputs[0], strict=True))
        ]
        if near and set(inputs).isdisjoint(near) and not is_in_trial():
            self.warned.add(_ROUNDED_OUTPUT)
            message = (
                f"shapesafe mended this model's joins, but its output has sizes {near[0]}, and its "
                f"input {inputs[0]}. To get the input's size, use "
                "shapesafe.any_size(model, example)."
            )
            warnings.warn(message, UserWarning, stacklevel=users_line()[1])


class Suspension:
    """Runs a method outside any `PatchMode`, so that torch's fused layers keep their fast path."""

    order, is_optional = Order.PATCH, True

    def run(self, module: nn.Module, inner: Function, args: Args, kwargs: Kwargs) -> object:
        mode = None if is_compiling() else innermost_function_mode()
        if not isinstance(mode, PatchMode):
            return inner(*args, **kwargs)
        mode.__exit__(None, None, None)
        try:
            return self.run(module, inner, args, kwargs)
        finally:
            mode.__enter__()


class PatchMode(TorchFunctionMode):
    """Fixes the concats, stacks and sums in one call of a patched model."""

    def __init__(self, layer: PatchLayer, tables: TableTracker) -> None:
        super().__init__()
        self.layer, self.tables = layer, tables
        self.has_fixed = False

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        # Each function that may be fixed is followed too, but torch 2.6 may not give its name.
        if name not in FOLLOWED and not is_dynamo_compiling():
            result = func(*args, **kwargs) if kwargs else func(*args)
            if args and result is not args[0] and "out" not in kwargs:
                self.tables.features.add(id(result))
            return result
        result = None
        try:
            if func in _SUMS:
                result = self._fix_sum(func, args, kwargs)
            elif func in _CONCATS:
                result = self._fix_concat(func, args, kwargs)
        except ShapeError as error:
            raise ShapeError(f"{error}\n{_OPTIONS_HINT}") from None
        if func is _INTERPOLATE and self.layer.fast_resize:
            result = _fast_interpolate(*args, **kwargs)
        if result is None:
            result = func(*args, **kwargs)
        if name in FOLLOWED and (name != "__get__" or isinstance(result, Tensor)):
            self.tables.follow(name, args, kwargs, result)
        return result

    def _fix_concat(self, func: Function, args: Args, kwargs: Kwargs) -> Tensor | None:
        """Return a `cat` or a `stack` of fixed operands, or None to leave the call to torch."""
        tensors = args[0] if args else kwargs["tensors"]
        dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
        is_stack, options = func is torch.stack, self.layer.options
        if not isinstance(dim, int) or not all(map(is_dense, tensors)):
            return None
        shapes = [x.shape for x in tensors if is_stack or x.dim() != 1]
        rank = len(shapes[0]) if shapes else 0
        if not -rank <= dim < rank + is_stack or any(len(shape) != rank for shape in shapes):
            return None
        if not self.layer.may_differ(shapes, None if is_stack else dim % rank):
            return None
        if not self._are_features(tensors):
            return None
        if is_stack:
            result = func(api.align(*tensors, **options), dim, out=kwargs.get("out"))
        else:
            result = api.cat(tensors, dim, out=kwargs.get("out"), **options)
        self._warn("stack" if is_stack else "cat", shapes, result)
        return result

    def _fix_sum(self, func: Function, args: Args, kwargs: Kwargs) -> Tensor | None:
        """Return the sum of two fixed feature maps, or None to leave the call to torch."""
        operands = (
            [*args, *[kwargs[x] for x in ("input", "other") if x in kwargs]] if kwargs else args
        )
        if len(operands) != 2 or not (is_dense(operands[0]) and is_dense(operands[1])):
            return None
        (a, b), dims, options = operands, self.layer.dims, self.layer.options
        shapes = [a.shape, b.shape]
        if len(shapes[0]) != len(shapes[1]) or not self.layer.may_differ(shapes, None):
            return None
        changing = range(2, a.dim()) if dims is None else [d % a.dim() for d in dims]
        for axis, (n, m) in enumerate(zip(*shapes, strict=True)):
            if is_one(n) != is_one(m) or (axis not in changing and known(n != m)):
                return None
            if not is_one(n) and any(known(x.stride(axis) == 0) for x in operands):
                return None  # An expanded mask is a broadcast one too.
        if torch.bool in (a.dtype, b.dtype) or not self._are_features(operands):
            return None
        rest = {name: value for name, value in kwargs.items() if name not in ("input", "other")}
        if func in _IN_PLACE_SUMS:  # The destination is the target, whichever size is odd.
            if options.get("size") is None:
                options = {**options, "tolerance": 1 if options.get("tolerance") != 0 else 0}
            result = func(a, api.align(b, **{**options, "like": a, "size": None})[0], **rest)
        elif rest:
            result = func(*api.align(a, b, **options), **rest)
        else:
            result = api.add(a, b, **options)
        self._warn("+", shapes, result)
        return result

    def _are_features(self, tensors: Sequence[Tensor]) -> bool:
        """Return False for a table, scores or a mask. Read values only until a line is cleared."""
        for x in tensors:
            if self.tables.kind_of(x):
                return False
        if is_compiling() or (site := users_line()[0]) in self.layer.feature_sites:
            return True
        if site not in self.layer.warned and holds_any(self.tables.model, tensors):
            return False
        has_mask = may_be_masks(tensors)
        if has_mask is False:
            self.layer.feature_sites.add(site)
        return not has_mask

    def _warn(self, operation: str, shapes: Sequence[torch.Size], result: Tensor) -> None:
        """Warn the first time that a line of the model is fixed."""
        # A tracer may not know whether this input needs a fix, and a graph cannot warn.
        if is_compiling() or not all(type(size) is int for shape in shapes for size in shape):
            return
        self.has_fixed = True
        site, level = users_line()
        if site not in self.layer.warned and not is_in_trial():
            self.layer.warned.add(site)
            given = " and ".join(str(tuple(shape)) for shape in dict.fromkeys(shapes))
            # Programs filter this warning by its first words, so they must stay.
            text = f"shapesafe mended this {operation} of {given}, to give {tuple(result.shape)}."
            warnings.warn(text, UserWarning, stacklevel=level)


def _fast_interpolate(
    input: Tensor,
    size: object = None,
    scale_factor: object = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    """Run `F.interpolate` on our kernels. Return None for a call that torch must run or reject."""
    if antialias or not kernel_can_take(input) or input.dtype not in FLOATS or not input.numel():
        return None
    is_nearest = mode == "nearest" and align_corners is None and 3 <= input.dim() <= 5
    if not (is_nearest or _LINEAR_RANKS.get(mode) == input.dim()):
        return None
    if is_nearest and input.dtype == torch.float64:  # There torch may pick other elements.
        return None
    if align_corners not in (None, True, False) or (size is None) == (scale_factor is None):
        return None
    old = tuple(input.shape[2:])
    if size is None:
        ignores_scale = bool(recompute_scale_factor or align_corners)
        new = _scaled(old, _for_each_axis(scale_factor, len(old), (int, float)), ignores_scale)
    else:
        new = () if recompute_scale_factor else _for_each_axis(size, len(old), (int,))
    if not new or min(new) < 1:
        return None
    if torch.is_autocast_enabled(input.device.type):
        one = input.new_zeros([1] * input.dim())
        input = input.to(F.interpolate(one, 1, mode=mode).dtype)
    if new == old:  # Torch copies too, but its backward still interpolates.
        last = torch.channels_last if input.dim() == 4 else torch.channels_last_3d
        is_last = is_channels_last(input.shape, input.stride())
        return input.clone(memory_format=last if is_last else torch.contiguous_format)
    resize = "nearest" if is_nearest else "linear"
    return api.fit(input, new, resize=resize, align_corners=bool(align_corners))


def _for_each_axis(given: object, count: int, kinds: tuple[type, ...]) -> tuple[Any, ...]:
    """Return one plain number for each axis, or nothing if `given` is anything else."""
    values = tuple(given) if isinstance(given, (list, tuple)) else (given,) * count
    return values if len(values) == count and all(type(x) in kinds for x in values) else ()


def _scaled(
    old: tuple[int, ...], scales: tuple[float, ...], ignores_scale: bool
) -> tuple[int, ...]:
    """Return the new sizes, or nothing if torch would not scale by the ratio of the sizes."""
    new = []
    for size, scale in zip(old, scales, strict=False):
        if not 1 <= size * scale < 1 << 31:
            return ()
        new.append(math.floor(size * scale))
        same_float32 = struct.pack("f", 1 / scale) == struct.pack("f", size / new[-1])
        if not (ignores_scale or (new[-1] == size * scale and same_float32)):
            return ()
    return tuple(new)
