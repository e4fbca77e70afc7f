"""Changes to a whole model, each made in place and undone by `unpatch`."""

from .joins.patching import patch, unpatch

__all__ = ["patch", "unpatch"]
