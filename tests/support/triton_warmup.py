"""Run by `gpu_compile.compile_triton`: compiles what a function launches, and runs none of it."""

import dataclasses
import json
import multiprocessing
import runpy
import sys
from pathlib import Path

import triton

from tests.support import stub_driver
from tests.support.gpu_compile import ARCHITECTURES, assemble


def main(path, function, out):
    driver, launch = stub_driver.install(), runpy.run_path(path)[function]

    def compile_for(architecture):
        driver.architecture = architecture
        launch()
        ptxas = triton.knobs.nvidia.ptxas.path
        found = [assemble(kernel.asm["ptx"], ptxas)[1][0] for kernel in driver.loaded[1:]]
        assert all(kernel.metadata.target.arch == architecture for kernel in driver.loaded[1:])
        Path(out, f"{architecture}.json").write_text(json.dumps([*map(dataclasses.asdict, found)]))

    # Plans keep their compiled kernels, so each architecture starts from a copy of this process.
    for architecture in ARCHITECTURES:
        child = multiprocessing.get_context("fork").Process(target=compile_for, args=[architecture])
        child.start()
        child.join()
        assert child.exitcode == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
