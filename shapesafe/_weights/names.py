"""Works with dotted names: the modules above one, the patterns that match it, and groups."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key")

# torch.compile and activation checkpointing put these between a module and its parent.
_WRAPPER = r"(?:_orig_mod|_checkpoint_wrapped_module)\."


def unwrapped(name: str) -> str:
    """Return `name` without the segments that compiling or checkpointing adds."""
    return without_inner_wrappers(f".{name}")[1:] if name[:1] == "_" or "._" in name else name


def without_inner_wrappers(key: str) -> str:
    """Remove those segments, except a leading one, which is found and reported as a prefix."""
    return re.sub(rf"(?<=\.){_WRAPPER}", "", key) if "._" in key else key


def prefixes_of(name: str) -> Iterator[str]:
    """Yield the prefix of each module that holds `name`: "", "a." and "a.b." for "a.b.c"."""
    yield (prefix := "")
    for segment in name.split(".")[:-1]:
        yield (prefix := f"{prefix}{segment}.")


def enclosing(name: str) -> list[str]:
    """Return the names of the modules that hold `name`, outermost first, and then `name`."""
    return [prefix[:-1] for prefix in prefixes_of(name[:4096]) if prefix] + [name]


def shared_modules(names: Iterable[str]) -> list[str]:
    """Return the leading segments that all `names` lie under."""
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return [column[0] for column in takewhile(lambda x: len(set(x)) == 1, columns)]


def is_named_by(patterns: Sequence[str], *names: str) -> bool:
    """Return True if a pattern is a name or a module that holds one, or is a glob of either."""
    return any(
        outer == pattern.removesuffix(".") or fnmatch.fnmatchcase(outer, pattern)
        for pattern in patterns
        for name in names
        for outer in enclosing(name)
    )


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return the items by their key, in the order in which they came."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def by_outermost_module(names: Iterable[str], others: Iterable[str]) -> dict[str, list[str]]:
    """Group `names` under the outermost modules that hold none of `others`."""
    mixed = {outer for name in others for outer in enclosing(name)}
    return grouped(names, lambda name: next((x for x in enclosing(name) if x not in mixed), name))


def components(names: Sequence[str]) -> Sequence[str]:
    """Return a few names as they are, and many as the modules that they share, with counts."""
    if len(names) <= 4:
        return names
    shown = []
    for group in grouped(names, lambda name: name.partition(".")[0]).values():
        modules = grouped(group, lambda name: name.rpartition(".")[0]).values()
        is_numbered = all(name.partition(".")[2][:1].isdigit() for name in group)
        for each in [group] if is_numbered or len(modules) > 3 else modules:
            shared = ".".join(shared_modules(each))
            shown.append(each[0] if len(each) == 1 else f"{shared}.* ({len(each)})".lstrip("."))
    return shown
