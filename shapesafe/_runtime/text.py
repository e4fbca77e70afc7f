"""Makes text that came from a file or an exception safe to print."""

from collections.abc import Sequence


def printable(name: object, limit: int = 300) -> str:
    """Return `name` on one line, with control codes escaped, and cut to `limit` characters."""
    text = str(name)
    if len(text) > limit:
        text = f"{text[: limit // 2]}...{text[-(limit // 2) :]}"
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def some(names: Sequence[object], limit: int = 4) -> str:
    """Return the first few of `names` as text, and how many more there are."""
    shown = ", ".join(printable(name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
