"""Loads the native extension, and says how many threads it may use."""

import importlib
import os
from pathlib import Path
from typing import Any

import torch

from .digest import sources_digest
from .torch_private.threads import thread_entries

REINSTALL = "Install {}, then install shapesafe from its source with SHAPESAFE_STRICT_BUILD=1"


def _load() -> tuple[Any, str | None]:
    """Return the extension, or None and why it is missing."""
    try:
        found = importlib.import_module("shapesafe._C")
    except ImportError as error:
        fix = REINSTALL.format("a C++ compiler and Python's headers")
        if isinstance(error, ModuleNotFoundError):
            return None, (
                f"this install has no native extension. {fix}. A binary wheel for this system "
                "and Python needs no compiler"
            )
        return None, f"the native extension did not load ({error}). {fix}"
    csrc = Path(__file__).parents[2] / "csrc"
    is_checkout = (csrc / "align").is_dir()
    if is_checkout and getattr(found, "sources_digest", None) != sources_digest(csrc):
        return None, (
            "the native extension is stale: it was built from other C++ sources. Rebuild it, "
            f"with `make build` or `pip install -e .` in {csrc.parent}"
        )
    found.use_threads(thread_entries())
    return found, None


module, why_missing = _load()


def _is_forked_child() -> bool:
    """Return True if this process was forked before it imported shapesafe, and ran no exec."""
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
    """Return how many threads a kernel may use: as many as torch, or one after a fork.

    In a forked child, OpenMP would wait for threads that are gone.
    """
    return 1 if _forked else torch.get_num_threads()
