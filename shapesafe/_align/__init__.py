"""Joins tensors whose sizes differ by rounding, by cropping, padding or resizing them."""

from .api import add, align, cat, fit
from .patching import patch, unpatch

__all__ = ["add", "align", "cat", "fit", "patch", "unpatch"]
