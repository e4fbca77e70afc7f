"""`skip_padding` runs a model's token-wise work on its real tokens alone."""

from .api import skip_padding
from .history import History
from .layer import SkipLayer
from .user_hooks import InsideHooks, OutsideHooks
from .work import work_skipped

__all__ = ["History", "InsideHooks", "OutsideHooks", "SkipLayer", "skip_padding", "work_skipped"]
