"""Other names under which the same tensor is saved."""

from __future__ import annotations

import re

# torch.compile and activation checkpointing put these between a module and its parent.
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|_checkpoint_wrapped_module)\.")
_INNER_WRAPPERS = re.compile(r"(?<=\.)(?:_orig_mod|_checkpoint_wrapped_module)\.")
_PARAMETRIZED = re.compile(r"(.*)parametrizations\.(\w+)\.original([01])")
_OLD_LEAVES = {"weight": "gamma", "bias": "beta"}


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name) if "_orig_mod." in name or "_wrapped_module." in name else name


def without_inner_wrappers(key: str) -> str:
    """A leading wrapper is left, to be found and reported as a prefix."""
    return _INNER_WRAPPERS.sub("", key) if "._" in key else key


def other_spellings(name: str) -> list[str]:
    """The keys, besides `name` itself, that may hold the model's tensor `name`."""
    plain = unwrapped(name)
    found = [plain] if plain != name else []
    leaf = plain.rpartition(".")[2]
    module = plain[: len(plain) - len(leaf)]
    if leaf in _OLD_LEAVES:
        found.append(module + _OLD_LEAVES[leaf])
    elif leaf.endswith(("_g", "_v")):
        found.append(f"{module}parametrizations.{leaf[:-2]}.original{'gv'.index(leaf[-1])}")
    elif leaf.startswith("original") and (match := _PARAMETRIZED.fullmatch(plain)):
        found.append(f"{match[1]}{match[2]}_{'gv'[int(match[3])]}")
    return found
