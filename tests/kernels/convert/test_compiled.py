"""The GPU kernels as real cards would get them, and the C++ under the sanitizers."""

import re
from pathlib import Path

import pytest
import torch

from shapesafe._kernels.convert.plan import BlockScale, Job, plans_for
from tests.support.gpu_compile import ARCHITECTURES, compile_cuda, compile_triton
from tests.support.host_build import run_sanitized

# Between them, every width in and out and every kind of scale.
TRITON_CASES = [
    (torch.float32, torch.bfloat16, 0),
    (torch.bfloat16, torch.float8_e4m3fn, 0),
    (torch.float8_e5m2, torch.float32, 1),
    (torch.float8_e4m3fn, torch.float16, 2),
]


pytestmark = pytest.mark.slow


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_cuda_kernels_are_lean(architecture):
    kernels = compile_cuda("convert", architecture)
    assert len(kernels) == 5 * 5 + 1
    for kernel in kernels:
        kernel.assert_lean()
        # Four fp8 values, the least that a thread reads, are one 32-bit word.
        assert re.search(r"ld\.global\.nc\.(v[24]\.)?[ub]32", kernel.ptx), kernel.name


def launch_triton():
    from shapesafe._kernels.convert.triton import run

    flags = torch.zeros(8, dtype=torch.int32)
    for source, dtype, scales in TRITON_CASES:
        for tag, (count, first) in enumerate([(1, 0), (4096, 1), (4099, 2**33)]):
            scale = BlockScale(torch.ones(scales), count, 1, 128 + tag) if scales else None
            values, out = torch.empty(count, dtype=source), torch.empty(count, dtype=dtype)
            (plan,) = plans_for([Job(values, 0, source, out, 0, count, tag, scale, first)])
            run(plan, flags)


def test_triton_kernels_are_lean_and_no_size_recompiles_them():
    for kernels in compile_triton(launch_triton).values():
        assert len(kernels) == len(TRITON_CASES)
        for kernel in kernels:
            kernel.assert_lean()


def test_native_code_passes_under_the_sanitizers():
    convert = Path(__file__).with_name("test_convert.py")
    load = convert.parents[2] / "weights" / "read" / "test_reader.py"
    # The tests that move pointers about. The exhaustive ones vary only the values.
    output = run_sanitized(
        f"{convert}::test_many_jobs_of_any_length_and_alignment_touch_only_their_own_values",
        f"{convert}::test_each_block_takes_its_own_scale_from_any_start",
        f"{convert}::test_the_range_ends_at_the_largest_finite_value",
        f"{load}::test_tensors_that_span_several_batches_and_buffers",
        f"{load}::test_threads_share_large_tensors",
        f"{load}::test_a_source_over_unaligned_memory_is_cast",
    )
    assert " passed" in output
