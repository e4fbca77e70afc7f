"""Runs `shapesafe bench`: checks the arguments, runs the suites, and reports."""

import argparse
import dataclasses
import functools
import importlib
import importlib.util
import math
import os
import re
import time
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress

from ..._runtime.backends import resolve_device
from .. import machine
from . import report, stored
from .case import FAILED, MOST_SPREAD, Case, Result, Settings
from .harness import free_bytes

_MOST_TRIES = 3


def run(arguments: argparse.Namespace, suites: Sequence[str], seconds: float = math.inf) -> int:
    """Run the command, and return its exit status. No case begins after `seconds`."""
    if arguments.compare:
        given = [k for k, v in vars(arguments).items() if v and k not in ("command", "compare")]
        if given:
            raise ValueError(f"--compare reads two stored runs, and takes no {given[0]}.")
        report.show_changes(*(stored.load(Path(path)) for path in arguments.compare))
        return 0
    settings = _settings(arguments)
    # Whatever can be wrong with the outputs is found before the minutes of measuring.
    json_path = arguments.json and _result_path(arguments.json, settings.device)
    if arguments.plot:
        _check_plot(Path(arguments.plot))
        if json_path and json_path.resolve() == Path(arguments.plot).resolve():
            raise ValueError("--json and --plot name the same file. Give each its own.")
    # The device's own file gathers runs. A file that is named holds this run alone.
    gathers = json_path and json_path != Path(arguments.json) and json_path.is_file()
    earlier = stored.load(json_path) if gathers else None
    save = functools.partial(save_run, json_path, earlier)
    modules = {name: importlib.import_module(f"{__package__}.suites.{name}") for name in suites}
    cases = [(name, case) for name, module in modules.items() for case in module.cases(settings)]
    known = {r.key for r in earlier.results if r.timings and not r.earlier} if earlier else set()
    is_file = json_path and (json_path.is_file() or not json_path.exists())  # Not /dev/stdout.
    finished = measure(cases, settings, save if is_file else None, known, seconds)
    report.show(finished, arguments.all)
    if len(finished.results) < len(cases):
        print(f"{len(cases) - len(finished.results)} cases did not fit in the time. Run it again.")
    if json_path:
        save(finished)
        print(f"Stored in {json_path}")
    if arguments.plot:
        from . import plot

        plot.draw(finished, Path(arguments.plot))
    return int(any(result.failed for result in finished.results))


def save_run(path: Path, earlier: stored.Run | None, run: stored.Run) -> None:
    """Store a run, with those results of the `earlier` one that it has not measured."""
    stored.save(run.added_to(earlier) if earlier else run, path)


def measure(
    cases: Iterable[tuple[str, Case]],
    settings: Settings,
    save: Callable[[stored.Run], None] | None = None,
    known: Container[tuple[str, str, str]] = (),
    seconds: float = math.inf,
) -> stored.Run:
    """Measure each suite's cases: headline cases first, and those that are `known` last."""
    queue = list(enumerate(cases))
    queue.sort(key=lambda item: _urgency(item[1][0], item[1][1], known))
    results: dict[int, Result] = {}
    run, console = stored.Run.now(settings, []), Console(stderr=True)
    deadline = time.monotonic() + seconds
    # A thread that redraws the bar would disturb the timings, so it is drawn between cases.
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as progress:
        bar = progress.add_task("", total=len(queue))
        for done, (place, (suite, case)) in enumerate(queue):
            if time.monotonic() > deadline:
                break
            progress.update(bar, description=f"{suite}: {case.name}", completed=done, refresh=True)
            results[place] = _measure_steadily(suite, case, settings)
            run = dataclasses.replace(run, results=[results[i] for i in sorted(results)])
            if save:
                save(run)
    return run


def _urgency(suite: str, case: Case, known: Container[tuple[str, str, str]]) -> tuple[bool, bool]:
    return (suite, case.group, case.name) in known, not case.headline


def _measure_steadily(suite: str, case: Case, settings: Settings) -> Result:
    """Return the first steady try of a few, or else the steadiest. Speed plays no part."""
    tries = [_measure_case(suite, case, settings.device)]
    while tries[-1].spread > MOST_SPREAD and len(tries) < (1 if settings.quick else _MOST_TRIES):
        tries.append(_measure_case(suite, case, settings.device))
    return min(tries, key=lambda result: result.spread)


def _measure_case(suite: str, case: Case, device: torch.device) -> Result:
    moved = case.moved_bytes
    if device.type == "cuda" and moved < 4 * torch.cuda.get_device_properties(device).L2_cache_size:
        moved = 0  # Much of the output would still be in the L2, so a rate would flatter.
    heading = suite, case.group, case.name, moved
    if case.skipped:
        return Result(*heading, skipped=case.skipped)
    free = free_bytes(device)
    if free is not None and case.needed_bytes > free:
        needs = f"needs {case.needed_bytes / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free"
        return Result(*heading, skipped=needs)
    try:
        return Result(*heading, case.measure())
    except (torch.OutOfMemoryError, MemoryError):
        return Result(*heading, skipped="ran out of memory")
    except Exception as error:  # One case that is wrong, or cannot run, must not cost the others.
        return Result(*heading, skipped=f"{FAILED} {str(error).strip().partition(chr(10))[0]}")


def _settings(arguments: argparse.Namespace) -> Settings:
    shapes = tuple(arguments.shape or ())
    if arguments.dtype and not shapes:
        raise ValueError("--dtype is for your own shapes. Give --shape too.")
    if shapes and arguments.suite not in ("align", "masks"):
        raise ValueError("--shape needs a suite: bench align, or bench masks.")
    for shape in shapes:
        if arguments.suite == "masks" and len(shape) != 2:
            raise ValueError("For masks, --shape is BATCHxTOKENS, such as 16x512.")
        if arguments.suite == "align" and not (3 <= len(shape) <= 5 and min(shape[2:]) > 1):
            raise ValueError(
                "For align, --shape is a batch, channels and one to three sizes of 2 or more, "
                "such as 2x64x61x61."
            )
    return Settings(_device(arguments.device), arguments.quick, shapes, arguments.dtype or "fp32")


def _device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise ValueError(f"--device takes cpu, cuda or cuda:N, not {name!r}.")
    if name != "cpu" and int(name[5:] or 0) >= torch.cuda.device_count():
        raise ValueError(f"There is no {name}: torch sees {torch.cuda.device_count()} GPUs.")
    return resolve_device(name)


def _result_path(given: str, device: torch.device) -> Path:
    path = Path(given)
    if path.is_dir() or given.endswith(("/", os.sep)):
        path /= re.sub(r"[^a-z0-9]+", "-", machine.device_name(device).lower()).strip("-") + ".json"
    _check_writable(path)
    return path


def _check_plot(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib. Run: pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot writes .png, .svg or .pdf, not {path.name!r}.")
    _check_writable(path)


def _check_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"Cannot write {path}.")
