"""Changes to a whole model, each made in place and undone by `unpatch`."""

from .joins.patching import patch
from .wrapping import unpatch

__all__ = ["patch", "unpatch"]
