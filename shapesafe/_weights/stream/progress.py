"""The progress bar of a long load."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

# A load that ends sooner than this shows no bar, and never imports rich.
PATIENCE_SECONDS = 1.0
_REDRAW_SECONDS = 0.1


@contextmanager
def progress_bar(sizes: Iterable[int], wanted: bool | None) -> Iterator[Callable[[int], None]]:
    """Yields `advance(nbytes)`. With `wanted=None`, only a long load on a terminal shows a bar."""
    if wanted is None and not (hasattr(sys.stderr, "isatty") and sys.stderr.isatty()):
        wanted = False
    total = 0 if wanted is False else sum(sizes)
    bar: Any = None
    done = 0
    next_draw = monotonic() + (0 if wanted else PATIENCE_SECONDS)

    def advance(nbytes: int) -> None:
        nonlocal bar, done, next_draw
        done = min(done + nbytes, total)
        if not total or (monotonic() < next_draw and (bar is None or done < total)):
            return
        if bar is None:
            bar = _make_bar(total, transient=not wanted)
            bar.start()
        bar.update(bar.task_ids[0], completed=done, refresh=True)
        next_draw = monotonic() + _REDRAW_SECONDS

    try:
        advance(0)
        yield advance
    finally:
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)
            bar.stop()


def _make_bar(total: int, transient: bool) -> Any:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        "Loading weights",
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(file=sys.stderr),
        transient=transient,
        # Drawn between batches by the loading thread: no thread of its own, no stream replaced.
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("", total=total)
    return bar
