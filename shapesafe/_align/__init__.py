"""Concatenates and adds tensors whose sizes differ, by cropping, padding or resizing them."""

from .api import add, align, cat, fit

__all__ = ["add", "align", "cat", "fit"]
