"""Holds off Python's garbage collector during a load, and leaves it as the user set it.

A load makes a dozen small objects for each tensor, all freed on return. Collections that walk
them, and the model, made 50,000 tensors take 15 times as long as 5,000, and half as long again.

`gc.disable()` cannot be told from the user's own. So the first threshold is raised instead, by an
amount that any thread, or a forked child, can recognise and take off again.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_RAISED = range(0x5A00_0000, 0x5B00_0000)


@contextmanager
def collector_paused() -> Iterator[None]:
    """When loads overlap, the first to end resumes it."""
    try:
        if (threshold := gc.get_threshold()[0]) < len(_RAISED):
            gc.set_threshold(threshold + _RAISED.start)
        yield
    finally:
        _resume()


def _resume() -> None:
    if (threshold := gc.get_threshold()[0]) in _RAISED:
        gc.set_threshold(threshold - _RAISED.start)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)
