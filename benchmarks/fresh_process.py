"""How much of a large join's speed-up is huge pages: first calls, each in a new process.

    python benchmarks/fresh_process.py [--quick] [--json FILE]

The time of a large output is mostly page faults. shapesafe asks for huge pages itself, and torch
does with THP_MEM_ALLOC_ENABLE=1. Both are read once a process, so each setting needs its own.
"""

import argparse
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

import shapesafe
from shapesafe._cli.bench import command, stored, table
from shapesafe._cli.bench.case import Case, Settings, Timing
from shapesafe._cli.bench.suites.align import DTYPES, FIXES, JOINS, by_hand

LARGE = [join for join in JOINS if join.output_bytes() > 64e6 and not join.channels_last][:2]
CONTENDERS = [
    ("cpu", "ours", {}),
    ("cpu, no advice", "ours", {"SHAPESAFE_HUGE_PAGES": "0"}),
    ("eager", "peer", {}),
    ("eager, THP_MEM_ALLOC_ENABLE=1", "peer", {"THP_MEM_ALLOC_ENABLE": "1"}),
]
ROUNDS = 9


def time_first_call(index: int, role: str) -> float:
    join = LARGE[index]
    up, skip = (torch.ones(s, dtype=DTYPES[join.dtype]) for s in (join.up_shape(), join.shape))
    start = time.perf_counter()
    if role == "ours":
        result = shapesafe.cat([up, skip], 1, like=skip, **FIXES[join.fix])
    else:
        result = by_hand(join.fix)(up, skip)
    seconds = time.perf_counter() - start
    if not torch.equal(result, by_hand(join.fix)(up, skip)):
        raise SystemExit("wrong result")
    return seconds


def measure(index: int, rounds: int) -> list[Timing]:
    samples: dict[str, list[float]] = {name: [] for name, _, _ in CONTENDERS}
    for _ in range(rounds):
        for name, role, variables in CONTENDERS:
            child = [sys.executable, __file__, "--child", str(index), role]
            samples[name].append(float(subprocess.check_output(child, env=os.environ | variables)))
    return [Timing.of(name, role, samples[name]) for name, role, _ in CONTENDERS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one round of one case")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return print(time_first_call(int(arguments.child[0]), arguments.child[1]))
    joins, rounds = (LARGE[:1], 1) if arguments.quick else (LARGE, ROUNDS)
    cases = [
        ("align", Case(join.name(), "first call", 0, functools.partial(measure, index, rounds)))
        for index, join in enumerate(joins)
    ]
    run = command.measure(cases, Settings(torch.device("cpu"), arguments.quick))
    table.show(run)
    if arguments.json:
        stored.save(run, arguments.json)


if __name__ == "__main__":
    main()
