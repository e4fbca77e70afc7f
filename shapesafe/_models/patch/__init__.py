"""`patch`: makes a model fix the sizes in its own `cat`, `stack` and `+`."""

from .api import patch
from .layer import Settings, Suspension

__all__ = ["Settings", "Suspension", "patch"]
