"""`skip_padding`: a model's token-wise work runs on its real tokens alone."""

from .api import skip_padding
from .call import Skipping
from .hooks import InsideHooks, OutsideHooks
from .layer import Skipper

__all__ = ["InsideHooks", "OutsideHooks", "Skipper", "Skipping", "skip_padding"]
