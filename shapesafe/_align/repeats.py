"""Runs a call that has been seen before, without looking at its tensors again.

Asking torch for each property of each operand takes longer than a small kernel does. Here one
native test stands for all of those questions, `kernel_can_take`'s among them.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, device, is_grad_enabled

from .._runtime.kernel import new_output
from .._runtime.torch_private import forward_ad_is_active, same_kind_as
from .execute import with_gradient
from .kernels import KERNEL
from .options import Options
from .plan import Plan

_MOST_REMEMBERED = 256

# A test of the operands, the plan, the device, and whether an operand requires a gradient.
_seen: dict[Any, tuple[Callable[..., bool], Plan, device, bool]] = {}


def remember(key: Any, plan: Plan, tensors: Sequence[Tensor]) -> None:
    """`key` names all of the call but its operands, which `plan` reads as they are."""
    if key is None or not plan.fits_kernel or len(plan.sources) < 2 or tensors[0] is tensors[1]:
        return
    if len(_seen) >= _MOST_REMEMBERED:
        _seen.clear()
    needs_gradient = any(x.requires_grad for x in tensors)
    _seen[key] = same_kind_as(tensors), plan, tensors[0].device, needs_gradient


def repeat(
    call: int | str, tensors: Sequence[Tensor], like: Tensor | None, options: Options
) -> tuple[Any, Tensor | None]:
    """The key of a call on two tensors, and its result if it was remembered.

    `call` is the axis of a cat, or "add". The caller has made sure that nothing is compiling,
    and that a fill is an int: 0 and -0.0 would be one key, but are two fills.
    """
    try:
        a, b = tensors
        target = None if like is None else "a" if like is a else "b" if like is b else like.shape
        key = call, a.shape, b.shape, target, options
        entry = _seen.get(key)
    except (ValueError, AttributeError, TypeError, RuntimeError):  # Not two tensors with sizes.
        return None, None
    if entry is None:
        return key, None
    is_same, plan, where, needs_gradient = entry
    if not is_same(a, b) or forward_ad_is_active():
        return key, None
    if needs_gradient and is_grad_enabled():
        return key, with_gradient(plan, a, b)
    out = new_output(plan.shape, plan.strides, plan.dtype, where)
    KERNEL.run(where, plan, out, tensors)
    return key, out
