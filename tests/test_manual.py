"""Every example in the docstrings and in the manual runs."""

import doctest
import importlib
import re
import shlex
import sys

import pytest
import torch

import shapesafe
from shapesafe._cli.main import _parser
from tests.support.host_build import ROOT, run

pytestmark = pytest.mark.filterwarnings("ignore:shapesafe mended")

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_EXAMPLES = [
    path for path in sorted(ROOT.glob("shapesafe/**/*.py")) if ">>>" in path.read_text()
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: str(path.relative_to(ROOT)))
def test_docstring_examples(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    names = {**vars(shapesafe), **vars(module), "torch": torch, "shapesafe": shapesafe}
    # Public classes name `shapesafe` as their module, so doctest would pass them over.
    owners = [
        module,
        *(x for x in vars(module).values() if getattr(x, "__module__", "") == "shapesafe"),
    ]
    runner = doctest.DocTestRunner()
    for owner in owners:
        for test in doctest.DocTestFinder().find(
            owner, module=owner is module and module, globs=names
        ):
            runner.run(test)
    assert runner.tries and not runner.failures


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)


def test_shell_blocks_name_real_commands():
    """Other tests run what these run. Here, each must parse, or name something that exists."""
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    assert lines
    for words in filter(None, (shlex.split(line, comments=True) for line in lines)):
        words = [word for word in words if not re.match(r"[A-Z_]+=", word)]
        if words[0] == "shapesafe":
            _parser().parse_args(words[1:])
        elif words[0] == "make":
            run(["make", "--dry-run", *words[1:]])
        else:
            scripts = [word for word in words if word.endswith(".py")]
            assert words[0] == "pip" or (scripts and all((ROOT / s).exists() for s in scripts)), (
                words
            )


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_tables_are_those_of_the_result_files():
    run([sys.executable, "benchmarks/tables.py", "--check"])


def test_the_demo_shows_the_crash_and_the_cure(tmp_path):
    pytest.importorskip("skimage")
    options = ["--seconds", 1, "--no-bench", "--picture", tmp_path / "photos.png"]
    printed = run([sys.executable, "examples/denoise.py", *options])
    assert "Sizes of tensors must match" in printed and "chelsea, 300x451" in printed
    assert re.search("on its (cpu|cuda) backend", printed)
    assert (tmp_path / "photos.png").read_bytes().startswith(b"\x89PNG")
