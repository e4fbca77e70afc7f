"""Runs `shapesafe inspect`: says what a checkpoint holds, from its headers alone."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from .._runtime.text import printable, some
from .._weights.checkpoint.contents import Checkpoint
from .._weights.checkpoint.quantisation import describe_quantisation
from .._weights.checkpoint.sources import open_checkpoint
from .._weights.names import grouped, shared_modules

_MOST_COMPONENTS = 24
_MOST_PARTS = 8
_MOST_NOTES = 8
_TOTALS = ("tensors", "parameters", "size")

# What single-file diffusion checkpoints and trainers keep under these prefixes.
_ROLES = {
    "model.diffusion_model.": "diffusion model",
    "first_stage_model.": "VAE",
    "vae.": "VAE",
    "cond_stage_model.": "text encoder",
    "conditioner.": "text encoders",
    "text_encoders.": "text encoders",
    "model_ema.": "EMA weights",
    "ema.": "EMA weights",
    "optimizer.": "optimizer state",
}


class _Tensor(NamedTuple):
    key: str
    path: list[str]
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


def run(path: str) -> int:
    """Print a summary of the checkpoint at `path`."""
    with open_checkpoint(path, allow_quantised=True) as checkpoint:
        tensors = list(_tensors(checkpoint))
        prefix = shared_modules(checkpoint.entries)
        tables = [_summary(path, checkpoint, tensors, prefix)]
    if tensors:
        dtypes = [(x[0].dtype, *_totals(x)) for x in _largest_first(tensors, lambda t: t.dtype)]
        components = list(_component_rows(tensors, len(prefix), _MOST_COMPONENTS, indent=""))
        tables.append(_table(["dtype", *_TOTALS], dtypes))
        tables.append(_table(["component", *_TOTALS, "dtypes", ""], components))
    # In a pipe nothing is folded, so that a name can be searched for and copied.
    console = Console(width=None if sys.stdout.isatty() else 2000)
    with console.capture() as captured:
        for table in tables:
            console.print(table)
            console.print()
    print("\n".join(line.rstrip() for line in captured.get().rstrip().splitlines()))
    return 0


def _tensors(checkpoint: Checkpoint) -> Iterator[_Tensor]:
    for key, entry in checkpoint.entries.items():
        stored = str(entry.dtype).removeprefix("torch."), entry.shape
        dtype, shape = checkpoint.packed.get(key, stored)
        yield _Tensor(key, key.split("."), dtype, shape, entry.nbytes)


def _summary(
    path: str, checkpoint: Checkpoint, tensors: Sequence[_Tensor], prefix: list[str]
) -> Table:
    rows = [
        ("checkpoint", path),
        ("format", ", ".join(checkpoint.formats)),
        ("files", f"{len(checkpoint.files):,}"),
        *zip(_TOTALS, _totals(tensors), strict=True),
        ("prefix", _dotted(prefix) or "none"),
        ("quantisation", "; ".join(describe_quantisation(checkpoint)) or "none"),
    ]
    if checkpoint.extras:
        rows.append(("not tensors", some(list(checkpoint.extras), 6)))
    notes = [f"{printable(k, 60)} = {printable(v, 60)}" for k, v in checkpoint.notes.items()]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"and {len(notes) - _MOST_NOTES:,} more"]
    rows += [("" if i else "metadata", note) for i, note in enumerate(notes)]
    return _table([], rows)


def _component_rows(
    tensors: Sequence[_Tensor], depth: int, most: int, indent: str
) -> Iterator[tuple[str, ...]]:
    """Return a row for each name at `depth`. At the top level its own parts follow it."""
    # A module's name is apart from a tensor's that is spelt the same.
    groups = _largest_first(tensors, lambda t: (t.path[depth], len(t.path) > depth + 1))
    for group in groups[:most]:
        prefix = shared_modules(tensor.key for tensor in group)
        name, parts = _dotted(prefix), {tensor.path[len(prefix)] for tensor in group}
        is_list = all(part.isdigit() for part in parts)
        roles = (role for start, role in _ROLES.items() if name.startswith(start))
        remark = "" if indent else next(roles, "")
        if len(group) == 1:
            name, remark = group[0].key, f"shape {group[0].shape}"
        elif is_list:
            remark = f"{len(parts):,} numbered parts"
        dtypes = ", ".join(dtype for dtype, _ in Counter(t.dtype for t in group).most_common())
        yield indent + name, *_totals(group), dtypes, remark
        has_modules = any(len(tensor.path) > len(prefix) + 1 for tensor in group)
        if not indent and has_modules and not is_list and len(groups) <= _MOST_PARTS:
            yield from _component_rows(group, len(prefix), _MOST_PARTS, indent="  ")
    if rest := [tensor for group in groups[most:] for tensor in group]:
        yield f"{indent}and {len(groups) - most:,} more", *_totals(rest), "", ""


def _dotted(prefix: list[str]) -> str:
    return "".join(f"{part}." for part in prefix)


def _largest_first(
    tensors: Sequence[_Tensor], key: Callable[[_Tensor], object]
) -> list[list[_Tensor]]:
    groups = grouped(tensors, key).values()
    return sorted(groups, key=lambda group: -sum(tensor.nbytes for tensor in group))


def _totals(tensors: Sequence[_Tensor]) -> tuple[str, str, str]:
    values = sum(math.prod(tensor.shape) for tensor in tensors)
    return f"{len(tensors):,}", f"{values:,}", decimal(sum(tensor.nbytes for tensor in tensors))


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(box=None, pad_edge=False, show_header=bool(headings))
    for i, heading in enumerate(headings or ["", ""]):
        is_number = bool(headings) and 1 <= i <= 3
        table.add_column(heading, justify="right" if is_number else "left", overflow="fold")
    encoding = sys.stdout.encoding or "utf-8"
    for row in rows:
        # As Text, a name is never read as markup or as an emoji code.
        cells = (printable(cell).encode(encoding, "backslashreplace") for cell in row)
        table.add_row(*(Text(cell.decode(encoding)) for cell in cells))
    return table
