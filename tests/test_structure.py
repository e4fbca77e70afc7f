"""What holds the package together: the direction of imports, and torch's private names."""

import ast
import functools
import graphlib
import re
import sys

import pytest
import torch

from shapesafe._kernels import all_kernels
from tests.support.host_build import ROOT, run

PACKAGE = ROOT / "shapesafe"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}
# A package imports only from those of a lower level.
LEVELS = {
    "_runtime": 0,
    "_kernels": 1,
    "_align": 2,
    "_masks": 2,
    "_weights": 2,
    "_models": 3,
    "_explain": 4,
    "_stored": 5,
    "_cli": 6,
}
PRIVATE_FOLDER = "shapesafe._runtime.torch_private"
PRIVATE = re.compile(r"torch(\.\w+)*\._[a-zA-Z]")


@functools.cache
def nodes(module):
    return list(ast.walk(ast.parse(MODULES[module].read_text())))


def imported_names(module):
    """In full, wherever the import stands: in a function, or only for types."""
    package = MODULES[module].relative_to(ROOT).parts[:-1]
    for node in nodes(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = list(package[: len(package) - node.level + 1]) if node.level else []
            yield from (".".join(filter(None, [*base, node.module, a.name])) for a in node.names)


def imported_modules(module):
    ours = (name for name in imported_names(module) if name.split(".")[0] == "shapesafe")
    return {name if name in MODULES else name.rpartition(".")[0] for name in ours}


def private_names(module):
    dotted = (ast.unparse(node) for node in nodes(module) if isinstance(node, ast.Attribute))
    names = {name for name in dotted if re.fullmatch(r"[\w.]+", name)}
    return {name for name in {*names, *imported_names(module)} if PRIVATE.match(name)}


def test_a_package_imports_only_from_those_below_it():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LEVELS) - {"_stored"}
    crossings = {
        (module, other)
        for module in MODULES
        if (own := [*module.split("."), ""][1]) in LEVELS
        for other in imported_modules(module)
        if [*other.split("."), ""][1] != own
    }
    assert len(crossings) > 50
    for module, other in crossings:
        level = LEVELS[other.split(".")[1]] if "." in other else 5.5  # The public names.
        assert level < LEVELS[module.split(".")[1]], f"{module} imports {other}"


def test_there_is_no_import_circle():
    graph = {module: imported_modules(module) - {module} for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_a_kernel_is_named_only_in_its_own_folders_and_by_its_users():
    kernels = {kernel.name for kernel in all_kernels()}
    assert kernels == {path.parent.name for path in PACKAGE.glob("_kernels/*/__init__.py")}
    assert kernels == {path.name for path in ROOT.glob("csrc/*/") if path.is_dir()} - {"runtime"}
    for module in "shapesafe._cli.doctor", "shapesafe._kernels":
        assert not any(
            other.startswith("shapesafe._kernels.") for other in imported_modules(module)
        )


def test_the_tests_mirror_the_package():
    for path in [*PACKAGE.glob("*/__init__.py"), *PACKAGE.glob("_[km]*/*/__init__.py")]:
        mirror = ROOT / "tests" / str(path.parent.relative_to(PACKAGE)).lstrip("_")
        assert list(mirror.rglob("test_*.py")), f"{mirror} has no tests"


def test_private_torch_names_stand_in_one_folder():
    outside = (module for module in MODULES if not module.startswith(PRIVATE_FOLDER))
    assert {module: names for module in outside if (names := private_names(module))} == {}


def test_private_torch_names_still_exist():
    names = set()
    for module in (module for module in MODULES if module.startswith(PRIVATE_FOLDER)):
        looked_up = re.findall(r'private\(\s*"(.+?)"', MODULES[module].read_text())
        names |= private_names(module) | {f"torch.{path}" for path in looked_up}
    assert len(names) > 10
    for name in names:
        if "_is_exporting" in name and torch.__version__ < "2.11":
            continue
        if "_top_saved_tensors" in name and torch.__version__ < "2.9":
            continue
        if "_cuda_" not in name or torch.version.cuda:  # A CPU build of torch has no such names.
            eval(name, {"torch": torch})


@pytest.mark.slow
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


def test_only_the_entry_point_imports_the_command():
    importers = [x for x in MODULES if any("_shapesafe_run" in name for name in imported_names(x))]
    assert importers == ["shapesafe.__main__"]
