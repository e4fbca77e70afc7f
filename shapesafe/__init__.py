"""Fixes shape, mask and meta-tensor crashes in PyTorch, with fused kernels."""

from . import _stored
from ._align import Padding, SizeRule, add, align, cat, collate, fit, pad
from ._explain.api import explain
from ._masks import (
    AttentionMask,
    Packing,
    attention_mask,
    conv_lengths,
    document_mask,
    length_mask,
)
from ._models.any_size import any_size, size_rule
from ._models.batch_invariant import batch_invariant
from ._models.patch import patch
from ._models.skip_padding import skip_padding
from ._models.wrap import unpatch
from ._runtime.backends import available_backends, use_backend
from ._runtime.errors import FallbackWarning, ShapeError
from ._weights import LoadWarning, MaterializeError, Report, deferred_init, materialize

__version__ = "0.3.0"

__all__ = [
    "AttentionMask",
    "FallbackWarning",
    "LoadWarning",
    "MaterializeError",
    "Packing",
    "Padding",
    "Report",
    "ShapeError",
    "SizeRule",
    "add",
    "align",
    "any_size",
    "attention_mask",
    "available_backends",
    "batch_invariant",
    "cat",
    "collate",
    "conv_lengths",
    "deferred_init",
    "document_mask",
    "explain",
    "fit",
    "length_mask",
    "materialize",
    "pad",
    "patch",
    "size_rule",
    "skip_padding",
    "unpatch",
    "use_backend",
]

_stored.register(globals()[name] for name in __all__)
