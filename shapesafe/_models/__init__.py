"""Changes to a whole model, each made in place and undone by `unpatch`."""

from .joins.patching import patch
from .padding.api import skip_padding
from .sizes.api import any_size, size_rule
from .sizes.explaining import explain
from .wrapping import unpatch

__all__ = ["any_size", "explain", "patch", "size_rule", "skip_padding", "unpatch"]
