"""`patch` makes a model fix the sizes in its own `cat`, `stack` and `+`."""

from .api import PatchLayer, Suspension, patch

__all__ = ["PatchLayer", "Suspension", "patch"]
