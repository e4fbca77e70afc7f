"""cat, add, align and fit. Each checks its arguments, and picks a kernel or plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._runtime.eligibility import kernel_can_take
from .._runtime.fills import Number
from .._runtime.torch_private import dispatch_mode_count, function_mode_is_active, jit_is_tracing
from . import eager, traced
from .options import Axes, Options, Size, parse_integers, parse_options
from .repeats import MOST_OPERANDS, repeat
from .target import check_broadcast
from .torch_private import function_modes, torch_cat

_CENTER, _REPLICATE, _ZERO, _NEAREST = "center", "replicate", 0, "nearest"
_SEQUENCES = (list, tuple)
_DEFAULTS = parse_options(None, None, None, _CENTER, _REPLICATE, None, None)
_RESIZES = parse_options(None, None, None, _CENTER, _REPLICATE, _NEAREST, None)
_ZEROS = parse_options(None, None, None, _CENTER, _ZERO, None, None)

# Letting torch.cat try first is the cheapest check of shapes that match, but its refusal costs
# as much as ten calls. So after a mismatch, this many calls look at the shapes themselves. Both
# ways give the same result, so threads may race on the count.
_WARY_CALLS = 64
_wary = 0


def cat(
    tensors: Sequence[Tensor],
    dim: int = 0,
    *,
    like: Tensor | None = None,
    size: Size | None = None,
    dims: Axes | None = None,
    anchor: str = "center",
    fill: Number | str = "replicate",
    resize: str | None = None,
    tolerance: float | None = None,
    out: Tensor | None = None,
    axis: int | None = None,
) -> Tensor:
    """`torch.cat` that crops or pads operands whose sizes differ by rounding.

    Args:
        like: A tensor whose sizes are the target. With no target, only a gap of one is mended,
            and the odd size wins.
        size: The target as one size for each of `dims`, or "min" or "max".
        dims: The axes that may change. By default 2 and up, when joining on axis 1.
        anchor: What stays in place: "start", "center" or "end".
        fill: What a pad holds: a number, "replicate" or "reflect".
        resize: "nearest" resizes, instead of cropping or padding.
        tolerance: The most that an axis may change. With a target, by default a third.

    >>> up, skip = torch.ones(1, 8, 16, 20), torch.ones(1, 4, 15, 20)
    >>> cat([up, skip], 1, like=skip).shape
    torch.Size([1, 12, 15, 20])
    """
    global _wary
    # Each step here shows beside a small torch.cat, so the common call is spelled out.
    if (
        size is None
        and dims is None
        and tolerance is None
        and anchor is _CENTER
        and (fill is _REPLICATE or fill is _ZERO)
        and (resize is None or resize is _NEAREST)
        and (like is None or isinstance(like, Tensor))
    ):
        options = _RESIZES if resize else _DEFAULTS if fill is _REPLICATE else _ZEROS
        common = True
    else:
        options, common = parse_options(like, size, dims, anchor, fill, resize, tolerance), False
    if axis is not None:
        if dim != 0:
            raise TypeError("cat() takes dim or axis, not both.")
        dim = axis
    if common and not is_compiling():
        try:
            if (
                (not _wary or len(tensors) > MOST_OPERANDS)
                and (like is None or like is tensors[0] or like is tensors[-1])
                and (like is None or like.ndim > 1)  # torch.cat passes over a shape of (0,).
                and not (jit_is_tracing() or dispatch_mode_count())  # They would record a failure.
                and not (function_mode_is_active() and _is_in_patched_model())
            ):
                return torch_cat(tensors, dim) if out is None else torch_cat(tensors, dim, out=out)
        except (RuntimeError, TypeError, LookupError):
            pass
    key = result = None
    if out is None and type(dim) is int and type(tensors) in _SEQUENCES:
        key, result = repeat(dim, tensors, like, options)
    if result is not None:
        _wary = _WARY_CALLS
        return result
    result = _mend_cat(tensors, dim, like, options, out, key)
    if not is_compiling():
        _wary = max(_wary - 1, 0) if result is None else _WARY_CALLS
    if result is None:
        return torch_cat(tensors, dim) if out is None else torch_cat(tensors, dim, out=out)
    return result


def _is_in_patched_model() -> bool:
    """There torch.cat would not fail, but mend with the patch's options in place of the call's."""
    return any(hasattr(mode, "mends_joins") for mode in function_modes())


def _mend_cat(
    tensors: Sequence[Tensor],
    dim: Any,
    like: Tensor | None,
    options: Options,
    out: Tensor | None,
    key: Any,
) -> Tensor | None:
    """None where torch.cat is the answer, be that its result or its own error."""
    if not isinstance(tensors, (list, tuple)) or not tensors:
        return None
    if type(dim) is not int:
        if isinstance(dim, (bool, str)) or not hasattr(dim, "__index__"):
            return None
        dim = dim.__index__()
    if kernel_can_take(*tensors) and (out is None or kernel_can_take(out)):
        return eager.cat(tensors, dim, like, options, out, key)
    if all(isinstance(x, Tensor) for x in tensors) and (out is None or isinstance(out, Tensor)):
        return traced.cat(tensors, dim, like, options, out)
    return None


def add(
    a: Tensor,
    b: Tensor,
    *,
    like: Tensor | None = None,
    size: Size | None = None,
    dims: Axes | None = None,
    anchor: str = "center",
    fill: Number | str = "replicate",
    resize: str | None = None,
    tolerance: float | None = None,
) -> Tensor:
    """`a + b`, after cropping or padding them to one size. The options are `cat`'s.

    A size of one broadcasts, as in `torch.add`, except on the axes that a target sets.

    >>> add(torch.ones(1, 4, 6, 6), torch.ones(1, 4, 5, 5)).shape
    torch.Size([1, 4, 5, 5])
    """
    options = parse_options(like, size, dims, anchor, fill, resize, tolerance)
    key, result = repeat("add", (a, b), like, options)
    if result is not None:
        return result
    _check_tensors("add", (a, b))
    if a.dim() != b.dim():
        check_broadcast(a, b, like, options)
        return torch.add(a, b)
    if kernel_can_take(a, b):
        return eager.add(a, b, like, options, key)
    return traced.add(a, b, like, options)


def align(
    *tensors: Tensor,
    like: Tensor | None = None,
    size: Size | None = None,
    dims: Axes | None = None,
    anchor: str = "center",
    fill: Number | str = "replicate",
    resize: str | None = None,
    tolerance: float | None = None,
) -> tuple[Tensor, ...]:
    """Crop or pad tensors to one size on `dims`. The options are `cat`'s.

    A tensor that already has the size is returned itself. The others are new.

    >>> [x.shape for x in align(torch.ones(1, 8, 16, 16), torch.ones(1, 1, 15, 17))]
    [torch.Size([1, 8, 15, 17]), torch.Size([1, 1, 15, 17])]
    """
    options = parse_options(like, size, dims, anchor, fill, resize, tolerance)
    return _each("align", tensors, like, options) if tensors else ()


def fit(
    x: Tensor,
    size: int | Sequence[int] | None = None,
    *,
    like: Tensor | None = None,
    multiple: int | Sequence[int] | None = None,
    dims: Axes | None = None,
    anchor: str = "center",
    fill: Number | str = 0,
    resize: str | None = None,
) -> Tensor:
    """Crop or pad `x` to a size, to another tensor's, or up to a multiple. It has no tolerance.

    If `x` already has the size, it is returned itself.

    >>> fit(torch.ones(1, 3, 16, 20), (15, 21)).shape
    torch.Size([1, 3, 15, 21])
    >>> fit(torch.ones(1, 3, 50, 70), multiple=32).shape
    torch.Size([1, 3, 64, 96])
    """
    if (size is not None) + (like is not None) + (multiple is not None) != 1:
        raise ValueError("fit() takes exactly one target: size, like= or multiple=.")
    if isinstance(size, str):
        raise ValueError(f"size={size!r} means nothing for one tensor. Give sizes, or like=.")
    options = parse_options(like, size, dims, anchor, fill, resize, None)
    if multiple is not None:
        multiple = parse_integers("multiple", multiple, least=1)
        options = Options(options.rule, None, options.dims, None, multiple)
    return _each("fit", (x,), like, options)[0]


def _each(
    function: str, tensors: Sequence[Tensor], like: Tensor | None, options: Options
) -> tuple[Tensor, ...]:
    key, results = repeat(function, tensors, like, options)
    if results is not None:
        return results
    _check_tensors(function, tensors)
    if kernel_can_take(*tensors):
        return eager.each(function, tensors, like, options, key)
    return traced.each(function, tensors, like, options)


def _check_tensors(function: str, tensors: Sequence[Any]) -> None:
    for i, x in enumerate(tensors):
        if not isinstance(x, Tensor):
            cure = " Unpack the list with *." if isinstance(x, (list, tuple)) else ""
            raise TypeError(
                f"{function}() takes tensors, but argument {i} is a {type(x).__name__}.{cure}"
            )
