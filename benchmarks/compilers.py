"""Times the extension as clang builds it against the same code as GCC builds it.

It builds both first, which takes a few minutes.
"""

import functools
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import replace
from functools import partial
from pathlib import Path

from shapesafe._cli.bench.case import Case
from shapesafe._cli.bench.harness import race
from shapesafe._cli.bench.suites import align, masks
from shapesafe._runtime import extension
from shapesafe._runtime.torch_private.threads import thread_entries

ROOT = Path(__file__).parents[1]
COMPILERS = {"clang": "clang++", "gcc": "g++"}
JOINS = [*(align.JOINS[i] for i in (2, 4, 10, 12, 14)), *(align.LINEAR[i] for i in (7, 8, 9))]
MASKS = [(16, 500, "bool"), (16, 500, "fp32")]


@functools.cache
def extension_built_by(compiler):
    import pybind11

    name = f"_C_{compiler}"
    folder = ROOT / "build" / f"{name}-{sys.implementation.cache_tag}"
    tools = Path(sysconfig.get_path("scripts"))
    options = {
        "CMAKE_CXX_COMPILER": COMPILERS[compiler],
        "CMAKE_MAKE_PROGRAM": tools / "ninja",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
        "SHAPESAFE_MODULE": name,
    }
    defines = [f"-D{key}={value}" for key, value in options.items()]
    for step in ["-S", ROOT, "-B", folder, "-GNinja", *defines], ["--build", folder]:
        subprocess.run([tools / "cmake", *step], check=True, stdout=subprocess.DEVNULL)
    path = folder / (name + sysconfig.get_config_var("EXT_SUFFIX"))
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.use_threads(thread_entries())
    return module


def between_compilers(build):
    """Return a suite's contest, with our call on both sides."""
    contest = build()

    def call_with(module):
        extension.module = module
        return contest.ours()

    clang, gcc = (partial(call_with, extension_built_by(name)) for name in COMPILERS)
    return replace(contest, ours=clang, peers={"gcc": gcc}, asides={}, backend="cpu")


def cases(settings):
    missing = [command for command in COMPILERS.values() if not shutil.which(command)]
    skipped = f"it needs {missing[0]}" if missing else None
    plain = replace(settings, quick=True)  # It builds no compiled peer.
    builds = {join.name(): partial(align.contest, plain, join, "eager") for join in JOINS}
    for batch, width, dtype in MASKS:
        builds[f"causal {batch}x{width} {dtype}"] = partial(
            masks.contest, plain, "causal", batch, width, masks.DTYPES[dtype], "eager"
        )
    for name, build in builds.items():
        measure = partial(race, settings, partial(between_compilers, build))
        yield Case(name, "clang", 0, measure, skipped=skipped)
