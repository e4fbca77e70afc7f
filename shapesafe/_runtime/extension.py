"""The native extension, and the threads that it may use."""

import importlib
import os
from typing import Any

import torch

# Loaded after torch, so that its OpenMP is the one that torch has already loaded.
module: Any
try:
    module = importlib.import_module("shapesafe._C")
    load_error = None
except ImportError as error:
    module = None
    load_error = str(error)


def _is_forked_child() -> bool:
    """Whether this process was forked, and has not run exec, before it imported shapesafe."""
    forked_without_exec = 0x40
    try:
        with open("/proc/self/stat", "rb") as stat:
            return bool(int(stat.read().rpartition(b")")[2].split()[6]) & forked_without_exec)
    except (OSError, ValueError, IndexError):
        return False


_forked = _is_forked_child()


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def cpu_threads() -> int:
    """As many as torch uses, but one after a fork, where OpenMP waits for threads that are gone."""
    return 1 if _forked else torch.get_num_threads()
