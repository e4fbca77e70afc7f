"""Each way to install works outside the checkout.

Wheels come from dist/, which `make test-install` fills. Other installs take the last commit.
"""

import os
import platform
import re
import shlex
import shutil
import sys
import tarfile
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest

import shapesafe
from tests.support.host_build import ROOT, run, tool_environment

pytestmark = [
    pytest.mark.install,
    pytest.mark.skipif(sys.platform != "linux", reason="the release workflow tests other systems"),
]

PURE, BINARY = "*-py3-none-any.whl", f"*-cp3{sys.version_info.minor}-manylinux*.whl"
NVCC = (
    os.environ.get("CUDACXX", "nvcc"),
    os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin/nvcc",
)
HAS_NVCC = any(map(shutil.which, NVCC)) and os.environ.get("SHAPESAFE_CUDA") != "0"

# A second OpenMP would bring a second pool of threads, and a kernel on one thread would leave
# torch's idle.
SHARES_THREADS = r"""
import os, pathlib, re, torch, shapesafe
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
print(*set(re.findall(r"/\S+/lib[gi]?omp[^/\s]*$", open("/proc/self/maps").read(), re.M)))
"""


def built(pattern):
    found = list(ROOT.glob(f"dist/{pattern}"))
    assert found, f"dist/ has no {pattern}. Run `make test-install`, which builds it."
    return found[0]


class Install:
    """A new environment that has shapesafe, borrows the packages of `base`, and has no compiler."""

    def __init__(self, source, folder, base=sys.executable, **variables):
        self.folder, self.programs = folder, folder / "env/bin"
        run([base, "-m", "venv", "--clear", "--without-pip", folder / "env"])
        pip = [sys.executable, "-m", "pip", "--python", self.programs / "python"]
        env = tool_environment(PYTHONPATH="", **variables)
        run([*pip, "install", "--no-deps", source], env=env, timeout=3600)
        # Python runs no .pth file of a borrowed folder, so an editable checkout stays out of sight.
        borrowed = run([base, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"])
        (site,) = folder.glob("env/lib/*/site-packages")
        (site / "borrowed.pth").write_text(borrowed)

    def python(self, *arguments):
        # An idle thread that spins would look busy.
        env = {"PATH": str(self.programs), "OMP_WAIT_POLICY": "passive"}
        return run([self.programs / "python", *arguments], env=env, cwd=self.folder)

    def use(self, kernels):
        """Run all three jobs, `shapesafe run` and `doctor`. Return what `doctor` printed."""
        return self.python(ROOT / "tests/installed.py", kernels)


@pytest.fixture
def clone(tmp_path):
    run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"])
    return tmp_path / "clone"


@pytest.fixture(params=["this torch", "torch 2.6"])
def base(request):
    if request.param == "this torch":
        return sys.executable
    python = os.environ.get("SHAPESAFE_TEST_OLDEST_TORCH")
    if not python:
        pytest.skip("SHAPESAFE_TEST_OLDEST_TORCH names no Python that has torch 2.6")
    assert run([python, "-c", "import torch; print(torch.__version__)"]).startswith("2.6.")
    return python


def test_the_sdist_has_the_manual_and_the_tests():
    with tarfile.open(built("*.tar.gz")) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert {"LICENSE", "CHANGELOG.md", "docs/api.md", "tests/conftest.py"} <= names
    assert {"Makefile", "scripts/dist.py"} <= names


@pytest.mark.parametrize("pattern", [PURE, BINARY], ids=["pure", "binary"])
def test_a_wheel_has_its_metadata_and_no_library_but_the_extension(pattern):
    with zipfile.ZipFile(built(pattern)) as wheel:
        libraries = [name for name in wheel.namelist() if re.search(r"\.so($|\.)", name)]
        folder = zipfile.Path(wheel, f"shapesafe-{shapesafe.__version__}.dist-info/")
        assert PathDistribution(folder).metadata["License-Expression"] == "MIT"
    expected = ["shapesafe/_C"] if pattern == BINARY else []
    assert [name.partition(".")[0] for name in libraries] == expected


def test_the_binary_wheel_needs_only_glibc_2_28(tmp_path):
    if platform.machine() != "x86_64" or not any(
        map(shutil.which, ["micromamba", "mamba", "conda"])
    ):
        pytest.skip("the compiler for an old glibc needs x86-64, and micromamba or conda")
    assert built(BINARY).name.endswith("manylinux_2_28_x86_64.whl")
    shutil.unpack_archive(built(BINARY), tmp_path, "zip")
    headers = run(["objdump", "--private-headers", *tmp_path.glob("shapesafe/_C.*")])
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 28
    assert not re.search(r"RPATH|RUNPATH|libstdc\+\+|libcuda|lib[gi]?omp", headers)


def test_the_binary_wheel_runs_its_kernels_on_torchs_own_threads(base, tmp_path):
    install = Install(built(BINARY), tmp_path, base)
    doctor = install.use("cuda" if HAS_NVCC else "cpu")
    assert re.search("cpu +working: align, convert, resize, span", doctor)
    assert ("with AVX2" in doctor) == ("avx2" in Path("/proc/cpuinfo").read_text())
    (openmp,) = install.python("-c", SHARES_THREADS).split()
    assert "/torch" in openmp


def test_the_binary_wheel_passes_the_kernels_tests(tmp_path):
    """Another compiler built it, with a C++ library of its own."""
    install = Install(built(BINARY), tmp_path)
    for name in "tests", "benchmarks", "pyproject.toml":
        run(["cp", "-r", ROOT / name, tmp_path])
    tests = "tests/kernels", "tests/runtime/test_tensors.py"
    assert " passed" in install.python("-m", "pytest", "-q", "--quick", *tests)


def test_the_benchmark_runs_from_the_wheel(tmp_path):
    install = Install(built(BINARY), tmp_path)
    assert "Geometric mean" in install.python("-m", "shapesafe", "bench", "--quick")


def test_the_pure_wheel(base, tmp_path):
    Install(built(PURE), tmp_path, base).use("none")


def test_a_git_url_with_no_cuda(clone, tmp_path):
    variables = {"SHAPESAFE_CUDA": "0", "SHAPESAFE_STRICT_BUILD": "0"}
    Install(f"git+{clone.as_uri()}", tmp_path, **variables).use("cpu")


def test_with_no_compiler_it_installs_unless_the_build_is_strict(clone, tmp_path):
    with pytest.raises(AssertionError, match="did not build"):
        Install(clone, tmp_path, CXX="/no/compiler", SHAPESAFE_STRICT_BUILD="1")
    Install(clone, tmp_path, CXX="/no/compiler", SHAPESAFE_STRICT_BUILD="0").use("none")


def test_pip_brings_all_that_it_needs_beside_a_cpu_only_torch(tmp_path):
    torch = os.environ.get("SHAPESAFE_TEST_CPU_TORCH")
    if not torch:
        pytest.skip(
            "set SHAPESAFE_TEST_CPU_TORCH to what pip needs to install a CPU build of torch"
        )
    env = tool_environment(PYTHONPATH="", TRITON_INTERPRET="0")
    run([sys.executable, "-m", "venv", tmp_path / "env"])

    def python(*arguments):
        return run([tmp_path / "env/bin/python", *arguments], env=env, cwd=tmp_path)

    python("-m", "pip", "install", *shlex.split(torch))
    python("-m", "pip", "install", built(BINARY))
    doctor = python(ROOT / "tests/installed.py", "cuda" if HAS_NVCC else "cpu")
    assert re.search(r"triton +not installed\n.*\n +cuda +none", doctor)
    assert "Geometric mean" in python("-m", "shapesafe", "bench", "--quick")
