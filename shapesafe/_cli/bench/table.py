"""Prints a run: one table for each group of cases."""

import itertools
import statistics
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..._weights.checkpoint.text import printable
from .case import Result, Timing
from .stored import Run

_COLUMNS = ("case", "contender", "median", "spread", "host", "GB/s", "of limit", "speed-up", "peak")


def groups(run: Run) -> Iterator[tuple[str, list[Result]]]:
    titles = dict.fromkeys((result.suite, result.group) for result in run.results)
    for suite, group in titles:
        yield f"{suite}: {group}", [r for r in run.results if (r.suite, r.group) == (suite, group)]


def speedups(results: Sequence[Result]) -> list[float]:
    """Of the best backend, for the cases that have a peer."""
    found = (result.speedup(ours) for result in results for ours in result.with_role("ours")[:1])
    return [speedup for speedup in found if speedup is not None]


def summary(results: Sequence[Result]) -> str:
    ratios = speedups(results)
    if len(ratios) < 2:
        return ""
    mean = statistics.geometric_mean(ratios)
    return f"geometric mean {mean:.2f}x, worst {min(ratios):.2f}x, best {max(ratios):.2f}x"


def heading(run: Run) -> str:
    described = f"{run.machine['name']}, {run.machine['threads']} threads"
    return f"{described}, torch {run.versions['torch']}{', quick run' * run.quick}"


def show(run: Run) -> None:
    print(printable(heading(run)))
    against = "eager PyTorch (a quick run leaves out torch.compile)" if run.quick else "its peers"
    print(f"A speed-up is against the fastest of {against}.")
    for title, results in groups(run):
        print_table(title, _COLUMNS, list(itertools.chain(*map(_rows, results))), labels=2)
        for result in results:
            if result.skipped:
                opening = result.name if result.failed else f"Skipped {result.name}:"
                print(printable(f"{opening} {result.skipped}."))
        if summary(results):
            print(f"{title}: {summary(results)}")


def print_table(title: str, columns: Sequence[str], rows: list[list[str]], labels: int) -> None:
    """The first `labels` columns are words. Empty columns are left out, and no cell is markup."""
    used = [i for i in range(len(columns)) if any(row[i] for row in rows)]
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for i in used:
        drawn.add_column(columns[i], justify="left" if i < labels else "right", overflow="fold")
    for row in rows:
        drawn.add_row(*(Text(printable(row[i])) for i in used))
    console = Console()
    print(f"\n{printable(title)}")
    (console if console.is_terminal else Console(width=160)).print(drawn)


def _rows(result: Result) -> Iterator[list[str]]:
    for i, timing in enumerate(result.timings):
        ours = timing.role == "ours"
        share, speedup = result.share_of_limit(timing), result.speedup(timing)
        yield [
            "" if i else result.name,
            label(timing),
            seconds(timing.median),
            f"±{spread(timing):.0%}" if timing.samples > 1 else "",
            seconds(timing.host) if timing.host else "",
            f"{result.moved_bytes / timing.median / 1e9:.1f}" if result.moved_bytes else "",
            f"{share:.0%}" if share and timing.role != "limit" else "",
            f"{speedup:.2f}x" if ours and speedup else "",
            "" if timing.peak_bytes is None else size(timing.peak_bytes),
        ]


def label(timing: Timing) -> str:
    return f"shapesafe {timing.name}" if timing.role == "ours" else timing.name


def spread(timing: Timing) -> float:
    """Half of the distance between the quartiles, as a share of the median."""
    return (timing.high - timing.low) / 2 / timing.median


def seconds(value: float) -> str:
    unit, scale = ("s", 1) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("µs", 1e6)
    return f"{_three_digits(value * scale)} {unit}"


def size(count: int) -> str:
    unit, scale = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{_three_digits(count / scale)} {unit}"


def _three_digits(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
