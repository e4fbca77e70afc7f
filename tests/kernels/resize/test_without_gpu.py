"""What can be proved of the GPU kernels with no GPU: code quality, cost and 64-bit offsets."""

import math
import sys

import pytest
import torch

import shapesafe
from benchmarks import instructions
from shapesafe._kernels.resize.plan import plan_resize
from tests.align.oracle import interpolated, rand
from tests.kernels.align.test_without_gpu import far_apart
from tests.kernels.resize.test_linear import assert_rounded_once
from tests.support import gpu_compile, host_build


def test_reads_past_two_to_the_31(backend):
    values = rand(3, 4, 18, dtype=torch.half, device=backend.device)
    far, near = far_apart(values, backend.device), values[:, :3, :7].clone().requires_grad_()
    wide = near.detach().cpu().double().requires_grad_()
    with backend.must_run("resize"):
        grown = shapesafe.fit(far, (5, 19), resize="linear")
        (gradient,) = torch.autograd.grad(shapesafe.fit(near, (4, 18), resize="linear"), near, far)
    assert_rounded_once(grown, interpolated(values.cpu().double(), {1: 5, 2: 19}), backend)
    (wanted,) = torch.autograd.grad(interpolated(wide, {1: 4, 2: 18}), wide, values.cpu().double())
    assert_rounded_once(gradient, wanted, backend)


def test_an_axis_of_one_element_may_have_any_stride(backend):
    x = rand(5, device=backend.device).as_strided((1, 5), (2**40, 1))
    with backend.must_run("resize"):
        assert torch.equal(shapesafe.fit(x, (2, 5), resize="linear"), x.expand(2, 5))


@pytest.mark.slow
def test_the_cpp_and_cuda_code_is_clean_under_the_sanitizers():
    assert " passed" in host_build.run_sanitized("tests/kernels/resize/test_linear.py")


@pytest.mark.parametrize("architecture", gpu_compile.CUDA_ARCHITECTURES)
@pytest.mark.slow
def test_cuda_compiles_to_wide_stores_with_no_spills_within_the_budget(architecture):
    kernels = gpu_compile.compile_cuda("resize", architecture)
    assert len(kernels) == 2 * 4
    for kernel in kernels:
        kernel.assert_lean()
        assert "atom." not in kernel.ptx and "red." not in kernel.ptx.replace(".pred", "")
    if architecture == 90:  # Here, since it takes the same compilation.
        pytest.importorskip("triton", "3.6", reason="needs the disassembler that Triton 3.6 ships")
        assert instructions.report("resize", ["cuda"], quick=True)


def launch_triton_at_many_sizes():
    from shapesafe._kernels.resize import triton

    for transposed in False, True:
        for shape, offset in ((2, 3, 15, 17), 0), ((1, 16, 1, 32), 0), ((5, 8, 3, 5, 451), 1):
            x = torch.empty(math.prod(shape) + offset, dtype=torch.half)[offset:].view(shape)
            out = x.new_empty(*shape[:2], *(2 * n - 1 for n in shape[2:]))
            place = out.shape, out.stride(), 0
            plan = plan_resize(x.shape, x.stride(), x.dtype, *place, transposed, bool(offset))
            triton.run(plan, out, x)


@pytest.mark.slow
def test_triton_compiles_once_for_all_sizes_to_wide_stores():
    for kernels in gpu_compile.compile_triton(launch_triton_at_many_sizes).values():
        assert [kernel.name for kernel in kernels] == ["resize", "resize"]
        for kernel in kernels:
            kernel.assert_lean()


@pytest.mark.slow
def test_tritons_machine_code_is_right_and_within_the_budget():
    pytest.importorskip("triton", minversion="3.6", reason="needs Triton 3.6 or later")
    command = [sys.executable, instructions.__file__, "resize", "--backend=triton", "--quick"]
    table = host_build.run(command, env=host_build.tool_environment(TRITON_INTERPRET="0"))
    assert table.count("times to") == 2
