"""Runs a call that has been seen before, without looking at its tensors again.

Asking torch for each property of each operand takes longer than a small kernel does. Here one
native test stands for all of those questions, `kernel_can_take`'s among them. Only a freed storage
is left for the kernel to refuse. The test knows one kind of tensor for each call; the plans in
`eager.py` outlast a change of kind, as from training to testing.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, device, is_grad_enabled
from torch.compiler import is_compiling

from .._runtime.kernel import new_output
from .._runtime.torch_private import (
    dispatch_mode_count,
    forward_ad_is_active,
    jit_is_tracing,
    same_kind_as,
)
from .execute import execute_each, with_gradient
from .kernels import KERNEL
from .options import Options
from .plan import Plan

# A plan for more operands than this is not worth its room in a cache.
MOST_OPERANDS = 16
_MOST_REMEMBERED = 256

# One plan for all of the operands, or one for each that changes.
Plans = Plan | list[Plan | None]

# A test of the operands, the plans, the device, and whether an operand requires a gradient.
_seen: dict[Any, tuple[Callable[..., bool], Any, device, bool]] = {}


def remember(key: Any, plans: Plans, tensors: Sequence[Tensor]) -> None:
    """`key` is the one that `repeat` gave. The plans read the operands as they are."""
    if key is None or (isinstance(plans, Plan) and not plans.fits_kernel):
        return
    if len(set(map(id, tensors))) < len(tensors):  # The test fails on one tensor given twice.
        return
    if len(_seen) >= _MOST_REMEMBERED:
        _seen.clear()
    needs_gradient = any(x.requires_grad for x in tensors)
    _seen[key] = same_kind_as(tensors), plans, tensors[0].device, needs_gradient


def repeat(
    call: int | str, tensors: Sequence[Tensor], like: Tensor | None, options: Options
) -> tuple[Any, Any]:
    """The call's key, or None if it may not be remembered; and its result, if it was.

    `call` is the axis of a cat, or the name of another function.
    """
    if is_compiling() or jit_is_tracing() or dispatch_mode_count():
        return None, None
    fill = options.rule.value
    if type(fill) is not int and (isinstance(fill, complex) or repr(float(fill)) == "-0.0"):
        return None, None  # A zero with a sign would be the same key as one without.
    key: tuple[Any, ...]
    try:
        target = None if like is None else like.shape
        if len(tensors) == 2:
            key = call, target, options, tensors[0].shape, tensors[1].shape
        elif len(tensors) <= MOST_OPERANDS:
            key = call, target, options, *[x.shape for x in tensors]
        else:
            return None, None
        entry = _seen.get(key)
    except (AttributeError, TypeError, RuntimeError):  # These are not tensors with sizes.
        return None, None
    if entry is None:
        return key, None
    is_same, plan, where, needs_gradient = entry
    if not is_same(*tensors) or forward_ad_is_active():
        return key, None
    if type(plan) is list:
        return key, execute_each(plan, tensors)
    if needs_gradient and is_grad_enabled():
        return key, with_gradient(plan, *tensors)
    out = new_output(plan.shape, plan.strides, plan.dtype, where)
    KERNEL.run(where, plan, out, tensors)
    return key, out
