"""The pass that a thread is in: a real call of a model, or one of a check's."""

import threading
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from .finding import Found
from .tokens import Batch, Tokens


class Pass(Protocol):
    owner: object  # What the layers of one model share.
    runs_hooks: bool

    def batch_for(self, site: str, found: Found, may_be_square: bool) -> Batch | None:
        """How to pack these tokens, at the module named `site`. None leaves them padded."""

    def leaving(self, tokens: Tokens) -> Tensor:
        """The ordinary tensor that a module gives its caller."""


class _Thread(threading.local):
    current: Pass | None = None


thread = _Thread()


def run_as(current: Pass, function: Callable[..., Any], *args: Any) -> Any:
    outer, thread.current = thread.current, current
    try:
        return function(*args)
    finally:
        thread.current = outer
