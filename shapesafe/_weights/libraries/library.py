"""What a load asks of a model's library. Every name here is relative to that library's module."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.slots import Slot


class Rule(NamedTuple):
    """How some keys become tensors of the model."""

    keys: list[str]
    targets: int = 1
    # From their tensors, in that order, to the model's by name. None if one key is only renamed.
    convert: Callable[[list[Tensor]], dict[str, Tensor]] | None = None


class Library:
    """Where a version of the library lacks a name that is asked for, these answers stand."""

    # What it sets on a tensor or a module that has its values, so as not to initialise it again.
    mark: str | None = None

    def __init__(self, prefix: str, module: Any) -> None:
        self.prefix, self.module = prefix, module

    def rules(self, keys: Collection[str], names: Mapping[str, Any]) -> dict[str, Rule]:
        """By the first of the model's `names` that each gives."""
        return {}

    def dtypes(self, slots: Mapping[str, Slot], dtype: torch.dtype) -> dict[str, torch.dtype]:
        """Those that the library would give these floating tensors, where it has a say."""
        return {}

    def may_be_missing(self, names: Collection[str]) -> set[str]:
        return matching(getattr(self.module, "_keys_to_ignore_on_load_missing", None), names)

    def may_be_unused(self, names: Collection[str]) -> set[str]:
        return matching(getattr(self.module, "_keys_to_ignore_on_load_unexpected", None), names)


def matching(patterns: Iterable[str] | None, names: Iterable[str]) -> set[str]:
    return {name for pattern in patterns or () for name in names if re.search(pattern, name)}
