"""Every example in the docstrings and in the manual runs, and what it shows is printed."""

import ast
import doctest
import importlib
import re

import pytest
import torch

import shapesafe
from shapesafe._cli.main import main
from tests.support.host_build import ROOT
from tests.support.manual import PAGES, blocks

pytestmark = pytest.mark.filterwarnings("ignore:shapesafe mended")

WITH_EXAMPLES = [
    path for path in sorted(ROOT.glob("shapesafe/**/*.py")) if ">>>" in path.read_text()
]


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: str(path.relative_to(ROOT)))
def test_docstring_examples(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    names = {**vars(shapesafe), **vars(module), "torch": torch, "shapesafe": shapesafe}
    runner = doctest.DocTestRunner()
    # Public names say that their module is `shapesafe`, so the finder would pass them over.
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)):
            text, name = ast.get_docstring(node) or "", getattr(node, "name", path.stem)
            runner.run(doctest.DocTestParser().get_doctest(text, names, name, str(path), 0))
    assert runner.tries and not runner.failures


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)


def test_the_mask_shown_is_the_one_printed(capsys):
    page = ROOT / "docs/masks.md"
    exec(blocks(page, "python")[0], {})
    assert capsys.readouterr().out == blocks(page, "text")[1]


def test_the_error_shown_is_the_one_raised():
    (shown,) = blocks(ROOT / "docs/align.md", "text")
    with pytest.raises(shapesafe.ShapeError) as caught:
        shapesafe.cat([torch.ones(2, 256, 32, 32), torch.ones(2, 128, 64, 64)], 1)
    assert shown == f"ShapeError: {caught.value}\n"


def test_the_inspection_shown_is_that_of_the_file_made_above_it(tmp_path, monkeypatch, capsys):
    page = ROOT / "docs/checkpoints.md"
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {})
    (shown,) = blocks(page, "text")
    line, _, output = shown.partition("\n")
    assert main(line.split()[2:]) == 0
    assert capsys.readouterr().out == output


@pytest.mark.parametrize(
    ("line", "page", "call"),
    [
        (0, "sizes", lambda: torch.cat([torch.ones(1, 1, 16), torch.ones(1, 1, 15)], 1)),
        (1, "masks", lambda: torch.ones(2, 214) * torch.ones(2, 94)),
        (2, "weights", lambda: torch.ones(1, device="meta").to("cpu")),
    ],
)
def test_the_readme_and_each_guide_open_with_torchs_own_error(line, page, call):
    with pytest.raises(RuntimeError) as caught:
        call()
    raised = f"{caught.typename}: {caught.value}"
    assert raised.startswith(blocks(ROOT / "README.md", "text")[0].splitlines()[line])
    assert raised.startswith(blocks(ROOT / f"docs/{page}.md", "text")[0].strip())


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: shapesafe\.(\S+)$", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(path.rpartition(".")[2] for path in listed) == sorted(shapesafe.__all__)
    # The site would show a module in place of the function that has its name.
    for node in ast.parse((ROOT / "shapesafe/__init__.py").read_text()).body:
        if isinstance(node, ast.ImportFrom) and node.module:
            modules = ROOT.joinpath("shapesafe", *node.module.split(".")).glob("*.py")
            assert not {x.stem for x in modules} & {x.name for x in node.names} & set(listed)


def test_the_changelog_has_this_version():
    assert f"\n## {shapesafe.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_the_layout_shown_exists():
    (shown,) = blocks(ROOT / "docs/architecture.md", "text")
    inner = {name.rstrip("/") for name in re.findall(r"^  (\S+)", shown, re.M)}
    folders = {p.parent.name for p in ROOT.glob("shapesafe/*/__init__.py")}
    assert inner == folders | {"__init__.py", "_stored.py"}


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
