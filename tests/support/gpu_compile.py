"""Compiles the GPU kernels for real cards, with no card present."""

import functools
import json
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.host_build import ROOT, run, tool_environment

ARCHITECTURES = (89, 90)
CUDA_ARCHITECTURES = (75, *ARCHITECTURES)  # Triton does not serve sm_75.


@dataclass
class Compiled:
    name: str
    ptx: str
    stack_bytes: int
    spill_bytes: int

    def assert_lean(self):
        """128-bit stores, no spills and no stack frame."""
        wide_store = r"st\.global(\.\w+)*\.(v4\.[bufs]32|v2\.[bufs]64)"
        assert re.search(wide_store, self.ptx), f"{self.name} has no 128-bit store"
        assert (self.stack_bytes, self.spill_bytes) == (0, 0), self.name


def assemble(ptx, ptxas):
    """The cubin of some PTX, and a `Compiled` for each of its entry points."""
    target = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [
            ptxas,
            "-v",
            "--fmad=false",
            f"-arch={target}",
            "kernel.ptx",
            "-o",
            "kernel.cubin",
        ]
        log = run(command, cwd=folder)
        cubin = Path(folder, "kernel.cubin").read_bytes()
    kernels = []
    for body in ptx.split(".entry ")[1:]:
        name = re.match(r"\w+", body)[0]
        usage = re.search(
            rf"properties for {name}\s+(\d+) bytes stack frame, (\d+) bytes spill", log
        )
        kernels.append(Compiled(name, body, int(usage[1]), int(usage[2])))
    assert kernels
    return cubin, kernels


@functools.cache
def build_cuda(kernel, architecture):
    """`assemble` for csrc/<kernel>/cuda.cu, with the flags of a release build."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    flags = ["-std=c++17", "-O3", "-DNDEBUG", "-DSHAPESAFE_WITH_CUDA", "--fmad=false", "-Icsrc"]
    with tempfile.TemporaryDirectory() as folder:
        ptx = Path(folder, "kernel.ptx")
        command = ["nvcc", *flags, f"-arch=sm_{architecture}", f"csrc/{kernel}/cuda.cu"]
        run([*command, "-ptx", "-o", ptx])
        tools = re.search(r"_HERE_=(.+)", run([*command, "-c", "--dryrun"]))[1]
        return assemble(ptx.read_text(), Path(tools, "ptxas"))


def compile_cuda(kernel, architecture):
    return build_cuda(kernel, architecture)[1]


def compile_triton(launch):
    """Each distinct kernel that `launch()` would run, by architecture.

    `launch` is a module-level function that calls a Triton backend on CPU tensors. It runs in a
    new process, since this one may have Triton's interpreter on, and the driver is a stub.
    """
    pytest.importorskip("triton", minversion="3.6", reason="needs Triton 3.6 or later")
    path = Path(launch.__code__.co_filename).relative_to(ROOT)
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "tests.support.triton_warmup", path, launch.__name__, folder]
        run([sys.executable, *command], env=tool_environment(TRITON_INTERPRET="0"))
        found = {arch: Path(folder, f"{arch}.json").read_text() for arch in ARCHITECTURES}
    return {arch: [Compiled(**x) for x in json.loads(text)] for arch, text in found.items()}
