"""Shows what changed between two stored runs, beyond their noise."""

from collections.abc import Iterator

from ..._runtime.text import printable, some
from .case import Result, Timing
from .stored import Run
from .table import label, print_table, seconds, size

# Two runs of one build differ by about this much, even where each is steady in itself.
_LEAST_CHANGE = 1.10
# The host's time and the peak are stored with no spread, so more is asked of them.
_LEAST_BARE_CHANGE = 1.25
_LEAST_BYTES = 1 << 20

Entry = tuple[Result, Timing]


def show(old: Run, new: Run) -> None:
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
    """A row for each of the time, the host's time and the peak that has moved."""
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
