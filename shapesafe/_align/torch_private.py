"""The private torch names that align needs."""

from collections.abc import Callable

import torch

# Web UIs set `torch.cat = shapesafe.cat`, or wrap it before we are imported. This is torch's own.
torch_cat: Callable[..., torch.Tensor] = torch._C._VariableFunctions.cat

function_modes = torch.overrides._get_current_function_mode_stack
innermost_function_mode = torch.overrides._get_current_function_mode
