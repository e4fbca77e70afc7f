"""Draws a mask in text: a line for each query, and a character for each key."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._kernels.span.plan import Pattern, Rows
from .._kernels.span.reference import intervals

_MOST_LINES, _MOST_COLUMNS, _MOST_SEQUENCES, _PAGE_WIDTH = 16, 32, 4, 80


def draw(
    rows: Rows, pattern: Pattern, batch: int, queries: int, keys: int, holes: Tensor | None
) -> str:
    """Draw the first few sequences side by side: `#` is seen, `.` is hidden, and `+` is mixed."""
    tall, wide = -(-queries // _MOST_LINES), -(-keys // _MOST_COLUMNS)
    shown = min(batch, _MOST_SEQUENCES, _PAGE_WIDTH // (-(-keys // wide) + 2))
    rows = Rows(*(x[:shown].cpu() if isinstance(x, Tensor) else x for x in rows))
    cpu = torch.device("cpu")
    lo, hi = (x.expand(shown, queries) for x in intervals(rows, pattern, queries, keys, cpu))
    first = torch.arange(0, keys, wide, device=cpu)
    end = (first + wide).clamp(max=keys)
    hidden = torch.zeros(shown, keys, device=cpu) if holes is None else holes[:shown].cpu()
    real_before = pad((hidden == 0).cumsum(1), (1, 0))
    lines = []
    for top in range(0, queries, tall):
        band = (x[:, top : top + tall, None].clamp(first, end).flatten(1) for x in (lo, hi))
        before, through = (real_before.gather(1, x).view(shown, -1, len(first)) for x in band)
        seen = through - before  # By each query, in each character's keys.
        some, every = (seen > 0).any(1), (seen == end - first).all(1)
        shades = (some.int() + every).tolist()
        lines.append("  ".join("".join(".+#"[shade] for shade in row) for row in shades))
    notes = [f"the first {shown} of {batch} rows"] if shown < batch else []
    if tall > 1 or wide > 1:
        notes.append(f"each character is {tall} by {wide}")
    return "\n".join([*lines, f"({'; '.join(notes)})"] if notes else lines)
