"""Matches the patterns of `init` and `ignore` against dotted names, and writes such patterns."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence


def enclosing(name: str) -> Iterator[str]:
    """Yield the names of the modules that hold `name`, outermost first, and then `name`."""
    yield from (name[: dot.start()] for dot in re.finditer(r"\.", name[:4096]))
    yield name


def is_named_by(patterns: Sequence[str], name: str) -> bool:
    """True if a pattern is `name` or a module that holds it, or is a glob of either."""
    return any(
        outer == pattern.removesuffix(".") or fnmatch.fnmatchcase(outer, pattern)
        for pattern in patterns
        for outer in enclosing(name)
    )


def by_outermost_module(names: Iterable[str], others: Iterable[str]) -> dict[str, list[str]]:
    """Group `names` under the outermost modules that hold none of `others`."""
    mixed = {outer for name in others for outer in enclosing(name)}
    groups = defaultdict(list)
    for name in names:
        groups[next((x for x in enclosing(name) if x not in mixed), name)].append(name)
    return groups


def option_for(option: str, given: Sequence[str], names: list[str], others: Collection[str]) -> str:
    """Write the keyword argument that keeps the `given` patterns, and adds `names` but no other."""
    alike = defaultdict(list)
    for name in by_outermost_module(names, others):
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name)
    patterns = list(given)
    for glob, group in alike.items():
        is_exact = len(group) > 2 and is_named_by([glob], group[0])
        is_exact = is_exact and not any(is_named_by([glob], other) for other in others)
        patterns += [glob] if is_exact else group
    return f"{option}={patterns[0] if len(patterns) == 1 else patterns!r}"
