"""Hides the pads that lie between real tokens, in a mask that was built without them.

A span starts at a real token, so a query that sees any of its span still has a key afterwards.
"""

import torch
from torch import Tensor

from .._kernels.span.plan import Values


def hide(mask: Tensor, holes: Tensor, values: Values, in_place: bool) -> Tensor:
    """`mask` is `(batch, heads, queries, keys)`, and `holes` is `(batch, keys)`."""
    holes = holes[:, None, None]
    if not in_place:
        return mask.masked_fill(holes, values.outside)
    # Each of these is vectorised, as `masked_fill_` and the operators on bool are not.
    if values.dtype != torch.bool:
        mask.clamp_max_(holes.to(values.dtype) * values.outside + 0)
    elif values.outside:
        mask.view(torch.uint8).bitwise_or_(holes.view(torch.uint8))
    else:
        mask.view(torch.uint8).bitwise_and_((~holes).view(torch.uint8))
    return mask
