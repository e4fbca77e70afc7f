"""Draws a run: each case's speed-up as a dot, in one row for each group."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from .report import groups, speedups
from .stored import Run

_FASTER, _SLOWER, _INK = "#2a78b8", "#d1603d", "#222222"


def draw(run: Run, path: Path) -> None:
    rows = [(title, ratios) for title, results in groups(run) if (ratios := speedups(results))]
    if not rows:
        raise ValueError("There is nothing to plot: no case was measured against a peer.")
    draw_rows(rows, f"shapesafe on {run.heading()}", path)


def draw_rows(rows: list[tuple[str, list[float]]], heading: str, path: Path) -> None:
    figure = Figure(figsize=(9, 1.3 + 0.4 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, (_, ratios) in enumerate(rows):
        colours = [_FASTER if ratio >= 1 else _SLOWER for ratio in ratios]
        axes.scatter(ratios, [y] * len(ratios), c=colours, s=36, alpha=0.6, linewidths=0, zorder=3)
        mean = statistics.geometric_mean(ratios)
        axes.plot([mean, mean], [y - 0.3, y + 0.3], color=_INK, linewidth=2, zorder=4)
        axes.text(1.01, y, f"{mean:.2f}x", transform=axes.get_yaxis_transform(), va="center")
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.set_yticks(range(len(rows)), [title for title, _ in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(length=0)
    axes.grid(color="#e6e6e6")
    axes.spines[:].set_visible(False)
    figure.supxlabel(
        "Speed-up over the peer. A dot is a case; a bar, the geometric mean.", size="medium"
    )
    figure.suptitle(heading)
    figure.savefig(path, dpi=120)
