"""Opens pickles of patched models from version 0.1, which name `_new_patched` here."""

from typing import Any

from torch import nn

from .._models import wrap as wrapping
from .._models.patch.layer import Settings, Suspension


def _new_patched(original: Any, kind: str) -> Any:
    """`kind` is "forward", "__call__" or "suspend". The state that follows holds the settings."""

    def set_state(self: nn.Module, state: Any) -> None:
        wrapping.unwrap(self)
        self.__setstate__(state)
        settings: Settings | None = self.__dict__.pop("_shapesafe_settings", None)
        if settings is not None:
            layer = Suspension() if kind == "suspend" else settings
            wrapping.wrap([(self, "__call__" if kind == "__call__" else "forward", layer)])

    waiting = wrapping.subclass(original, frozenset())
    waiting.__setstate__ = set_state
    return object.__new__(waiting)
