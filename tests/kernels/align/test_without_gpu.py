"""What can be proved of the GPU kernels with no GPU: code quality, cost and 64-bit offsets."""

import math
import sys

import pytest
import torch

import shapesafe
from benchmarks import instructions
from shapesafe._kernels.align.plan import AxisRule, Change, lay_out
from shapesafe._runtime.tensors import describe
from tests.align.oracle import fitted, rand
from tests.support import gpu_compile, host_build
from tests.support.tensors import assert_identical


def far_apart(values, device):
    """`values`, (3, H, W), with planes 2^30 elements apart. Untouched pages take no memory."""
    stride = 2**30 + 8
    storage = torch.empty(2 * stride + values[0].numel(), dtype=values.dtype, device=device)
    return storage.as_strided(values.shape, (stride, *values.stride()[1:])).copy_(values)


@pytest.mark.parametrize(
    "rule", [{"fill": 0}, {}, {"fill": "reflect"}, {"resize": "nearest"}], ids=str
)
def test_reads_past_two_to_the_31(backend, rule):
    values = (rand(3, 4, 18) * 9).round().half().to(backend.device)
    far, near = far_apart(values, backend.device), values[:, :3, :17].clone().requires_grad_()
    options = dict(size=(5, 19), dims=(1, 2), tolerance=math.inf, **rule)
    expected = fitted(values, (3, 5, 19), **rule)
    with backend.must_run():
        assert_identical(shapesafe.cat([far, far], 0, **options), torch.cat([expected] * 2))
        assert_identical(shapesafe.add(far, far, **options), expected * 2)
    padded = shapesafe.fit(near, (4, 18), **{"fill": "replicate", **rule})
    with backend.falls_back(rule == {"fill": "reflect"}):
        (gradient,) = torch.autograd.grad(padded, near, far)
    (wanted,) = torch.autograd.grad(fitted(near, (3, 4, 18), **rule), near, values)
    assert torch.equal(gradient, wanted)


def test_an_axis_of_one_element_may_have_any_stride(backend):
    x = rand(5, device=backend.device).as_strided((1, 5), (2**40, 1))
    with backend.must_run():
        assert_identical(shapesafe.fit(x, (2, 5), fill="replicate"), x.expand(2, 5))


@pytest.mark.slow
def test_the_cpp_and_cuda_code_is_clean_under_the_sanitizers():
    report = host_build.run_sanitized(
        "tests/kernels/align/test_properties.py",
        "tests/kernels/align/test_bounds.py",
        "--deselect=tests/kernels/align/test_bounds.py::test_a_fold_finds",  # Only values vary.
    )
    assert " passed" in report


@pytest.mark.parametrize("architecture", gpu_compile.CUDA_ARCHITECTURES)
@pytest.mark.slow
def test_cuda_compiles_to_wide_stores_with_no_spills_within_the_budget(architecture):
    kernels = gpu_compile.compile_cuda("align", architecture)
    assert len(kernels) == 2 * (5 + 4 + 4)
    for kernel in kernels:
        kernel.assert_lean()
    if architecture == 90:  # Here, since it takes the same compilation.
        pytest.importorskip("triton", "3.6", reason="needs the disassembler that Triton 3.6 ships")
        assert instructions.report("align", ["cuda"], quick=True)


def launch_triton_at_many_sizes():
    from shapesafe._kernels.align import triton

    variants = [("copy", "constant", torch.half), ("add", "replicate", torch.float)]
    for op, mode, dtype in [*variants, ("fold", "nearest", torch.half)]:
        # Each merges its axes in another way, and the last operand does not start on 16 bytes.
        for shape, offset in ((2, 3, 15, 17), 0), ((1, 16, 1, 32), 0), ((5, 8, 3, 5, 451), 1):
            grown = *shape[:2], shape[2] + 1, *shape[3:]
            up = torch.empty(math.prod(grown) + offset, dtype=dtype)[offset:].view(grown)
            tensors = [up] if op == "fold" else [up, torch.empty(shape, dtype=dtype)]
            dim = 1 if op == "copy" else None
            plan = lay_out(
                Change(op, dim, AxisRule("end", mode), (shape,) * len(tensors), dtype),
                describe(tensors),
            )
            triton.run(plan, torch.empty(plan.shape, dtype=dtype), tensors)


@pytest.mark.slow
def test_triton_compiles_once_for_all_sizes_to_wide_stores():
    for kernels in gpu_compile.compile_triton(launch_triton_at_many_sizes).values():
        assert [kernel.name for kernel in kernels] == ["gather", "gather", "fold"]
        for kernel in kernels:
            kernel.assert_lean()


@pytest.mark.slow
def test_tritons_machine_code_is_right_and_within_the_budget():
    pytest.importorskip("triton", minversion="3.6", reason="needs Triton 3.6 or later")
    command = [sys.executable, instructions.__file__, "align", "--backend=triton", "--quick"]
    table = host_build.run(command, env=host_build.tool_environment(TRITON_INTERPRET="0"))
    assert table.count("16 |") + table.count("channels-last |") == 4
