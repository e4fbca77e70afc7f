"""Reports what a load did, or would do."""

from .._runtime.text import printable, some
from .names import components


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
