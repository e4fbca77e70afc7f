"""Shows what changed between two stored runs, beyond their noise."""

from ..._weights.checkpoint.text import printable
from .case import Result, Timing
from .stored import Run
from .table import heading, label, print_table, seconds

# Two runs of one build differ by about this much, even where each is steady in itself.
_LEAST_CHANGE = 0.10


def _by_contender(run: Run) -> dict[tuple[str, str], tuple[Result, Timing]]:
    return {
        (f"{result.suite}: {result.group}: {result.name}", label(timing)): (result, timing)
        for result in run.results
        for timing in result.timings
    }


def changed(old: Timing, new: Timing) -> bool:
    """Whether the quartile ranges are apart, and the medians too."""
    ratio = max(old.median, new.median) / min(old.median, new.median)
    return (old.high < new.low or new.high < old.low) and ratio > 1 + _LEAST_CHANGE


def show(old: Run, new: Run) -> None:
    for word, run in (("Old", old), ("New", new)):
        print(printable(f"{word}: {heading(run)}, {run.date}"))
    before, after = ({**run.machine, **run.versions} for run in (old, new))
    for key in sorted({*before, *after}):
        if before.get(key) != after.get(key):
            print(printable(f"The runs differ in {key}: {before.get(key)} and {after.get(key)}."))
    olds, news = _by_contender(old), _by_contender(new)
    shared = [key for key in news if key in olds]
    rows = [
        [*key, *_cells(olds[key], news[key])]
        for key in shared
        if changed(olds[key][1], news[key][1])
    ]
    if rows:
        print_table("Changes", ("case", "contender", "old", "new", "change", "speed-up"), rows, 2)
    print(f"\n{len(rows)} of {len(shared)} timings changed beyond noise.")
    for word, own in (("old", olds), ("new", news)):
        if len(own) > len(shared):
            print(f"{len(own) - len(shared)} are only in the {word} run.")


def _cells(old: tuple[Result, Timing], new: tuple[Result, Timing]) -> list[str]:
    before, after = old[1].median, new[1].median
    change = f"{after / before:.2f}x slower" if after > before else f"{before / after:.2f}x faster"
    ratios = [
        result.speedup(timing) if timing.role == "ours" else None for result, timing in (old, new)
    ]
    speedup = " to ".join(f"{ratio:.2f}x" for ratio in ratios) if all(ratios) else ""
    return [seconds(before), seconds(after), change, speedup]
