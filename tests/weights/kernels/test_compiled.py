"""The GPU kernels as real cards would get them, and the C++ under the sanitizers."""

import re
from pathlib import Path

import pytest
import torch

from shapesafe._weights.kernels import Job, Scale
from tests.support.gpu_compile import ARCHITECTURES, compile_cuda, compile_triton
from tests.support.host_build import run_sanitized

# Between them, every width in and out and every kind of scale.
TRITON_CASES = [
    (torch.float32, torch.bfloat16, 0),
    (torch.bfloat16, torch.float8_e4m3fn, 0),
    (torch.float8_e5m2, torch.float32, 1),
    (torch.float8_e4m3fn, torch.float16, 2),
]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_cuda_kernels_are_lean(architecture):
    kernels = compile_cuda("convert", architecture)
    assert len(kernels) == 5 * 5 + 1
    for kernel in kernels:
        kernel.assert_lean()
        assert re.search(r"ld\.global(\.nc)?\.(v\d|[ub]32|[ub]64)", kernel.ptx), kernel.name


def launch_triton():
    from shapesafe._weights.kernels.triton import run

    flags = torch.zeros(8, dtype=torch.int32)
    for source, dtype, scales in TRITON_CASES:
        for slot, (count, first) in enumerate([(1, 0), (4096, 1), (4099, 2**33)]):
            scale = Scale(torch.ones(scales), count, 1, 128 + slot) if scales else None
            values, out = torch.empty(count, dtype=source), torch.empty(count, dtype=dtype)
            run([Job(values, 0, source, out, 0, count, slot, scale, first)], flags)


def test_triton_kernels_are_lean_and_no_size_recompiles_them():
    for kernels in compile_triton(launch_triton).values():
        assert len(kernels) == len(TRITON_CASES)
        for kernel in kernels:
            kernel.assert_lean()


def test_native_code_passes_under_the_sanitizers():
    here = Path(__file__).parent
    assert " passed" in run_sanitized(here / "test_convert.py", here.parent / "stream/test_load.py")
