"""Writes the manual's tables, and its pictures, from the result files.

    python benchmarks/tables.py [--check]

A page marks a table's place with `<!-- KIND FILE: SUBJECT -->` and `<!-- end -->`.
"""

import argparse
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from shapesafe._cli.bench import plot, report, stored
from shapesafe._cli.bench.case import Result

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/benchmarks.md"]
# The README's rows: a title, a file if it is not the marked one, the groups, and any one peer.
HEADLINES = {
    "BERT and MiniLM with `skip_padding`, against the padded model": (
        "padding.json",
        "padding: inference",
        "padded",
    ),
    "The same, against a sorted batch in four parts": (
        "padding.json",
        "padding: inference",
    ),
    "A training step, against the padded model": ("padding.json", "padding: training"),
    "Segmentation nets with `fast_resize`, a training step": ("", "models: fast_resize"),
    "A U-Net with `cat`, eager and compiled": ("", "models: U-Net; models: compiled U-Net"),
    "`materialize`, first load in a new process": ("", "weights: no cast; weights: cast"),
    "`cat` or a mask, first call in a new process": ("", "align: first call; masks: first call"),
    "`cat`, with a new shape each call": ("", "align: new shapes"),
    "`cat`, compiled": ("", "align: compiled, static; align: compiled, dynamic"),
    "`cat` with linear resize, forward and backward": ("", "align: linear, forward and backward"),
    "Attention masks, in a loop": ("", "masks: per-query masks"),
}
PLACE = re.compile(r"(<!-- (\w+) (\S+): (.*?) -->\n).*?(<!-- end -->)", re.S)


def markdown(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    used = [i for i in range(len(columns)) if any(row[i] for row in rows)]
    lines = [columns, ["---"] * len(columns), *rows]
    return "".join(f"| {' | '.join(line[i] for i in used)} |\n" for line in lines)


def chosen(run: stored.Run, subject: str) -> list[tuple[str, list[Result]]]:
    groups = dict(report.groups(run))
    return [(title, groups[title]) for title in subject.split("; ")]


def summary(run: stored.Run, subject: str) -> str:
    """Return a table with one row for each group."""
    return markdown(
        report.SUMMARY_COLUMNS, [report.summary(*group) for group in chosen(run, subject)]
    )


def cases(run: stored.Run, subject: str) -> str:
    """Return a table of cases: the best backend, the fastest peer, and what stands aside."""
    rows = []
    for result in (result for _, results in chosen(run, subject) for result in results):
        asides = [f"{t.name}: {report.seconds(t.median)}" for t in result.with_role("aside")]
        rows.append([*report.line(result), "; ".join(asides)])
    return markdown([*report.COLUMNS, "Apart"], rows)


def against(run: stored.Run, subject: str) -> str:
    """Return a table of cases, with every other contender's time over ours."""
    rows = []
    for result in (result for _, results in chosen(run, subject) for result in results):
        ours, *others = result.timings
        row = {"Case": result.name, ours.name: f"{report.seconds(ours.median)} ±{ours.spread:.0%}"}
        for other in others:
            row[other.name] = f"{report.seconds(other.median)} ({other.median / ours.median:.2f}×)"
        row["Peak"] = " against ".join(
            report.size(t.peak_bytes) for t in result.timings if t.peak_bytes
        )
        rows.append(row)
    return markdown(list(rows[0]), [list(row.values()) for row in rows])


def headline_groups(run: stored.Run) -> Iterator[tuple[str, list[Result]]]:
    for title, (name, groups, *peers) in HEADLINES.items():
        found = chosen(load(name) if name else run, groups)
        yield title, [against_only(peers, result) for _, results in found for result in results]


def against_only(peers: Sequence[str], result: Result) -> Result:
    kept = [t for t in result.timings if t.role != "peer" or not peers or t.name in peers]
    return dataclasses.replace(result, timings=kept)


def headlines(run: stored.Run, subject: str) -> str:
    """Return the summary of the groups in `HEADLINES`, under their plain titles."""
    rows = [report.summary(*group) for group in headline_groups(run)]
    return markdown([subject, *report.SUMMARY_COLUMNS[1:]], rows)


def draw_headlines(run: stored.Run) -> None:
    rows = [(title.replace("`", ""), report.speedups(x)) for title, x in headline_groups(run)]
    plot.draw_rows(rows, f"shapesafe on {run.heading()}", ROOT / "docs/headlines.png")


def load(name: str) -> stored.Run:
    return stored.load(ROOT / "benchmarks/results" / name)


def machine(run: stored.Run, subject: str) -> str:
    return f"{subject} {run.heading()}, {run.machine['simd']}, on {run.date[:10]}.\n"


def fill(place: re.Match) -> str:
    opening, kind, name, subject, closing = place.groups()
    write = {f.__name__: f for f in (summary, cases, against, headlines, machine)}[kind]
    return opening + write(load(name), subject) + closing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="fail if a table is out of date")
    check = parser.parse_args().check
    for page in PAGES:
        old = page.read_text("utf-8")
        new, count = PLACE.subn(fill, old)
        if not count or (check and new != old):
            raise SystemExit(f"{page.name} is out of date. Run: python benchmarks/tables.py")
        if new != old:
            page.write_text(new, "utf-8")
    if not check:
        run = load("intel-r-xeon-r-processor-2-60ghz.json")
        draw_headlines(run)
        plot.draw(run, ROOT / "docs/speedups.png")


if __name__ == "__main__":
    main()
