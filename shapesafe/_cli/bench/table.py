"""Prints a run: a table for each group of cases, and a summary."""

import itertools
import statistics
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..._runtime.text import printable
from .case import MOST_SPREAD, Result, Timing
from .stored import Run

COLUMNS = ("Case", "shapesafe", "Host", "Fastest peer", "Speed-up", "Of limit", "Peak")
SUMMARY_COLUMNS = ("Cases", "Count", "Geometric mean", "Worst", "Best")
_DETAILS = ("case", "contender", "median", "spread", "host", "GB/s", "of limit", "speed-up", "peak")


def groups(run: Run) -> Iterator[tuple[str, list[Result]]]:
    titles = dict.fromkeys((result.suite, result.group) for result in run.results)
    for suite, group in titles:
        yield f"{suite}: {group}", [r for r in run.results if (r.suite, r.group) == (suite, group)]


def speedups(results: Sequence[Result]) -> list[float]:
    """Of the best backend, for the cases that have a peer."""
    found = (result.speedup(ours) for result in results for ours in result.with_role("ours")[:1])
    return [speedup for speedup in found if speedup is not None]


def summary(title: str, results: Sequence[Result]) -> list[str]:
    """A row under `SUMMARY_COLUMNS`."""
    ratios = speedups(results)
    figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
    return [title, str(len(ratios)), *(f"{figure:.2f}×" for figure in figures)]


def show(run: Run, every_contender: bool = False) -> None:
    print(printable(run.heading()))
    against = "eager PyTorch (a quick run leaves out torch.compile)" if run.quick else "its peers"
    print(f"A speed-up is against the fastest of {against}.")
    for title, results in groups(run):
        measured = [result for result in results if result.timings]
        if every_contender:
            print_table(title, _DETAILS, list(itertools.chain(*map(_rows, measured))), labels=2)
        else:
            print_table(title, COLUMNS, [line(result) for result in measured], labels=1)
        for result in results:
            if result.skipped:
                opening = result.name if result.failed else f"Skipped {result.name}:"
                print(printable(f"{opening} {result.skipped}."))
    rows = [summary(title, results) for title, results in groups(run) if speedups(results)]
    if rows:
        print_table("Summary", SUMMARY_COLUMNS, rows, labels=1)
    if any(result.spread > MOST_SPREAD for result in run.results):
        print(f"\n? marks a case whose spread is over {MOST_SPREAD:.0%}.")


def line(result: Result) -> list[str]:
    """The best backend against the fastest peer, under `COLUMNS`."""
    ours, peer = result.with_role("ours")[0], result.fastest_peer
    share = result.share_of_limit(ours)
    return [
        result.name,
        f"{seconds(ours.median)} ±{ours.spread:.0%}",
        seconds(ours.host) if ours.host else "",
        f"{seconds(peer.pace)} ({peer.name})" if peer else "",
        f"{result.speedup(ours):.2f}×{' ?' * (result.spread > MOST_SPREAD)}" if peer else "",
        f"{share:.0%}" if share else "",
        size(ours.peak_bytes) if ours.peak_bytes else "",
    ]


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
            f"±{timing.spread:.0%}" if timing.samples > 1 else "",
            seconds(timing.host) if timing.host else "",
            f"{result.moved_bytes / timing.median / 1e9:.1f}" if result.moved_bytes else "",
            f"{share:.0%}" if share and timing.role != "limit" else "",
            f"{speedup:.2f}x" if ours and speedup else "",
            "" if timing.peak_bytes is None else size(timing.peak_bytes),
        ]


def label(timing: Timing) -> str:
    return f"shapesafe {timing.name}" if timing.role == "ours" else timing.name


def seconds(value: float) -> str:
    unit, scale = ("s", 1) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("µs", 1e6)
    return f"{_three_digits(value * scale)} {unit}"


def size(count: int) -> str:
    unit, scale = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{_three_digits(count / scale)} {unit}"


def _three_digits(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
