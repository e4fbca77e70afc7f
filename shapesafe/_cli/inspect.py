"""`shapesafe inspect`: what a checkpoint holds, from its headers alone."""

import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from .._runtime.text import printable, some
from .._weights.checkpoint.contents import Checkpoint
from .._weights.checkpoint.quantisation import describe_quantisation
from .._weights.checkpoint.sources import open_checkpoint

_MOST_COMPONENTS = 24
_MOST_PARTS = 8
_MOST_NOTES = 8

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
    path: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


def run(path: str) -> int:
    """Print a summary of the checkpoint at `path`."""
    with open_checkpoint(path, allow_quantised=True) as checkpoint:
        tensors = list(_tensors(checkpoint))
        prefix = _shared_prefix(tensors, 0)
        tables = [_summary(path, checkpoint, tensors, prefix)]
    if tensors:
        tables += [_dtypes(tensors), _components(tensors, len(prefix))]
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
        yield _Tensor(tuple(key.split(".")), dtype, shape, entry.nbytes)


def _summary(
    path: str, checkpoint: Checkpoint, tensors: Sequence[_Tensor], prefix: tuple[str, ...]
) -> Table:
    count, values, size = _totals(tensors)
    rows = [
        ("checkpoint", path),
        ("format", ", ".join(checkpoint.formats)),
        ("files", f"{len(checkpoint.files):,}"),
        ("tensors", count),
        ("parameters", values),
        ("size", size),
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


def _dtypes(tensors: Sequence[_Tensor]) -> Table:
    groups: dict[str, list[_Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.dtype, []).append(tensor)
    rows = [(dtype, *_totals(group)) for dtype, group in _largest_first(groups)]
    return _table(["dtype", "tensors", "parameters", "size"], rows)


def _components(tensors: Sequence[_Tensor], depth: int) -> Table:
    rows = list(_component_rows(tensors, depth, _MOST_COMPONENTS, indent=""))
    return _table(["component", "tensors", "parameters", "size", "dtypes", ""], rows)


def _component_rows(
    tensors: Sequence[_Tensor], depth: int, most: int, indent: str
) -> Iterator[tuple[str, ...]]:
    """Return a row for each name at `depth`. At the top level its own parts follow it."""
    groups = _largest_first(_split(tensors, depth))
    for _, group in groups[:most]:
        prefix = _shared_prefix(group, depth)
        name, parts = _dotted(prefix), {tensor.path[len(prefix)] for tensor in group}
        is_list = all(part.isdigit() for part in parts)
        roles = (role for start, role in _ROLES.items() if name.startswith(start))
        remark = "" if indent else next(roles, "")
        if len(group) == 1:
            name, remark = ".".join(group[0].path), f"shape {group[0].shape}"
        elif is_list:
            remark = f"{len(parts):,} numbered parts"
        dtypes = ", ".join(dtype for dtype, _ in Counter(t.dtype for t in group).most_common())
        yield indent + name, *_totals(group), dtypes, remark
        has_modules = any(len(tensor.path) > len(prefix) + 1 for tensor in group)
        if not indent and has_modules and not is_list and len(groups) <= _MOST_PARTS:
            yield from _component_rows(group, len(prefix), _MOST_PARTS, indent="  ")
    if rest := [tensor for _, group in groups[most:] for tensor in group]:
        yield f"{indent}and {len(groups) - most:,} more", *_totals(rest), "", ""


def _split(tensors: Sequence[_Tensor], depth: int) -> dict[str, list[_Tensor]]:
    groups: dict[str, list[_Tensor]] = {}
    for tensor in tensors:
        # With its dot, a module's name is apart from a tensor's that is spelt the same.
        dot = "." if len(tensor.path) > depth + 1 else ""
        groups.setdefault(tensor.path[depth] + dot, []).append(tensor)
    return groups


def _shared_prefix(tensors: Sequence[_Tensor], depth: int) -> tuple[str, ...]:
    """Return the modules that all `tensors` lie under, given that they share the first `depth`."""
    if not tensors:
        return ()
    first = tensors[0].path
    while all(len(t.path) > depth + 1 and t.path[depth] == first[depth] for t in tensors):
        depth += 1
    return first[:depth]


def _dotted(prefix: tuple[str, ...]) -> str:
    return "".join(f"{part}." for part in prefix)


def _largest_first(groups: dict[str, list[_Tensor]]) -> list[tuple[str, list[_Tensor]]]:
    return sorted(groups.items(), key=lambda item: -sum(tensor.nbytes for tensor in item[1]))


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
