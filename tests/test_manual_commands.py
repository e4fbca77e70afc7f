"""Every shell line in the manual runs, cut short where it would take minutes."""

import dataclasses
import itertools
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shapesafe._cli.bench import command, stored
from shapesafe._cli.main import main
from tests.support.host_build import ROOT, run, tool_environment
from tests.support.manual import PAGES, blocks
from tests.weights.sharded_ranks import RUNS_ON_CPU

pytestmark = pytest.mark.slow
LINES = {
    shlex.join(words): None
    for page in PAGES
    for block in blocks(page, "sh")
    for line in block.splitlines()
    if (words := shlex.split(line, comments=True))
}

# What shortens each script, and what it must then print.
SCRIPTS = {
    "examples/demo.py": (
        "--seconds 1",
        r"(?s)Sizes of tensors must match.*Fix: .*patch.*on its (cpu|cuda) backend"
        r".*chelsea, 300x451.*Saved"
        r".*PER +Marta Keller.*Cannot copy out of meta.*Summary.*skip_padding.*materialize",
    ),
    "examples/any_size.py": ("", r"(?s)rounded.*any_size\(model.*300, 451.*Saved"),
    "benchmarks/tables.py": ("--check", ""),
}

# One short case of each suite outside the wheel, and its group.
SUITES = {
    "padding": ("MiniLM.*, 2x12$", "nothing to skip"),
    "batch_invariant": ("BiLSTM.*short", "lengths repeat"),
    "sizes": ("collate", "collate"),
    "compilers": ("^$", "speed-up"),  # A case takes two builds: see test_other_compilers.py.
    "run": ("empty", "a script that succeeds"),
}


def marked(line):
    marks = {"pip ": pytest.mark.install, "benchmarks padding": pytest.mark.hub}
    marks |= dict.fromkeys(["examples/any_size", "make demo", "make bench"], pytest.mark.hub)
    return pytest.param(line, marks=[mark for word, mark in marks.items() if word in line])


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("benchmarks/results", "docs"):
        Path(folder).mkdir(parents=True)
    for name in ("old.json", "new.json"):
        shutil.copy(ROOT / "tests/stored/bench_format_1.json", name)


@pytest.fixture(autouse=True)
def one_quick_case_a_suite(monkeypatch):
    settings, measure = command._settings, command.measure

    def quick(arguments):
        return dataclasses.replace(settings(arguments), quick=True)

    monkeypatch.setattr(command, "_settings", quick)
    monkeypatch.setattr(
        command, "measure", lambda cases, *rest: measure(dict(cases[::-1]).items(), *rest)
    )


@pytest.mark.parametrize("line", [marked(line) for line in LINES])
def test_it_runs(line):
    program, *arguments = shlex.split(line)
    RUNNERS[program](arguments)
    for option, value in itertools.pairwise(arguments):
        if option == "--plot":
            assert Path(value).read_bytes().startswith(b"\x89PNG")
        if option == "--json":
            results = stored.load(Path(value)).results
            assert results and all(result.timings for result in results)


def test_with_no_network_the_demo_runs_the_rest_and_says_what_it_left_out(tmp_path):
    env = tool_environment(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path), COLUMNS="80")
    printed = run([sys.executable, ROOT / "examples/demo.py", "--seconds=1"], env=env, cwd=tmp_path)
    summary = printed[printed.index("Summary") : printed.index("bench --quick")]
    assert re.search(r"(?s)shapesafe.cat.*Left out: dslim/bert-base-NER.*materialize", summary)
    assert len(summary.splitlines()) <= 27


def shapesafe(arguments):
    if arguments[0] == "run":
        command = [sys.executable, "-m", "shapesafe", *arguments]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert done.stderr.endswith(blocks(ROOT / "docs/explain.md", "text")[0])
        return
    with pytest.raises(SystemExit, match=r"^0$"):
        raise SystemExit(main(arguments))


def python(arguments):
    if arguments[:2] == ["-m", "shapesafe"]:
        return shapesafe(arguments[2:])
    if arguments[:2] == ["-m", "benchmarks"]:
        pattern, group = SUITES[arguments[2]]
        assert group in run([sys.executable, *arguments[:3], pattern, "--quick"])
        return
    shorter, expected = SCRIPTS[arguments[0]]
    script = [sys.executable, ROOT / arguments[0], *arguments[1:], *shorter.split()]
    assert re.search(expected, run(script, cwd=Path.cwd()))


def make(arguments):
    """Runs the target's own steps. Its set-up is done, or these tests would not be running."""
    if arguments == ["bench-gpu"] and not torch.cuda.is_available():
        with pytest.raises(AssertionError, match="This needs a GPU"):
            run(["make", *arguments, f"GPU_PYTHON={sys.executable}"])
        return
    recipe = run(["make", "--dry-run", *arguments], env=tool_environment(MAKEFLAGS=""))
    steps = re.findall(r"python3? ((?:-m (?!pip|venv)|examples/|benchmarks/).*)", recipe)
    assert steps
    for step in map(shlex.split, steps):
        if step[:2] == ["-m", "pytest"]:
            one_test = "tests/test_public_api.py"
            assert " passed" in run([sys.executable, *step, "-n0", one_test])
        else:
            python(step)


def pip(arguments):
    clone, site = Path.cwd() / "clone", Path.cwd() / "site"
    run(["git", "clone", "--quiet", ROOT, clone])
    run([sys.executable, "-m", "pip", *arguments, "--no-deps", "--target", site], cwd=clone)
    assert list(site.glob("shapesafe/_C.*"))


def torchrun(arguments):
    if sys.platform != "linux" or not RUNS_ON_CPU:
        pytest.skip("the example reads /proc, and runs a sharded model on the CPU")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", f"--master-port={port}"]
    printed = run([*launch, *arguments], env=tool_environment(GLOO_SOCKET_IFNAME="lo"))
    ranks = re.findall(r"rank \d: read 32 of 64 MiB.* loss (\S+) -> (\S+)", printed)
    assert len(ranks) == 2, printed
    assert all(float(after) < float(before) for before, after in ranks)


RUNNERS = {runner.__name__: runner for runner in (shapesafe, python, make, pip, torchrun)}
