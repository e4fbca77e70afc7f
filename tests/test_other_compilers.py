"""The kernels build with clang and MinGW, and pass their tests on an emulated 64-bit Arm."""

import shutil
import sys
import sysconfig

import pytest

from tests.support.host_build import ROOT, run, tool_environment

pytestmark = pytest.mark.install

ARM_TORCH = "torch==2.9.1"  # For Arm, this release is a CPU build, and so a small download.
# pip would choose torch's dependencies by this machine's processor, so they are listed here.
ARM_PACKAGES = "filelock fsspec jinja2 networkx sympy typing-extensions numpy rich safetensors"


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"it needs {' and '.join(missing)}")


def build(folder, compiler, include, *options):
    """Build the extension with no warning, and return its path."""
    pybind11 = pytest.importorskip("pybind11")
    defines = [
        f"-DCMAKE_CXX_COMPILER={compiler}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DPython_INCLUDE_DIR={include}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        "-DSHAPESAFE_STRICT=1",
    ]
    run(["cmake", "-S", ROOT, "-B", folder, "-GNinja", *defines, *options])
    assert "warning" not in run(["cmake", "--build", folder])
    (extension,) = folder.glob("_C*.so")
    return extension


def test_clang_gives_no_warning(tmp_path):
    require("clang++")
    assert build(tmp_path, "clang++", sysconfig.get_path("include")).stat().st_size


def test_the_benchmark_gets_one_result_from_clang_and_gcc():
    require("clang++", "g++")
    assert "compilers: clang" in run([sys.executable, "-m", "benchmarks", "compilers", "crop"])


def test_mingw_compiles_all_that_needs_no_python_for_windows():
    require(mingw := "x86_64-w64-mingw32-g++")
    bindings = "bindings", "at_once", "planner"
    sources = [path for path in ROOT.glob("csrc/*/*.cpp") if path.stem not in bindings]
    flags = "-std=c++17", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-Icsrc"
    assert sources and run([mingw, *flags, *sources]) == ""


def install_arm_python(prefix):
    version = sysconfig.get_python_version()
    create = ["micromamba", "create", "--yes", "--prefix", prefix, "--platform", "linux-aarch64"]
    env = tool_environment(CONDA_OVERRIDE_GLIBC="2.28")
    run([*create, "--override-channels", "-c", "conda-forge", f"python={version}"], env=env)
    pip = [sys.executable, "-m", "pip", "install", "--no-compile", "--only-binary", ":all:"]
    pip += ["--target", prefix / f"lib/python{version}/site-packages"]
    pip += [f"--platform=manylinux{glibc}_aarch64" for glibc in ("2014", "_2_27", "_2_28")]
    run([*pip, "--no-deps", ARM_TORCH])
    run([*pip, *ARM_PACKAGES.split(), "pytest", "hypothesis"])
    return prefix / "bin/python", prefix / f"include/python{version}"


def test_the_kernels_pass_their_tests_on_aarch64(tmp_path):
    require("aarch64-linux-gnu-g++", "qemu-aarch64", "micromamba")
    python, include = install_arm_python(tmp_path / "python")
    system = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"
    extension = build(tmp_path / "build", "aarch64-linux-gnu-g++", include, *system)
    copy = tmp_path / "copy"
    for name in "shapesafe", "_shapesafe_run", "tests", "benchmarks":
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ROOT / "pyproject.toml", copy)
    shutil.copy(extension, copy / "shapesafe/_C.so")
    # Debian's cross compiler keeps its C library in this folder.
    emulated = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", python]
    # Arm has no AVX2, so the `cpu` cases already run the portable code.
    tests = ["-q", "-m", "not slow and not gpu", "-k", "cpu and not portable", "tests/kernels"]
    env = tool_environment(PYTHONPATH="")
    printed = run([*emulated, "-m", "pytest", *tests], env=env, cwd=copy, timeout=3600)
    print(printed)
    assert " passed" in printed
