"""Fused PyTorch kernels that end shape, mask and meta-tensor crashes."""

from ._align import add, align, cat, fit
from ._masks import (
    AttentionMask,
    Packing,
    attention_mask,
    conv_lengths,
    document_mask,
    length_mask,
)
from ._models import patch, unpatch
from ._runtime.backends import available_backends, use_backend
from ._runtime.errors import FallbackWarning, ShapeError
from ._weights import MaterializeError, Report, deferred_init, materialize

__version__ = "0.1.0"

__all__ = [
    "AttentionMask",
    "FallbackWarning",
    "MaterializeError",
    "Packing",
    "Report",
    "ShapeError",
    "add",
    "align",
    "attention_mask",
    "available_backends",
    "cat",
    "conv_lengths",
    "deferred_init",
    "document_mask",
    "fit",
    "length_mask",
    "materialize",
    "patch",
    "unpatch",
    "use_backend",
]
