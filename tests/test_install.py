"""Each way to install runs the main job outside the checkout. They build from the last commit."""

import os
import sys

import pytest

from tests.support.host_build import ROOT, run, tool_environment

pytestmark = pytest.mark.install

MAIN_JOB = """
import pathlib, sys, torch, shapesafe
from shapesafe._cli.bench.networks import UNet
here = pathlib.Path(shapesafe.__file__).parent
assert here.parent == pathlib.Path(sys.argv[1]) and (here / "py.typed").exists()
image = torch.rand(1, 3, 61, 75)
result = UNet(lambda up, skip: shapesafe.cat([up, skip], 1, like=skip))(image)
result.sum().backward()
print(tuple(result.shape), shapesafe.available_backends("cpu"))
"""


@pytest.fixture
def clone(tmp_path):
    run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"])
    return tmp_path / "clone"


def install(source, folder, **variables):
    """Returns a function that runs Python with that install first on its path."""
    site = folder / "site"
    env = tool_environment(PYTHONPATH="", **variables)
    run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, source], env=env)
    env = {**os.environ, "PYTHONPATH": str(site), "TRITON_INTERPRET": "0"}
    return lambda *arguments: run([sys.executable, *arguments], env=env, cwd=folder), site


def test_a_wheel_built_from_the_sdist(clone, tmp_path):
    run([sys.executable, "-m", "build", clone], env=tool_environment(SHAPESAFE_STRICT_BUILD="1"))
    python, site = install(next(clone.glob("dist/*.whl")), tmp_path)
    assert "(1, 3, 61, 75) ['cpu', 'torch']" in python("-c", MAIN_JOB, site)
    assert "working: align, span, convert" in python(site / "bin/shapesafe", "doctor")
    assert "geometric mean" in python(site / "bin/shapesafe", "bench", "--quick")


def test_a_git_url_with_no_cuda(clone, tmp_path):
    python, site = install(f"git+{clone.as_uri()}", tmp_path, SHAPESAFE_CUDA="0")
    assert "(1, 3, 61, 75) ['cpu', 'torch']" in python("-c", MAIN_JOB, site)
    assert "without CUDA" in python("-m", "shapesafe", "doctor")


def test_with_no_compiler_it_installs_unless_the_build_is_strict(clone, tmp_path):
    with pytest.raises(AssertionError, match="did not build"):
        install(clone, tmp_path, CXX="/no/compiler", SHAPESAFE_STRICT_BUILD="1")
    python, site = install(clone, tmp_path, CXX="/no/compiler", SHAPESAFE_STRICT_BUILD="0")
    printed = python("-c", MAIN_JOB, site)
    assert "(1, 3, 61, 75) ['torch']" in printed
    assert printed.count("runs on its torch backend") == 1
