"""Checks that a dtype can hold a fill. Torch would make -100 into 156 in uint8, and 0.5 into 0."""

import functools
import math
import numbers
from typing import Any, cast

import torch

Number = bool | int | float | complex


def as_number(value: Any) -> Number | None:
    """Return a Python or NumPy scalar as a Python number, or None if `value` is no scalar.

    No number from this module is a bool, since `jit.trace` cannot fill with one.
    """
    if isinstance(value, bool):
        return int(value)
    if isinstance(value, (int, float, complex)):
        return value
    if isinstance(value, torch.Tensor) or getattr(value, "ndim", None) != 0:
        return None
    value = value.item()  # A long double stays one.
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        near = float(value)  # It may lose a long double's last units, or overflow.
        is_whole = near != value and value % 1 == 0
        return int(cast(float, value)) if is_whole else near
    return complex(value) if isinstance(value, numbers.Complex) else None


def fill_for(dtype: torch.dtype, value: Number) -> Number:
    """Return the fill as the kind of number that `dtype` holds, or raise if it would be lost."""
    if dtype.is_complex:
        if _float_holds(dtype, value.real) and _float_holds(dtype, value.imag):
            return value if isinstance(value, complex) else float(value)
    elif not isinstance(value, complex) or value.imag == 0:
        real = value.real if isinstance(value, complex) else value
        if dtype.is_floating_point:
            if _float_holds(dtype, real):
                return float(real)
        elif dtype == torch.bool:
            if real in (0, 1):
                return int(real)
        elif torch.iinfo(dtype).min <= real <= torch.iinfo(dtype).max and real % 1 == 0:
            return int(real)
    raise ValueError(f"{dtype} cannot hold fill={value!r}. Pass another fill, or cast the tensor.")


def _float_holds(dtype: torch.dtype, value: float) -> bool:
    if value in (math.inf, -math.inf):
        return "fn" not in str(dtype)  # As in float8_e4m3fn: finite values and NaN only.
    return value != value or torch.finfo(dtype).min <= value <= torch.finfo(dtype).max


def element_bytes(dtype: torch.dtype, value: Number) -> bytes:
    """Return the bytes of one element that holds `value`."""
    return _element_bytes(dtype, value, repr(value))


@functools.lru_cache(maxsize=128)
def _element_bytes(dtype: torch.dtype, value: Number, spelling: str) -> bytes:
    """Return the bytes from a cache. `spelling` keeps 0.0 and -0.0 apart, which compare equal."""
    return bytes(torch.full((1,), value, dtype=dtype, device="cpu").view(torch.uint8).tolist())
