"""Learns which dtypes a constructor would choose under another default dtype.

Torch's default dtype belongs to the whole process. So it stays as it is, and a mode of this thread
casts each tensor that would have taken it.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._runtime.torch_private.dispatch import on_meta_device
from .._runtime.torch_private.modules import tables_of
from .._runtime.trees import nested
from .._runtime.trial import own_draws
from .model import named_modules

_HAVE_DTYPES: Any = (Tensor, torch.dtype, np.ndarray)


def dtypes_when_built_in(
    dtype: torch.dtype, build: Callable[[], nn.Module]
) -> dict[str, torch.dtype]:
    """Return the dtype of each floating parameter and buffer of the model that `build` makes."""
    with on_meta_device(), _DefaultDtype(dtype):
        torch.rand(1)  # Raises here if torch lacks a name that the modes need.
        try:
            model = build()
        except MemoryError:
            raise
        except Exception:  # It takes more than a config, or that was edited since.
            return {}
    return {
        prefix + leaf: dtype if _is_untyped_legacy(module, x) else x.dtype
        for prefix, module in named_modules(model)
        for table in tables_of(module)[:2]
        for leaf, x in table.items()
        if x is not None and x.is_floating_point()
    }


def _is_untyped_legacy(module: nn.Module, tensor: Tensor) -> bool:
    """Return True if `torch.Tensor(n)` probably made this tensor.

    No mode sees `torch.Tensor(n)`, which takes the default dtype as `FloatTensor` does not.
    """
    if tensor.is_meta or tensor.dtype != torch.get_default_dtype():
        return False
    code = getattr(type(module).__init__, "__code__", None)
    return code is not None and "Tensor" in code.co_names


class _DefaultDtype(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._usual = dtype, torch.get_default_dtype()
        self._draws = own_draws(torch.Generator())

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init":  # Slow on the meta device.
            return args[0] if args else kwargs["tensor"]
        if func is torch.empty:  # It and the questions below are most of a constructor's calls.
            return func(*args, **kwargs | {"dtype": kwargs.get("dtype") or self._dtype})
        if getattr(func, "__name__", None) == "__get__":
            return func(*args)
        given = nested(_HAVE_DTYPES, (*args, *kwargs.values()))
        tensors = nested(Tensor, given)
        is_on_meta = tensors and all(x.is_meta for x in tensors) and not kwargs.get("device")
        with nullcontext() if is_on_meta else self._draws:
            result = func(*args, **kwargs)
        is_usual = isinstance(result, Tensor) and result.dtype == self._usual
        return result.to(self._dtype) if is_usual and _takes_default(func, given) else result


def _takes_default(func: object, given: list[Any]) -> bool:
    """Return True if this call's floating result has the default dtype, not one from `given`."""
    if any(isinstance(x, torch.dtype) for x in given):
        # As in `table.to(torch.get_default_dtype())`, which ends a function of the caller's.
        return func is Tensor.to and "get_default_dtype" in sys._getframe(2).f_code.co_names
    return func is not Tensor.float and not any(
        x.dtype.kind == "f"
        if isinstance(x, np.ndarray)
        else x.is_floating_point() or x.is_complex()
        for x in given
    )
