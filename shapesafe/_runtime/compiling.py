"""Whether a graph that is being compiled should call a kernel, through a custom operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import extension
from .symbolic import known
from .tensors import KERNEL_TYPES
from .torch_private.tracing import is_transforming, may_be_exporting

# Below this, calling an operator costs more than the kernel gains on what Inductor would fuse.
_LEAST_BYTES = 256 << 10


def graph_keeps_kernel(tensors: Sequence[Tensor], output_bytes: Any) -> bool:
    """Return True if the graph being compiled should call our kernel, as a custom operator.

    Exported graphs stay plain PyTorch. On a GPU, Inductor fuses the plain operations itself.
    """
    return (
        torch.compiler.is_dynamo_compiling()
        and not may_be_exporting()
        and extension.module is not None
        and not is_transforming()
        and not known(output_bytes < _LEAST_BYTES)
        and all(type(x) in KERNEL_TYPES and x.is_cpu and x.layout == torch.strided for x in tensors)
    )
