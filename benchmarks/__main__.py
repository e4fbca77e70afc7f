"""Runs a benchmark that needs other libraries or a download, and so is not in the wheel.

    python -m benchmarks SUITE [PATTERN] [--device DEVICE] [--json FILE]

Each suite is a module of this folder, with `cases(settings)`.
"""

import argparse
import importlib
import re
from functools import partial
from pathlib import Path

from shapesafe._cli.bench import command, report, stored
from shapesafe._cli.bench.case import Settings
from shapesafe._runtime.backends import resolve_device

SUITES = ("batch_invariant", "compilers", "padding", "run", "sizes")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("pattern", nargs="?", default="", help="of the cases' groups and names")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="a few cases, and few rounds")
    parser.add_argument("--json", type=Path, help="add the results to this file")
    arguments = parser.parse_args()
    settings, path = Settings(resolve_device(arguments.device), arguments.quick), arguments.json
    cases = importlib.import_module(f"benchmarks.{arguments.suite}").cases(settings)
    chosen = [c for c in cases if re.search(arguments.pattern, f"{c.group}: {c.name}")]
    earlier = stored.load(path) if path and path.exists() else None
    save = partial(command.save_run, path, earlier) if path else None
    run = command.measure([(arguments.suite, case) for case in chosen], settings, save)
    report.show(run, every_contender=True)
    return int(any(result.failed for result in run.results))


if __name__ == "__main__":
    raise SystemExit(main())
