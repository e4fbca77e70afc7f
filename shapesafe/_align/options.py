"""Checks the options that every align function shares, before any tensor is looked at."""

import enum
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels.align.plan import AxisRule
from .._runtime.fills import Number, as_number

Size = int | Sequence[int] | str
Axes = int | Sequence[int]
Sizes = tuple[Any, ...]  # Under a tracer they may be symbolic.


class AlignOptions(NamedTuple):
    """Holds a call's checked options. csrc/align/fields.h reads the fields by their places."""

    rule: AxisRule
    size: Any = None  # None, "min", "max", a size for every axis, or a tuple of sizes
    dims: tuple[int, ...] | None = None
    tolerance: Any = None  # None, a number, or `OLD_TOLERANCE`
    multiple: Any = None  # None, one for every axis, or a tuple


class AlignCall(NamedTuple):
    """Describes one call of `cat`, `add`, `align` or `fit`, without its data."""

    function: str  # "cat", "add", "align" or "fit"
    shapes: tuple[Sizes, ...]
    dim: int | None  # The axis of a cat, not negative.
    like: Sizes | None
    options: AlignOptions
    margins: list[Any]  # Symbolic numbers that must not be negative when the graph runs.
    places: tuple[int, ...] = ()  # In the caller's list, where a cat has passed over some.

    def has_target(self) -> bool:
        options = self.options
        return self.like is not None or options.size is not None or options.multiple is not None


class _Tolerance(enum.Enum):
    A_THIRD = "a third of the larger size, to crop or to pad"


OLD_TOLERANCE = _Tolerance.A_THIRD  # What models that 0.1 and 0.2 patched were stored with.
DEFAULTS = AlignOptions(AxisRule("center", "replicate"))
_ZERO = 0
# By `fill` and `resize`, where no other option is given. Making these anew would add a fifth to
# the time of a small call.
_USUAL = {
    ("replicate", None): DEFAULTS,
    (0, None): AlignOptions(AxisRule("center", "constant")),
    ("replicate", "nearest"): AlignOptions(AxisRule("start", "nearest")),
    ("replicate", "linear"): AlignOptions(AxisRule("start", "linear")),
}


def parse_options(
    like: Tensor | None,
    size: Size | None,
    dims: Axes | None,
    anchor: str,
    fill: Number | str,
    resize: str | None,
    tolerance: float | _Tolerance | None,
    align_corners: bool,
) -> AlignOptions:
    """Check the options, and return them in one form."""
    if like is not None:
        if not isinstance(like, Tensor):
            raise TypeError(f"like= takes a tensor, not {_kind(like)}. For sizes, pass size=.")
        if size is not None:
            raise ValueError("Pass like= or size=, not both: each of them names the target.")
    elif isinstance(size, str):
        if size not in ("min", "max"):
            raise ValueError(f'size must be "min", "max" or one size for each axis, not {size!r}.')
    elif size is not None:
        size = parse_integers("size", size, least=0)
    if dims is not None:
        dims = parse_integers("dims", dims)
        dims = dims if isinstance(dims, tuple) else (dims,)
    elif (
        size is tolerance is None
        and align_corners is False
        and (type(anchor) is str and anchor == "center")
        and (type(fill) is str or fill is _ZERO)
        and (type(resize) is str or resize is None)
        and (fill, resize) in _USUAL
    ):
        return _USUAL[fill, resize]
    if tolerance is not None and tolerance is not OLD_TOLERANCE:
        tolerance = _parse_tolerance(tolerance, like is not None or size is not None)
    return AlignOptions(_parse_rule(anchor, fill, resize, align_corners), size, dims, tolerance)


def parse_integers(name: str, given: Any, least: int | None = None) -> Any:
    """Return an integer, or a tuple of integers. A traced size stays as it is."""
    if isinstance(given, (list, tuple)):
        return tuple([_parse_integer(name, item, least) for item in given])
    if not isinstance(given, (int, str, bytes)) and getattr(given, "ndim", 0) == 1:
        return parse_integers(name, given.tolist(), least)
    return _parse_integer(name, given, least)


def _parse_integer(name: str, given: Any, least: int | None) -> Any:
    if type(given) is not int:
        if isinstance(given, torch.SymInt) or (
            isinstance(given, Tensor) and torch.jit.is_tracing()
        ):
            return given
        if isinstance(given, bool) or not hasattr(given, "__index__"):
            fix = " For a tensor's sizes, pass like=." if name == "size" else ""
            raise TypeError(f"{name} takes integers, not {_kind(given)}.{fix}")
        if isinstance(given, Tensor) and given.dim() > 1:
            raise TypeError(f"{name} takes integers. For a tensor's sizes, pass like=.")
        given = operator.index(given)
    if least is not None and given < least:
        raise ValueError(f"{name} must be at least {least}, not {given}.")
    return given


def _parse_rule(
    anchor: str, fill: Number | str, resize: str | None, align_corners: bool
) -> AxisRule:
    if not isinstance(anchor, str) or anchor not in ("start", "center", "end"):
        raise ValueError(f'anchor must be "start", "center" or "end", not {anchor!r}.')
    if isinstance(fill, str):
        if fill not in ("replicate", "reflect"):
            raise ValueError(f'fill must be a number, "replicate" or "reflect", not {fill!r}.')
        rule = AxisRule(anchor, fill)
    else:
        value = as_number(fill)
        if value is None:
            raise TypeError(f'fill must be a number, "replicate" or "reflect", not {_kind(fill)}.')
        # Under dynamic compilation a float has no repr, and no cache is used.
        exact = isinstance(value, int) or torch.compiler.is_compiling()
        rule = AxisRule(anchor, "constant", value, "" if exact else repr(value))
    if resize is not None and (not isinstance(resize, str) or resize not in ("nearest", "linear")):
        fix = "For other kinds of resizing, call torch.nn.functional.interpolate first."
        if isinstance(resize, str) and resize in ("bilinear", "trilinear"):
            fix = 'Pass "linear": it interpolates on every axis that changes, up to three.'
        raise ValueError(f'resize must be None, "nearest" or "linear", not {resize!r}. {fix}')
    if align_corners is not None and not isinstance(align_corners, bool):
        raise TypeError(f"align_corners must be True or False, not {align_corners!r}.")
    if align_corners and resize != "linear":
        raise ValueError(
            'align_corners=True needs resize="linear". Pass that too, or leave it out.'
        )
    return rule if resize is None else AxisRule("start", resize, 0, "", bool(align_corners))


def _parse_tolerance(tolerance: Any, has_target: bool) -> float:
    is_number = isinstance(tolerance, (int, float)) or getattr(tolerance, "ndim", None) == 0
    if isinstance(tolerance, bool) or not is_number:
        raise TypeError(f"tolerance takes a number, not {_kind(tolerance)}.")
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be 0 or more, not {tolerance}.")
    if tolerance > 1 and not has_target:
        raise ValueError(
            f"tolerance={tolerance} needs a target: past a gap of one, nothing says which size is "
            "the right one. Pass like= or size= too."
        )
    if tolerance == math.inf:
        return math.inf
    if tolerance % 1:
        raise ValueError(f"tolerance counts elements, so it must be whole, not {tolerance}.")
    return int(tolerance)


def _kind(value: Any) -> str:
    return f"a {type(value).__name__}"
