"""Builds the native extension with CMake and ninja.

A failed build falls back, first to a build without CUDA and then to none, unless
SHAPESAFE_STRICT_BUILD=1. SHAPESAFE_CUDA=0 leaves CUDA out even where nvcc exists, and
CUDAARCHS names the cards to build for. SHAPESAFE_NATIVE=0 builds no extension, for a pure wheel.
"""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).parent.resolve()
STRICT = os.environ.get("SHAPESAFE_STRICT_BUILD") == "1"
NATIVE = os.environ.get("SHAPESAFE_NATIVE") != "0"
# Not imported, since the package needs torch and the build does not.
sources_digest = runpy.run_path(str(ROOT / "shapesafe/_runtime/digest.py"))["sources_digest"]


def find_nvcc() -> str | None:
    if os.environ.get("SHAPESAFE_CUDA") == "0":
        return None
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return os.environ.get("CUDACXX") or shutil.which("nvcc") or shutil.which(f"{home}/bin/nvcc")


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        nvcc = find_nvcc()
        for compiler in [nvcc, None] if nvcc and not STRICT else [nvcc]:
            try:
                built = self.run_cmake(compiler)
            except (OSError, ImportError, subprocess.CalledProcessError) as error:
                self.warn(f"the native build {'with' if compiler else 'without'} CUDA: {error}")
                continue
            target = Path(self.get_ext_fullpath(ext.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(built, target)
            return
        raise CompileError("the native extension did not build")

    def run_cmake(self, nvcc: str | None) -> Path:
        import pybind11

        # Not `build_temp`, which an editable install throws away.
        folder = ROOT / "build" / f"{sys.implementation.cache_tag}-{'cuda' if nvcc else 'cpu'}"
        # An environment that is not activated still has its own cmake and ninja.
        path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        env = {**os.environ, "PATH": path}
        options = {
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "SHAPESAFE_STRICT": int(STRICT),
            "SHAPESAFE_CUDA": int(bool(nvcc)),
            "SHAPESAFE_CUDA_ARCHITECTURES": os.environ.get("CUDAARCHS", ""),
            "SHAPESAFE_SOURCES_DIGEST": sources_digest(ROOT / "csrc"),
            **({"CMAKE_CUDA_COMPILER": nvcc} if nvcc else {}),
        }
        defines = [f"-D{name}={value}" for name, value in options.items()]
        # Ninja needs the compiler on the path. Outside a developer prompt, Windows has none there,
        # and CMake's default generator finds Visual Studio by itself.
        if os.name != "nt" or shutil.which("cl") or shutil.which("g++"):
            defines += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja', path=path)}"]
        cmake = shutil.which("cmake", path=path) or "cmake"
        subprocess.run([cmake, "-S", ROOT, "-B", folder, *defines], check=True, env=env)
        subprocess.run([cmake, "--build", folder, "--config", "Release"], check=True, env=env)
        return folder / Path(self.get_ext_filename("_C")).name


setup(
    ext_modules=[Extension("shapesafe._C", sources=[], optional=not STRICT)] if NATIVE else [],
    cmdclass={"build_ext": CMakeBuild},
)
