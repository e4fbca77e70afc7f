"""Says where autograd is in its work, and what it knows of a tensor."""

import torch
from torch import Tensor

from .lookup import private

# Calls a function when the backward pass that is running has ended.
after_backward = private("autograd.Variable._execution_engine.queue_callback")
_graph_task = private("_C._current_graph_task_id")
_running_node = private("_C._current_autograd_node")
# The number that this thread's next node of the graph will get.
next_node_number = private("_C._autograd._get_sequence_nr")
_forward_mode_is_enabled = private("_C._is_fwd_grad_enabled")


def is_in_backward() -> bool:
    return _graph_task() != -1


def running_node_number() -> int:
    """Return the number of the node whose backward is running, or -1."""
    node = _running_node()
    return -1 if node is None else node._sequence_nr()


def is_in_custom_forward() -> bool:
    """Return True if the `forward` of an `autograd.Function` is running.

    Unlike `no_grad`, such a `forward` turns forward-mode gradients off too.
    """
    return not _forward_mode_is_enabled() and not torch.is_inference_mode_enabled()


def base_of(x: Tensor) -> Tensor:
    """Return the tensor of which `x` is a view, or `x` itself."""
    return x if x._base is None else x._base
