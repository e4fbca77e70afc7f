"""Counts the sm_90 instructions that the GPU kernels execute for each 16 bytes that they write.

    python benchmarks/instructions.py [KERNEL ...] [--backend cuda|triton] [--quick]

It needs nvcc and Triton, but no GPU. The exit status is 1 if a count is over its budget. Some of
resize's and span's are, so the tests hold only the quick cases. To count another kernel, add it to
KERNELS.

A kernel that only moves data should wait for memory, and not for arithmetic. So its budget is what
an H100 can issue in the time that it takes to move the kernel's bytes. These are counts, and not
timings: they ignore latency, caches and occupancy.

It makes the real call on CPU tensors, catches each launch, and executes the machine code in NumPy
(tests/support/sass.py). It runs one block from each of 64 stretches of the grid, and scales the
count. Every instruction that a warp issues counts 32 times, so a warp that diverges pays for both
paths. Each byte that those blocks write must equal the reference's, which tests the code too.

The rows are the benchmark's cases. `fit` is the operand that changes, alone. `cat` averages that
with the cheaper copy of the skip, and `gradient` is that operand's part of the backward.

Two kinds of call cost far more than these rows. A fold needs an unchanged axis of 16, or aligned
channels-last, to share its work between outputs. An operand's stores are 16 bytes wide only if its
part of the output starts and ends on 16 bytes.
"""

import argparse
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from torch import Tensor

import shapesafe
from shapesafe._cli.bench.suites.align import JOINS, LINEAR, Join
from tests.support.emulation import measure

Call = Callable[[], Tensor]

# What an H100 can issue in the time that it takes to read 16 bytes and write them.
COPY_BUDGET = 350


class Case(NamedTuple):
    row: str
    column: str
    budget: float
    prepare: Callable[[], Call]  # Makes the same inputs each time, and gives the call to count.
    is_quick: bool = False
    tolerance: float = 0


def align_cases() -> Iterator[Case]:
    # The dearest of each path, in few compilations.
    quick = {"crop 8x512x7x7 fp16", "replicate 8x1024x7x7 bf16", "nearest 2x320x45x75 fp16"}
    quick |= {"replicate 2x64x75x113 bf16 channels-last"}
    for join in JOINS:
        for call in "cat", "fit", "gradient", "add":
            if (join.fix, call) != ("zeros", "gradient"):  # That is a view.
                budget = COPY_BUDGET * (1.5 if call == "add" else 1)
                is_quick = join.name() in quick and call != "add"
                yield Case(join.name(), call, budget, partial(_align_call, join, call), is_quick)


def _align_call(join: Join, call: str) -> Call:
    torch.manual_seed(0)
    up, *_, skip = (join.make(shape, torch.device("cpu")) for shape in join.input_shapes())
    options = {"like": skip, "dims": tuple(range(2, skip.dim())), **join.options()}
    if call == "gradient":
        out = shapesafe.cat([up.requires_grad_(), skip], 1, **options)
        gradient = join.make(out.shape, out.device)
        return lambda: torch.autograd.grad(out, up, gradient)[0]
    return {
        "cat": lambda: shapesafe.cat([up, skip], 1, **options),
        "fit": lambda: shapesafe.fit(up, **options),
        "add": lambda: shapesafe.add(up, skip, **options),
    }[call]


def resize_cases() -> Iterator[Case]:
    """Return a case for the first operand that each join resizes, budgeted by its bytes."""
    quick = {(LINEAR[6], "gradient"), (LINEAR[9], "cat")}  # Planes and chunks.
    for join in LINEAR:
        source, *_, skip = map(math.prod, join.input_shapes())
        for call, written in {"cat": 2 * skip, "fit": skip, "gradient": source}.items():
            moved = source + skip + 2 * skip * (call == "cat")
            prepare = partial(_align_call, join, call)
            budget = COPY_BUDGET * moved / (2 * written)
            yield Case(join.name(), call, budget, prepare, (join, call) in quick, tolerance=0.02)


def span_cases() -> Iterator[Case]:
    lengths, documents = [1000, 700, 333, 5], [[300, 500, 100], [1000, 0, 0]] * 2
    for keys in 1024, 1001:
        for name, mask in {
            "causal": shapesafe.attention_mask(lengths, keys, causal=True),
            "documents": shapesafe.document_mask(documents, keys, causal=True),
        }.items():
            yield Case(f"{name}, {keys} keys", "bool", COPY_BUDGET / 2, lambda x=mask: x.sdpa)


KERNELS = {"align": align_cases, "resize": resize_cases, "span": span_cases}


def report(kernel: str, backends: Sequence[str], quick: bool = False) -> bool:
    """Print a kernel's table, and return True if every count is within its budget."""
    rows: dict[str, dict[str, str]] = {}
    for case in KERNELS[kernel]():
        for backend in backends if case.is_quick or not quick else ():
            count = measure(backend, case.prepare, 8 if quick else 64, case.tolerance)
            cell = f"{count:.0f}{' (over)' * (count > case.budget)}"
            rows.setdefault(case.row, {})[f"{case.column}, {backend}"] = cell
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    lines = [[kernel, *columns], ["---"] * (1 + len(columns))]
    lines += [[row, *(cells.get(column, "") for column in columns)] for row, cells in rows.items()]
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n", end="\n\n")
    return not any("over" in cell for cells in rows.values() for cell in cells.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kernels", nargs="*", default=list(KERNELS), help=", ".join(KERNELS))
    parser.add_argument("--backend", choices=["cuda", "triton"])
    parser.add_argument("--quick", action="store_true", help="the cases that the tests hold")
    given = parser.parse_args()
    if unknown := set(given.kernels) - set(KERNELS):
        parser.error(f"there is no kernel {min(unknown)!r}. Choose from {', '.join(KERNELS)}")
    backends = [given.backend] if given.backend else ["cuda", "triton"]
    within = [report(kernel, backends, given.quick) for kernel in given.kernels]
    return int(not all(within))


if __name__ == "__main__":
    raise SystemExit(main())
