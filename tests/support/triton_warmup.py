"""Run by `gpu_compile.compile_triton`: turns each Triton launch into a compilation."""

import dataclasses
import json
import runpy
import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from tests.support.gpu_compile import ARCHITECTURES, assemble


class NamedTarget:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # Triton keeps one cache for each device.

    def get_current_stream(self, device):
        return 0


def main(path, function, out):
    seen = {}

    def warm_up(self, grid):
        def compile_only(*args, **kwargs):
            kernel = self.run(*args, grid=grid, warmup=True, **kwargs)
            seen[kernel.hash] = kernel.asm["ptx"]

        return compile_only

    JITFunction.__getitem__ = warm_up
    launch = runpy.run_path(path)[function]
    found = {}
    for architecture in ARCHITECTURES:
        driver.set_active(NamedTarget(architecture))
        seen.clear()
        launch()
        found[architecture] = [
            dataclasses.asdict(kernel)
            for ptx in seen.values()
            for kernel in assemble(ptx, architecture, triton.knobs.nvidia.ptxas.path)
        ]
    Path(out).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
