"""Hides the pads that lie between real tokens, in a mask that was built without them.

A span starts at a real token, so a query that sees any of its span still has a key afterwards.
"""

import torch
from torch import Tensor

from .._kernels.span.plan import Plan


def hide(mask: Tensor, holes: Tensor, plan: Plan, in_place: bool) -> Tensor:
    """`holes` is `(batch, keys)`."""
    planes = mask.view(plan.batch, plan.heads, plan.queries, plan.keys)
    holes, values = holes[:, None, None], plan.values
    if not in_place and values.dtype == torch.bool:  # `jit.trace` cannot fill with a bool.
        return (planes | holes if values.outside else planes & ~holes).view(mask.shape)
    if not in_place:
        return planes.masked_fill(holes, values.outside).view(mask.shape)
    # Each of these is vectorised, as `masked_fill_` and the operators on bool are not.
    if values.dtype != torch.bool:
        planes.clamp_max_(holes.to(values.dtype) * values.outside + 0)
    elif values.outside:
        planes.view(torch.uint8).bitwise_or_(holes.view(torch.uint8))
    else:
        planes.view(torch.uint8).bitwise_and_((~holes).view(torch.uint8))
    return mask
