"""Concatenates and adds tensors whose sizes differ, by cropping, padding or resizing them."""

from .api import add, align, cat, fit
from .pad_collate import Padding, collate, pad
from .size_rule import SizeRule

__all__ = ["Padding", "SizeRule", "add", "align", "cat", "collate", "fit", "pad"]
