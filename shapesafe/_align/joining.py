"""What `cat` does beyond the others: it leaves matching sizes to torch.cat, and it fills `out=`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._kernels.align import ALIGN
from .._kernels.align.plan import Change, Plan
from .._runtime import extension
from .._runtime.launch import cpu_backend
from .._runtime.tensors import FREED, KERNEL_TYPES, extent_of, kernel_can_take
from .._runtime.torch_private.shortcuts import empty_on_cpu, torch_cat
from .._runtime.torch_private.tracing import function_mode_is_active, is_tracing
from .execute import run
from .options import DEFAULTS, Options
from .planning import MOST_OPERANDS, plan_call
from .writing import write

# csrc/align/at_once.cpp reads these by their places.
_SETTINGS = KERNEL_TYPES, MOST_OPERANDS, FREED, empty_on_cpu, torch.is_grad_enabled


def cat_at_once(tensors: Any, dim: Any, like: Tensor | None, options: Options) -> Tensor | None:
    """The result if the sizes agree, or if one call of the extension can plan and write it."""
    if is_compiling() or (module := extension.module) is None:
        return None
    if module.align_sizes_agree(_SETTINGS, tensors, dim, like, options):
        return torch_cat(tensors, dim)
    if is_tracing() or (backend := cpu_backend(ALIGN)) is None:
        return None
    out = module.align_cat_at_once(_SETTINGS, tensors, dim, like, options, extension.cpu_threads())
    backend.launches += out is not None
    return out


def plan_cat(tensors: Any, dim: Any, like: Tensor | None, options: Options) -> Plan | Change | None:
    """None where torch.cat is the answer, be that its result or its own error."""
    if not isinstance(tensors, (list, tuple)) or not tensors:
        return None
    if type(dim) is not int:
        if isinstance(dim, (bool, str)) or not hasattr(dim, "__index__"):
            return None
        dim = dim.__index__()
    if len(tensors) > MOST_OPERANDS and _torch_can_decide(tensors, like, options):
        return None
    return plan_call("cat", tensors, dim, like, options)[0]


def _torch_can_decide(tensors: Sequence[Any], like: Tensor | None, options: Options) -> bool:
    """Reading a long list's sizes takes as long as joining it, so torch.cat may try first.

    It may not where its failure would be recorded, or caught by a patched model.
    """
    if is_tracing() or function_mode_is_active():
        return False
    if like is not None and (like.ndim < 2 or not (like is tensors[0] or like is tensors[-1])):
        return False
    return options[1:] == DEFAULTS[1:] and not options.rule.value


def run_cat(
    plan: Plan | Change | None,
    tensors: Sequence[Tensor],
    dim: int,
    like: Tensor | None,
    options: Options,
    out: Tensor | None,
) -> Tensor:
    if plan is None:
        try:
            return torch_cat(tensors, dim) if out is None else torch_cat(tensors, dim, out=out)
        except RuntimeError:
            if len(tensors) > MOST_OPERANDS:  # They have not been looked at yet.
                (plan,) = plan_call("cat", tensors, dim, like, options)
            if plan is None:
                raise
    if out is None:
        return run(plan, tensors)
    if kernel_can_take(out, *tensors):
        _check_out(out, tensors)
        if isinstance(plan, Plan) and _can_write_to(out, plan):
            torch.autograd.graph.increment_version(out)
            return write(plan, tensors, out)
    return torch_cat([run(plan, tensors)], dim, out=out)  # It resizes and casts.


def _check_out(out: Tensor, tensors: Sequence[Tensor]) -> None:
    if torch.is_grad_enabled() and any(x.requires_grad for x in (out, *tensors)):
        raise RuntimeError(
            "cat(): functions with out=... arguments don't support automatic differentiation, but "
            "one of the arguments requires grad."
        )
    first, last = _byte_range(out)
    for i, x in enumerate(tensors):
        begin, end = _byte_range(x)
        if x.device == out.device and max(first, begin) < min(last, end):
            raise RuntimeError(
                f"unsupported operation: out= shares memory with tensor {i}, which it would "
                "overwrite while reading it. Pass another out=, or clone() that tensor."
            )


def _byte_range(x: Tensor) -> tuple[int, int]:
    nbytes = extent_of(x.shape, x.stride()) * x.itemsize if x.numel() else 0
    return x.data_ptr(), x.data_ptr() + nbytes


def _can_write_to(out: Tensor, plan: Plan) -> bool:
    return (
        (out.shape, out.stride()) == (plan.shape, plan.strides)
        and (out.dtype, out.device) == (plan.dtype, plan.device)
        and out.data_ptr() % 16 == 0
        and not (out.is_conj() or out.is_neg())
        and (torch.is_inference_mode_enabled() or not out.is_inference())
    )
