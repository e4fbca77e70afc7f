"""Tells whether activation checkpointing may run the current call a second time."""

import torch

from .autograd import is_in_backward, is_in_custom_forward
from .lookup import private

# Torch 2.6 cannot say which hooks for saved tensors are on.
_saving_hooks = private("_C._autograd._top_saved_tensors_default_hooks", lambda always: True)


def may_be_repeated() -> bool:
    """Return True if this thread may be inside a checkpoint, in its first pass or its second."""
    if is_in_custom_forward() or is_in_backward():
        return True
    return torch.is_grad_enabled() and _saving_hooks(True) is not None
