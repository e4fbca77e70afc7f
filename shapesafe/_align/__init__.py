"""Concatenates and adds tensors whose sizes differ, by cropping, padding or resizing them."""

from .api import add, align, cat, fit
from .padding import Padding, collate, pad
from .rule import SizeRule

__all__ = ["Padding", "SizeRule", "add", "align", "cat", "collate", "fit", "pad"]
