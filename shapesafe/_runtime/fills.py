"""Which numbers a dtype can hold. Torch would wrap -100 round to 156 in uint8, and cut 0.5 to 0."""

import math

import torch

Number = bool | int | float | complex


def fill_for(dtype: torch.dtype, value: Number) -> Number:
    """The fill as the kind of number that `dtype` holds. Rounding is fine; losing it is not."""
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
                return bool(real)
        elif torch.iinfo(dtype).min <= real <= torch.iinfo(dtype).max and real % 1 == 0:
            return int(real)
    raise ValueError(f"{dtype} cannot hold fill={value!r}. Pass another fill, or cast the tensor.")


def _float_holds(dtype: torch.dtype, value: float) -> bool:
    if value in (math.inf, -math.inf):
        return "fn" not in str(dtype)  # As in float8_e4m3fn: finite values and NaN only.
    return value != value or torch.finfo(dtype).min <= value <= torch.finfo(dtype).max
