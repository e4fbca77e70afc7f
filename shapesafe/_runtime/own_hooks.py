"""Tells the hooks that are part of a model from those that a user has added to it."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from torch import nn


class OwnHooks:
    """The hooks that belong to a model itself, as a container: `hook in own_hooks`.

    Transformers and timm gather a model's features with hooks, and torch computes weights in them.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules

    def __contains__(self, hook: Any) -> bool:
        while isinstance(hook, functools.partial):
            hook = hook.func
        return (
            id(getattr(hook, "__self__", None)) in self._ids or _library_of(hook) in self._libraries
        )

    @functools.cached_property
    def _ids(self) -> set[int]:
        return set(map(id, self._modules))

    @functools.cached_property
    def _libraries(self) -> set[str | None]:
        kinds = set(map(type, self._modules))
        return {_library_of(base) for kind in kinds for base in kind.__mro__} - {None}


def _library_of(value: Any) -> str | None:
    """Return the name of the installed package that defines `value`, or None."""
    name = (getattr(value, "__module__", None) or "").partition(".")[0]
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name if name in ("torch", "transformers") or "-packages" in file else None
