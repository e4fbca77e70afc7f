"""The private torch names that the masks need."""

import torch
from torch import Tensor


def without_transforms(x: Tensor) -> Tensor:
    """The tensor that torch.func's wrappers hide. It has an axis more for each vmap."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x
