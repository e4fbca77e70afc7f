"""What a load asks of a model's library. Every name here is relative to that library's module."""

import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..errors import MaterializeError
from ..model.slots import Slot


class Rule(NamedTuple):
    """How some keys become tensors of the model."""

    keys: list[str]
    targets: int = 1
    # From their tensors, in that order, to the model's by name. None if one key is only renamed.
    convert: Callable[[list[Tensor]], dict[str, Tensor]] | None = None


class Library:
    """The answers of a library that has no rules of its own."""

    package = ""

    def __init__(self, prefix: str, module: Any) -> None:
        self.prefix, self.module = prefix, module

    def is_at_least(self, *version: int) -> bool:
        return tuple(map(int, re.findall(r"\d+", self._version)[:2])) >= version

    @property
    def _version(self) -> str:
        return str(sys.modules[self.package].__version__)

    def need(self, owner: Any, name: str) -> Any:
        """Return `owner.name`. Loading without it would silently differ from `from_pretrained`."""
        if not hasattr(owner, name):
            self.refuse_lost(name)
        return getattr(owner, name)

    def refuse_lost(self, name: str) -> NoReturn:
        raise MaterializeError(
            f"shapesafe needs {name} from {self.package} to load this model as from_pretrained "
            f"would, and version {self._version} does not have it. Upgrade shapesafe, or install "
            f"an earlier {self.package}."
        )

    def mark(self) -> str | None:
        """Return the attribute that stops the library from initialising a tensor or a module."""
        return None

    def rules(self, keys: Collection[str], names: Mapping[str, Any]) -> dict[str, Rule]:
        """By the first of the model's `names` that each gives."""
        return {}

    def dtypes(self, slots: Mapping[str, Slot], dtype: torch.dtype) -> dict[str, torch.dtype]:
        """Those that the library would give these floating tensors, where it has a say."""
        return {}

    def may_be_missing(self, names: Collection[str]) -> set[str]:
        return set()

    def may_be_unused(self, names: Collection[str]) -> set[str]:
        return matching(self.need(self.module, "_keys_to_ignore_on_load_unexpected"), names)

    def other_tasks(self, scope: str, unused: Collection[str], keys: Sequence[str]) -> set[str]:
        """Return those of the `unused` among `keys` that belong to a pooler or another task.

        These names are the whole model's, in which this module is at `scope`.
        """
        return set()

    def untying(self, names: Collection[str]) -> dict[str, Any] | None:
        """Return the attributes to set if the library would untie these tensors, or else None."""
        return None

    def settings_in(self, folders: Sequence[str]) -> dict[str, Any]:
        """Return the attributes that the module gets from the other files of its checkpoint."""
        return {}


def matching(patterns: Iterable[str] | None, names: Iterable[str]) -> set[str]:
    return {name for pattern in patterns or () for name in names if re.search(pattern, name)}
