"""Fused PyTorch kernels that end shape, mask and meta-tensor crashes."""

from importlib import import_module
from typing import Any

from ._runtime.backends import available_backends, use_backend
from ._runtime.errors import ShapeError

__all__ = ["ShapeError", "available_backends", "use_backend"]

_FEATURES = {
    "_align": "cat add align fit patch unpatch",
    "_masks": "length_mask attention_mask document_mask Packing conv_lengths AttentionMask",
    "_weights": "materialize deferred_init Report MaterializeError",
}


def __getattr__(name: str) -> Any:
    for package, names in _FEATURES.items():
        if name in names.split():
            globals()[name] = getattr(import_module(f"{__name__}.{package}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
