"""Writes the manual's tables from the result files.

    python benchmarks/tables.py [--check]

A page marks a table's place with `<!-- KIND FILE: SUBJECT -->` and `<!-- end -->`.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from shapesafe._cli.bench import stored, table
from shapesafe._cli.bench.case import Result

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/benchmarks.md"]
PLACE = re.compile(r"(<!-- (\w+) (\S+): (.*?) -->\n).*?(<!-- end -->)", re.S)


def markdown(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    used = [i for i in range(len(columns)) if any(row[i] for row in rows)]
    lines = [columns, ["---"] * len(columns), *rows]
    return "".join(f"| {' | '.join(line[i] for i in used)} |\n" for line in lines)


def chosen(run: stored.Run, subject: str) -> list[tuple[str, list[Result]]]:
    groups = dict(table.groups(run))
    return [(title, groups[title]) for title in subject.split("; ")]


def summary(run: stored.Run, subject: str) -> str:
    """One row for each group."""
    return markdown(
        table.SUMMARY_COLUMNS, [table.summary(*group) for group in chosen(run, subject)]
    )


def cases(run: stored.Run, subject: str) -> str:
    """One row for each case: the best backend, the fastest peer, and what stands aside."""
    rows = []
    for result in (result for _, results in chosen(run, subject) for result in results):
        asides = [f"{t.name}: {table.seconds(t.median)}" for t in result.with_role("aside")]
        rows.append([*table.line(result), "; ".join(asides)])
    return markdown([*table.COLUMNS, "Apart"], rows)


def contenders(run: stored.Run, subject: str) -> str:
    """One row for each case, and one column for each contender."""
    results = [result for _, results in chosen(run, subject) for result in results]
    times = [{table.label(t): table.seconds(t.median) for t in r.timings} for r in results]
    names = list(dict.fromkeys(name for row in times for name in row))
    rows = [[r.name, *(t.get(n, "") for n in names)] for r, t in zip(results, times, strict=True)]
    return markdown(["Case", *names], rows)


def machine(run: stored.Run, subject: str) -> str:
    return f"{subject} {run.heading()}, {run.machine['simd']}, on {run.date[:10]}.\n"


def fill(place: re.Match) -> str:
    opening, kind, name, subject, closing = place.groups()
    write = {"summary": summary, "cases": cases, "contenders": contenders, "machine": machine}[kind]
    return opening + write(stored.load(ROOT / "benchmarks/results" / name), subject) + closing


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


if __name__ == "__main__":
    main()
