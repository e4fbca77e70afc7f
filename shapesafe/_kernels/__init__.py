"""Holds a folder for each kernel: its plan, its reference, and its native and Triton backends."""

import importlib
import pkgutil

from .._runtime.kernel import Kernel, registry


def all_kernels() -> list[Kernel]:
    """Return every kernel, after importing each folder's package."""
    for package in pkgutil.iter_modules(__path__):
        if package.ispkg:
            importlib.import_module(f"{__name__}.{package.name}")
    return [registry[name] for name in sorted(registry)]
