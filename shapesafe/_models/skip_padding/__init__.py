"""`skip_padding` runs a model's token-wise work on its real tokens alone."""

from .api import skip_padding
from .history import History as Skipping
from .layer import SkipLayer as Skipper
from .user_hooks import InsideHooks, OutsideHooks
from .work import work_skipped

__all__ = ["InsideHooks", "OutsideHooks", "Skipper", "Skipping", "skip_padding", "work_skipped"]
