"""`shapesafe bench` on a GPU that is rented by the minute. It takes the same arguments.

    python benchmarks/gpu.py [SUITE] [--quick]

The headline cases come first, and each case is saved as it ends. No case begins after seven
minutes. Run it again for the cases that the card's file still lacks.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))  # A rented machine has the checkout, but no install.

from shapesafe._cli.bench import command  # noqa: E402
from shapesafe._cli.main import SUITES, make_parser  # noqa: E402

SECONDS = 7 * 60


def main() -> int:
    defaults = ["bench", "--device", "cuda", "--json", f"{ROOT / 'benchmarks/results'}/"]
    arguments = make_parser().parse_args([*defaults, *sys.argv[1:]])
    return command.run(arguments, [arguments.suite] if arguments.suite else SUITES, SECONDS)


if __name__ == "__main__":
    raise SystemExit(main())
