"""What holds the package together: the direction of imports, and torch's private names."""

import ast
import importlib
import re
import sys

import pytest
import torch

from tests.support.host_build import ROOT, run

PACKAGE = ROOT / "shapesafe"
SOURCES = sorted(PACKAGE.rglob("*.py"))
FEATURES = {"_align", "_masks", "_weights"}
PRIVATE = re.compile(r"torch(\.\w+)*\._[a-zA-Z]")


def imported_by(path):
    """Each dotted name that a file imports, in full."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = list(package[: len(package) - node.level + 1]) if node.level else []
            yield from (".".join(filter(None, [*base, node.module, a.name])) for a in node.names)


def private_names(path):
    dotted = (
        ast.unparse(n)
        for n in ast.walk(ast.parse(path.read_text()))
        if isinstance(n, ast.Attribute)
    )
    names = {name for name in dotted if re.fullmatch(r"[\w.]+", name)}
    return {name for name in {*names, *imported_by(path)} if PRIVATE.match(name)}


def test_features_import_the_runtime_and_never_each_other():
    seen = set()
    for path in SOURCES:
        part = path.relative_to(PACKAGE).parts[0]
        used = {name.split(".")[1] for name in imported_by(path) if name.startswith("shapesafe.")}
        seen |= used
        if part in (*FEATURES, "_runtime"):
            assert used <= {part, "_runtime"}, path
        if "kernels" in path.parts:
            assert not any(".api" in name for name in imported_by(path)), path
    assert seen >= FEATURES


def test_private_torch_names_stand_in_their_own_files():
    elsewhere = {path: private_names(path) for path in SOURCES if path.name != "torch_private.py"}
    assert {path: names for path, names in elsewhere.items() if names} == {}


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.rglob("torch_private.py")), ids=lambda p: p.parent.name
)
def test_private_torch_names_still_exist(path):
    importlib.import_module(f"shapesafe.{path.parent.name}.torch_private")
    names = private_names(path)
    assert names
    for name in names:
        if "_cuda_" not in name or torch.version.cuda:  # A CPU build of torch has no such names.
            eval(name, {"torch": torch})


def test_importing_it_loads_no_other_library():
    code = (
        "import sys, torch; before = set(sys.modules); import shapesafe; "
        "[getattr(shapesafe, name) for name in shapesafe.__all__]; "
        "print('loaded', *set(sys.modules) - before)"
    )
    loaded = re.search("loaded (.*)", run([sys.executable, "-c", code]))[1].split()
    others = {name.split(".")[0] for name in loaded} - set(sys.stdlib_module_names)
    assert others <= {"shapesafe", "torch"} and "shapesafe._C" in loaded
    assert not any(name.startswith(("torch._dynamo", "torch.distributed")) for name in loaded)
