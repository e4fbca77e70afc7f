"""`patch` makes a model fix the sizes in its own `cat`, `stack` and `+`."""

from .api import PatchLayer as Settings
from .api import Suspension, patch

__all__ = ["Settings", "Suspension", "patch"]
