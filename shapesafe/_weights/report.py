"""Reports what a load did, or would do."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile

from .._runtime.text import printable, some


class Report:
    """Says where each tensor's value came from. It prints as a short summary.

    Attributes:
        loaded: The model's names for the tensors that came from the checkpoint.
        tied: Further names, and views, of tensors that are listed elsewhere.
        kept: Tensors that were real already, and keep their values.
        initialized: Tensors made by their recorded construction or by a hook.
        missing: Tensors with no value or no key. Empty unless the report came with an error.
        unused: The checkpoint's keys that nothing read.
        prefix: What was stripped from the keys or added to them, or "".
    """

    def __init__(self) -> None:
        self.loaded: list[str] = []
        self.tied: list[str] = []
        self.kept: list[str] = []
        self.initialized: list[str] = []
        self.missing: list[str] = []
        self.unused: list[str] = []
        self.prefix: str = ""
        self._prefix_was_added = False
        self._notes: list[str] = []

    def __repr__(self) -> str:
        groups = ("loaded", "tied", "kept", "initialized", "missing", "unused")
        counts = [f"{len(getattr(self, name))} {name}" for name in groups if getattr(self, name)]
        lines = [f"Report: {', '.join(counts) or 'no tensors'}"]
        if self.prefix:
            action = "added to" if self._prefix_was_added else "stripped from"
            lines.append(f"prefix: '{printable(self.prefix)}', {action} the keys")
        for name in ("initialized", "missing", "unused"):
            if getattr(self, name):
                lines.append(f"{name}: {some(components(getattr(self, name)), 6)}")
        return "\n  ".join(lines + self._notes)

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, Report) else NotImplemented


def components(names: Sequence[str]) -> Sequence[str]:
    """Return a few names as they are, and many as the modules that they share, with counts."""
    if len(names) <= 4:
        return names
    shown = []
    for group in _grouped(names, lambda name: name.partition(".")[0]):
        modules = _grouped(group, lambda name: name.rpartition(".")[0])
        is_numbered = all(name.partition(".")[2][:1].isdigit() for name in group)
        for each in [group] if is_numbered or len(modules) > 3 else modules:
            columns = zip(*(name.split(".")[:-1] for name in each), strict=False)
            shared = ".".join(x[0] for x in takewhile(lambda x: len(set(x)) == 1, columns))
            shown.append(each[0] if len(each) == 1 else f"{shared}.* ({len(each)})".lstrip("."))
    return shown


def _grouped(names: Sequence[str], key: Callable[[str], str]) -> list[list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return list(groups.values())
