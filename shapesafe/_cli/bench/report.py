"""Prints a run as a table for each group of cases, or what changed between two runs."""

import itertools
import statistics
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..._runtime.text import printable, some
from .case import MOST_SPREAD, Result, Timing
from .stored import Run

COLUMNS = ("Case", "shapesafe", "Host", "Fastest peer", "Speed-up", "Of limit", "Peak")
SUMMARY_COLUMNS = ("Cases", "Count", "Geometric mean", "Worst", "Best")
_DETAILS = ("case", "contender", "median", "spread", "host", "GB/s", "of limit", "speed-up", "peak")

# Two runs of one build differ by about this much, even where each is steady in itself.
_LEAST_CHANGE = 1.10
# The host's time and the peak are stored with no spread, so more is asked of them.
_LEAST_BARE_CHANGE = 1.25
_LEAST_BYTES = 1 << 20

Entry = tuple[Result, Timing]


def groups(run: Run) -> Iterator[tuple[str, list[Result]]]:
    titles = dict.fromkeys((result.suite, result.group) for result in run.results)
    for suite, group in titles:
        yield f"{suite}: {group}", [r for r in run.results if (r.suite, r.group) == (suite, group)]


def speedups(results: Sequence[Result]) -> list[float]:
    """Return the best backend's speed-up in each case that has a peer."""
    found = (result.speedup(ours) for result in results for ours in result.with_role("ours")[:1])
    return [speedup for speedup in found if speedup is not None]


def summary(title: str, results: Sequence[Result]) -> list[str]:
    """Return a row for `SUMMARY_COLUMNS`."""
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
    """Return a row for `COLUMNS`: the best backend against the fastest peer."""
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
    """Print the columns that are not empty, as plain text. The first `labels` are words."""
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


def show_changes(old: Run, new: Run) -> None:
    for word, run in (("Old", old), ("New", new)):
        print(printable(f"{word}: {run.heading()}, {run.date}"))
    before, after = ({**run.machine, **run.versions} for run in (old, new))
    for key in sorted({*before, *after}):
        if before.get(key) != after.get(key):
            print(printable(f"The runs differ in {key}: {before.get(key)} and {after.get(key)}."))
    if old.quick != new.quick:
        print("A quick run has fewer peers, so the speed-ups of these two do not compare.")
    olds, news = _by_contender(old), _by_contender(new)
    changes = {key: list(_changes(olds[key], news[key])) for key in news if key in olds}
    rows = [[*key, *cells] for key, found in changes.items() for cells in found]
    if rows:
        print_table("Changes", ("case", "contender", "old", "new", "change", "speed-up"), rows, 2)
    print(f"\n{sum(map(bool, changes.values()))} of {len(changes)} timings changed beyond noise.")
    for word, own in (("old", olds), ("new", news)):
        if alone := [key for key in own if key not in changes]:
            cases = list(dict.fromkeys(case for case, _ in alone))
            print(f"{len(alone)} are only in the {word} run, of {some(cases, 3)}.")
    for result in new.results:
        if result.skipped:
            print(printable(f"Not measured in the new run: {_title(result)}: {result.skipped}."))


def _title(result: Result) -> str:
    return f"{result.suite}: {result.group}: {result.name}"


def _by_contender(run: Run) -> dict[tuple[str, str], Entry]:
    return {
        (_title(result), label(timing)): (result, timing)
        for result in run.results
        for timing in result.timings
    }


def _changes(old: Entry, new: Entry) -> Iterator[list[str]]:
    """Yield a row for each of the time, the host's time and the peak, if it has moved."""
    a, b = old[1], new[1]
    ratios = [result.speedup(t) if t.role == "ours" else None for result, t in (old, new)]
    speedup = " to ".join(f"{ratio:.2f}x" for ratio in ratios) if all(ratios) else ""
    if (a.high < b.low or b.high < a.low) and _factor(a.median, b.median) > _LEAST_CHANGE:
        yield [seconds(a.median), seconds(b.median), _pace(a.median, b.median), speedup]
    if a.host and b.host and _factor(a.host, b.host) > _LEAST_BARE_CHANGE:
        yield [seconds(a.host), seconds(b.host), f"host {_pace(a.host, b.host)}", speedup]
    if a.peak_bytes and b.peak_bytes and abs(a.peak_bytes - b.peak_bytes) > _LEAST_BYTES:
        factor = _factor(a.peak_bytes, b.peak_bytes)
        if factor > _LEAST_BARE_CHANGE:
            way = "larger" if b.peak_bytes > a.peak_bytes else "smaller"
            yield [size(a.peak_bytes), size(b.peak_bytes), f"peak {factor:.2f}x {way}", ""]


def _factor(a: float, b: float) -> float:
    return max(a, b) / min(a, b)


def _pace(before: float, after: float) -> str:
    return f"{_factor(before, after):.2f}x {'slower' if after > before else 'faster'}"
