"""What can be shown of the GPU kernels with no GPU."""

import os

import pytest
import torch

import shapesafe
from shapesafe._kernels.span.plan import Pattern, Rows, SpanPlan, Values
from tests.support import backends, gpu_compile, host_build

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("architecture", gpu_compile.CUDA_ARCHITECTURES)
def test_the_cuda_kernel_is_lean_and_keeps_its_assert(architecture):
    (kernel,) = gpu_compile.compile_cuda("span", architecture)
    kernel.assert_lean()
    assert "__assertfail" in kernel.ptx
    assert ".shared" not in kernel.ptx


def launch_many_sizes():
    from shapesafe._kernels.span import triton

    for documents in None, 3:
        for batch, keys, dtype in (1, 1, torch.bool), (16, 64, torch.half), (3, 214, torch.float64):
            integer = {1: torch.int64, 16: torch.int32, 3: torch.uint8}[batch]
            lengths = torch.zeros((batch + 1, 3) if documents else batch + 1, dtype=integer)[1:]
            rows = Rows(lengths, q_start=keys if documents or batch == 1 else lengths)
            shape, pattern = (batch, keys, keys), Pattern(right=keys % 2, documents=documents)
            plan = SpanPlan(batch, 1, keys, keys, keys, pattern, Values(dtype, 0, 1, True))
            triton.run(plan, rows, torch.empty(shape, dtype=dtype))


def test_the_triton_kernel_is_lean_keeps_its_assert_and_ignores_sizes_and_types():
    compiled = gpu_compile.compile_triton(launch_many_sizes)
    assert set(compiled) == set(gpu_compile.ARCHITECTURES)
    for kernels in compiled.values():
        assert len(kernels) == 2  # Sequences and documents.
        for kernel in kernels:
            kernel.assert_lean()
            assert kernel.ptx.count("call.uni") == 1
            assert "__assertfail" in kernel.ptx


def test_the_native_kernels_pass_under_the_sanitizers():
    holes = "tests/masks/test_holes.py::test_each_consumer_sees_just_the_real_keys"
    assert " passed" in host_build.run_sanitized("tests/kernels/span/test_kernel.py", holes)


# Two sequences of 32,773 tokens: the last rows lie past 2**31.
WIDTH = 2**15 + 5
LENGTHS = [7, WIDTH - 3]


def assert_last_rows_are_right(out):
    query, key = torch.arange(WIDTH - 8, WIDTH)[:, None], torch.arange(WIDTH)
    assert (2 * WIDTH - 8) * WIDTH > 2**31
    assert torch.equal(out[1, 0, -8:].cpu(), (key <= query) & (key < LENGTHS[1]))


@pytest.mark.parametrize("variant", ["cpu", "cuda-host", *backends.ON_GPU])
def test_writes_at_offsets_past_two_to_the_31(variant):
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 6 << 30:
        pytest.skip("needs 6 GB of memory")
    with backends.force(variant) as backend, backend.must_run():
        lengths = torch.tensor(LENGTHS, device=backend.device)
        out = shapesafe.attention_mask(lengths, WIDTH, causal=True).sdpa()
    assert_last_rows_are_right(out)


def test_tritons_last_programs_write_at_offsets_past_two_to_the_31(monkeypatch):
    with backends.force("triton-interpreted"):
        from triton.runtime.interpreter import interpreter_builder

        from shapesafe._kernels.span import triton
        from shapesafe._runtime import triton_launch

        # The interpreter would take an hour over the whole grid, so it runs the end alone.
        interpret, count, skipped = triton_launch._interpret, 20, []

        def interpret_the_end(variant, programs, *rest):
            skipped.append(programs - count)
            interpret(variant, count, *rest)

        def set_program(x, y, z):
            interpreter_builder.grid_idx = skipped[0] + x, y, z

        monkeypatch.setattr(triton_launch, "_interpret", interpret_the_end)
        monkeypatch.setattr(interpreter_builder, "set_grid_idx", set_program)
        shape = 2, 1, WIDTH, WIDTH
        plan = SpanPlan(
            2, 1, WIDTH, WIDTH, WIDTH, Pattern(right=0), Values(torch.bool, 1, 0, False)
        )
        out = torch.empty(shape, dtype=torch.bool)
        triton.run(plan, Rows(torch.tensor(LENGTHS)), out)
    assert_last_rows_are_right(out)
