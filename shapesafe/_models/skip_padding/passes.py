"""The pass that a thread is in: a real call of a model, or one of a check's."""

import threading
from collections.abc import Callable, Container
from typing import Any, Protocol

from torch import Tensor

from ..find_mask import Found
from .tokens import Batch, Tokens


class Pass(Protocol):
    owner: Any  # What the layers of one model share.
    is_trial: bool
    allows_fast_path: bool  # False if a mode of the caller's keeps torch off its fast paths.

    @property
    def own_hooks(self) -> Container[Any]: ...

    def batch_for(self, site: str, found: Found, may_be_square: bool) -> Batch | None:
        """How to pack these tokens, at the module named `site`. None leaves them padded."""

    def leaving(self, tokens: Tokens) -> Tensor:
        """The ordinary tensor that a module gives its caller."""


class _Thread(threading.local):
    current: Pass | None = None


thread = _Thread()


def run_as(current: Pass, function: Callable[..., Any], *args: Any) -> Any:
    outer = thread.current
    try:
        try:
            thread.current = current
            return function(*args)
        finally:
            thread.current = outer
    finally:
        thread.current = outer  # Ctrl-C may have stopped the first.
