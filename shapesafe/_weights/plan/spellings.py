"""Other names under which the same tensor is saved."""

import re

# torch.compile and activation checkpointing put these between a module and its parent.
_WRAPPER = r"(?:_orig_mod|_checkpoint_wrapped_module)\."
_PARAMETRIZED = r"(.*)parametrizations\.(\w+)\.original([01])"
_OLD_LEAVES = {"weight": "gamma", "bias": "beta"}


def unwrapped(name: str) -> str:
    return without_inner_wrappers(f".{name}")[1:] if name[:1] == "_" or "._" in name else name


def without_inner_wrappers(key: str) -> str:
    """A leading wrapper is left, to be found and reported as a prefix."""
    return re.sub(rf"(?<=\.){_WRAPPER}", "", key) if "._" in key else key


def other_spellings(name: str) -> list[str]:
    """The keys, besides `name` itself, that may hold the model's tensor `name`."""
    bare = unwrapped(name)
    found = [bare] if bare != name else []
    leaf = bare.rpartition(".")[2]
    module = bare[: len(bare) - len(leaf)]
    if leaf in _OLD_LEAVES:
        found.append(module + _OLD_LEAVES[leaf])
    elif leaf.endswith(("_g", "_v")):
        found.append(f"{module}parametrizations.{leaf[:-2]}.original{'gv'.index(leaf[-1])}")
    elif leaf.startswith("original") and (match := re.fullmatch(_PARAMETRIZED, bare)):
        found.append(f"{match[1]}{match[2]}_{'gv'[int(match[3])]}")
    return found
