"""Builds the extension a second time, with the CUDA kernels' threads run on the host."""

import functools
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from filelock import FileLock

from shapesafe._runtime.torch_private.threads import thread_entries

ROOT = Path(__file__).parents[2]


def tool_environment(**extra):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT), **extra}


def run(command, *, env=None, cwd=ROOT, timeout=900):
    """Runs a command that must succeed, and returns what it printed."""
    done = subprocess.run(
        list(map(str, command)),
        env=env or tool_environment(),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done.stdout + done.stderr


@functools.cache
def build(sanitized):
    import pybind11

    name = "_C_sanitized" if sanitized else "_C_on_host"
    folder = ROOT / "build" / f"{name}-{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    env = tool_environment(LD_PRELOAD="")
    options = [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        f"-DSHAPESAFE_MODULE={name}",
        f"-DSHAPESAFE_SANITIZE={int(sanitized)}",
        "-DSHAPESAFE_CUDA_ON_HOST=1",
        "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -DNDEBUG",
    ]
    with FileLock(folder / "lock"):
        if not (folder / "build.ninja").exists():
            run(["cmake", "-S", ROOT, "-B", folder, "-GNinja", *options], env=env)
        run(["cmake", "--build", folder], env=env)
    return name, folder / (name + sysconfig.get_config_var("EXT_SUFFIX"))


@functools.cache
def load(sanitized):
    spec = importlib.util.spec_from_file_location(*build(sanitized))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.use_threads(thread_entries())
    return module


def run_sanitized(*paths):
    """Runs these test files' C++ and CUDA-on-host cases again, under the sanitizers."""
    build(sanitized=True)
    # Preloading libstdc++ lets AddressSanitizer find the exception machinery that it wraps.
    libraries = [run(["c++", f"-print-file-name={x}.so"]).strip() for x in ("libasan", "libstdc++")]
    env = tool_environment(
        LD_PRELOAD=" ".join(libraries), ASAN_OPTIONS="detect_leaks=0", SHAPESAFE_TEST_SANITIZED="1"
    )
    pytest = [sys.executable, "-m", "pytest", "-q", "-x", "-s", "-p", "no:cacheprovider"]
    return run([*pytest, "-m", "not gpu", "-k", "cpu or cuda-host", *paths], env=env)
