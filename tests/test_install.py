"""Each way to install runs the main job outside the checkout. Installs take the last commit."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
import tarfile
from importlib.metadata import Distribution

import pytest

import shapesafe
from tests.support.host_build import ROOT, run, tool_environment

pytestmark = pytest.mark.install

MAIN_JOB = """
import pathlib, sys, torch
# The checkout's editable install would supply an extension that this one lacks.
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
import shapesafe
from shapesafe._cli.bench.networks import UNet
here = pathlib.Path(shapesafe.__file__).parent
assert here.parent == pathlib.Path(sys.argv[1]) and (here / "py.typed").exists()
image = torch.rand(1, 3, 61, 75)
result = UNet(lambda up, skip: shapesafe.cat([up, skip], 1, like=skip))(image)
result.sum().backward()
assert shapesafe.attention_mask([2], 3, causal=True).sdpa().sum() == 5
with shapesafe.deferred_init():
    layer = torch.nn.Linear(2, 2, bias=False)
shapesafe.materialize(layer, {"weight": torch.eye(2)}, dtype=torch.bfloat16)
assert layer.weight.tolist() == [[1, 0], [0, 1]]
shuffle = torch.nn.Sequential(torch.nn.PixelUnshuffle(8), torch.nn.PixelShuffle(8))
assert torch.equal(shapesafe.any_size(shuffle, torch.rand(1, 3, 16, 16))(image), image)
encoder = torch.nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()
x, real = torch.rand(4, 40, 16), shapesafe.length_mask([40, 9, 5, 12], 40)
padded = encoder(x, src_key_padding_mask=~real)
skipped = shapesafe.skip_padding(encoder)(x, src_key_padding_mask=~real)
assert torch.allclose(skipped[real], padded[real], atol=1e-5)
assert not torch.allclose(skipped, padded)
print(tuple(result.shape), shapesafe.available_backends("cpu"))
"""

# A pool of our own would add threads, and a kernel on one thread would leave torch's idle.
SHARES_THREADS = """
import os, pathlib, torch, shapesafe
def busy_times():
    tasks = pathlib.Path("/proc/self/task").iterdir()
    return {int(task.name): int((task / "schedstat").read_text().split()[0]) for task in tasks}
torch.set_num_threads(2)
up, skip = torch.ones(4, 64, 128, 128) + 1, torch.ones(4, 64, 127, 127)
before = busy_times()
for _ in range(50):
    shapesafe.cat([up, skip], 1)
spent = {task: time - before[task] for task, time in busy_times().items()}
assert spent.pop(os.getpid()) < 4 * max(spent.values()), spent
print(shapesafe.__file__)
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
    env["OMP_WAIT_POLICY"] = "passive"  # An idle thread that spins would look busy.
    return lambda *arguments: run([sys.executable, *arguments], env=env, cwd=folder), site


def test_a_wheel_built_from_the_sdist(clone, tmp_path):
    run([sys.executable, "-m", "build", clone], env=tool_environment(SHAPESAFE_STRICT_BUILD="1"))
    with tarfile.open(next(clone.glob("dist/*.tar.gz"))) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert {"LICENSE", "CHANGELOG.md", "docs/api.md", "tests/conftest.py"} <= names
    python, site = install(next(clone.glob("dist/*.whl")), tmp_path)
    metadata = Distribution.at(next(site.glob("*.dist-info"))).metadata
    assert (metadata["Version"], metadata["License-Expression"]) == (shapesafe.__version__, "MIT")
    assert str(site) in python("-c", SHARES_THREADS)
    assert "(1, 3, 61, 75) ['cpu', 'torch']" in python("-c", MAIN_JOB, site)
    assert "working: align, convert, resize, span" in python(site / "bin/shapesafe", "doctor")
    assert "Geometric mean" in python(site / "bin/shapesafe", "bench", "--quick")


@pytest.mark.parametrize(
    ("compiler", "options"),
    [
        ("clang++", []),
        (
            "aarch64-linux-gnu-g++",
            ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"],
        ),
    ],
    ids=["clang", "aarch64"],
)
def test_other_compilers_give_no_warning(compiler, options, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    pybind11 = pytest.importorskip("pybind11")
    defines = [
        f"-DCMAKE_CXX_COMPILER={compiler}",
        f"-DPython_EXECUTABLE={sys.executable}",
        # Nothing is run or linked to Python, so this machine's headers serve the other too.
        f"-DPython_INCLUDE_DIR={sysconfig.get_path('include')}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        "-DSHAPESAFE_STRICT=1",
    ]
    run(["cmake", "-S", ROOT, "-B", tmp_path, "-GNinja", *defines, *options])
    assert "warning" not in run(["cmake", "--build", tmp_path])
    assert list(tmp_path.glob("_C*.so"))


def test_a_git_url_with_no_cuda(clone, tmp_path):
    python, site = install(
        f"git+{clone.as_uri()}", tmp_path, SHAPESAFE_CUDA="0", SHAPESAFE_STRICT_BUILD="0"
    )
    assert "(1, 3, 61, 75) ['cpu', 'torch']" in python("-c", MAIN_JOB, site)
    assert "without CUDA" in python("-m", "shapesafe", "doctor")


def test_with_no_compiler_it_installs_unless_the_build_is_strict(clone, tmp_path):
    with pytest.raises(AssertionError, match="did not build"):
        install(clone, tmp_path, CXX="/no/compiler", SHAPESAFE_STRICT_BUILD="1")
    python, site = install(clone, tmp_path, CXX="/no/compiler", SHAPESAFE_STRICT_BUILD="0")
    printed = python("-c", MAIN_JOB, site)
    assert "(1, 3, 61, 75) ['torch']" in printed
    assert printed.count("runs on its torch backend") == 1


def test_a_cpu_only_torch_with_no_triton(clone, tmp_path):
    torch = os.environ.get("SHAPESAFE_TEST_CPU_TORCH")
    if not torch:
        pytest.skip(
            "set SHAPESAFE_TEST_CPU_TORCH to what pip needs to install a CPU build of torch"
        )
    env = tool_environment(PYTHONPATH="", TRITON_INTERPRET="0", SHAPESAFE_CUDA="0")
    run([sys.executable, "-m", "venv", tmp_path / "env"])

    def python(*arguments):
        return run([tmp_path / "env/bin/python", *arguments], env=env, cwd=tmp_path)

    python("-m", "pip", "install", *shlex.split(torch))
    python("-m", "pip", "install", clone)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    assert "(1, 3, 61, 75) ['cpu', 'torch']" in python("-c", MAIN_JOB, site)
    printed = python("-m", "shapesafe", "doctor")
    assert re.search(r"triton +not installed\n.*\n +cuda +none", printed)
    assert "working: align, convert, resize, span" in printed
    assert "Geometric mean" in python("-m", "shapesafe", "bench", "--quick")
