"""Parses the command line, and turns bad input into one line and a non-zero exit."""

import argparse
import io
import math
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from .._runtime.text import printable

SUITES = ("align", "masks", "weights", "models")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {_one_line(message)} (see {self.prog} --help)\n")


def _shape(text: str) -> tuple[int, ...]:
    parts = text.lower().replace(",", "x").split("x")
    if not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 2x64x61x61")
    shape = tuple(map(int, parts))
    if math.prod(shape) > 1 << 40 or (len(shape) == 2 and shape[0] * shape[1] ** 2 > 1 << 50):
        raise argparse.ArgumentTypeError("that shape is larger than any memory")
    return shape


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="shapesafe",
        description="Explain a crash, measure or check shapesafe, or read a checkpoint.",
    )
    parser.add_argument("--version", action="version", version=f"shapesafe {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="run a script, and say why it crashed")
    bench = commands.add_parser("bench", help="time the kernels against PyTorch")
    bench.add_argument("suite", nargs="?", choices=SUITES, help="by default, all of them")
    bench.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N; by default the best")
    bench.add_argument("--quick", action="store_true", help="a few cases, without torch.compile")
    bench.add_argument("--all", action="store_true", help="show every backend and every peer")
    bench.add_argument(
        "--json", metavar="FILE", help="store the run; given a folder, add to the device's file"
    )
    bench.add_argument("--plot", metavar="FILE", help="draw the speed-ups (needs matplotlib)")
    bench.add_argument("--compare", nargs=2, metavar=("OLD", "NEW"), help="compare two stored runs")
    bench.add_argument(
        "--shape",
        type=_shape,
        action="append",
        help="time your own: the skip's shape for align, BATCHxTOKENS for masks; may be repeated",
    )
    bench.add_argument(
        "--dtype", choices=("fp32", "fp16", "bf16"), help="for --shape; by default fp32"
    )
    commands.add_parser("doctor", help="list the versions and backends, and check each kernel")
    inspect = commands.add_parser("inspect", help="describe a checkpoint from its headers")
    inspect.add_argument("checkpoint", metavar="CHECKPOINT")
    return parser


def _dispatch(arguments: argparse.Namespace) -> int:
    if arguments.command == "bench":
        from .bench import command

        return command.run(arguments, [arguments.suite] if arguments.suite else SUITES)
    if arguments.command == "doctor":
        from . import doctor

        return doctor.run()
    from . import inspect

    return inspect.run(arguments.checkpoint)


def _one_line(message: str) -> str:
    return printable(" ".join(message.split()), limit=2000)


def main(argv: Sequence[str] | None = None) -> int:
    """Run any command but `run`, which `_shapesafe_run` carries out before it imports this."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = make_parser().parse_args(argv)
    try:
        return _dispatch(arguments)
    except BrokenPipeError:  # The reader, such as head, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, RuntimeError, ValueError) as error:
        print(f"shapesafe: {_one_line(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
