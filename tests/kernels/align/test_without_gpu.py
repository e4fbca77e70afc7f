"""What can be proved of the GPU kernels with no GPU: bounds, code quality and 64-bit offsets."""

import math

import pytest
import torch

import shapesafe
from shapesafe._kernels.align.plan import Change, Rule, lay_out
from shapesafe._runtime.tensors import describe
from tests.align.oracle import fitted, rand
from tests.support import gpu_compile, host_build
from tests.support.tensors import Fenced, assert_identical


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("count", "width"), [(2, 3), (2, 7), (2, 17), (2, 451), (11, 17)])
def test_writes_all_of_the_output_and_nothing_else(backend, dtype, count, width):
    tensors = [
        rand(2, 1 + i % 3, 3 + i % 2, width - 1 + i % 3, dtype=dtype, device=backend.device)
        for i in range(count)
    ]
    expected = torch.cat([fitted(x, (2, x.shape[1], 3, width)) for x in tensors], 1)
    fenced = Fenced(expected.shape, dtype, backend.device)
    with backend.must_run():
        shapesafe.cat(tensors, 1, size=(3, width), out=fenced.tensor)
    assert_identical(fenced.tensor, expected)
    fenced.assert_intact()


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


@pytest.mark.slow
def test_the_cpp_and_cuda_code_is_clean_under_the_sanitizers():
    report = host_build.run_sanitized(
        "tests/kernels/align/test_properties.py",
        f"{__file__}::test_writes_all_of_the_output_and_nothing_else",
    )
    assert " passed" in report


@pytest.mark.parametrize("architecture", gpu_compile.ARCHITECTURES)
@pytest.mark.slow
def test_cuda_compiles_to_wide_stores_with_no_spills(architecture):
    kernels = gpu_compile.compile_cuda("align", architecture)
    assert len(kernels) == 2 * (5 + 4 + 4)
    for kernel in kernels:
        if "Fold" in kernel.name:  # It reads more than it writes, and stores single elements.
            assert (kernel.stack_bytes, kernel.spill_bytes) == (0, 0), kernel.name
        else:
            kernel.assert_lean()


def launch_triton_at_many_sizes():
    from shapesafe._kernels.align import triton

    variants = [("copy", "constant", torch.half), ("copy", "nearest", torch.float)]
    variants += [("add", "replicate", torch.bfloat16), ("fold", "nearest", torch.half)]
    for op, mode, dtype in variants:
        for height, width in [(15, 17), (16, 32), (61, 451)]:
            shape = (2, 3, height, width)
            up = torch.empty(2, 3, height + 1, width + 1, dtype=dtype)
            tensors = [up] if op == "fold" else [up, torch.empty(shape, dtype=dtype)]
            dim = 1 if op == "copy" else None
            plan = lay_out(
                Change(op, dim, Rule("end", mode), (shape,) * len(tensors), dtype),
                describe(tensors),
            )
            triton.run(plan, torch.empty(plan.shape, dtype=dtype), tensors)


@pytest.mark.slow
def test_triton_compiles_once_for_all_sizes_to_wide_stores():
    for kernels in gpu_compile.compile_triton(launch_triton_at_many_sizes).values():
        assert [kernel.name for kernel in kernels] == ["gather"] * 3 + ["fold"]
        for kernel in kernels[:3]:
            kernel.assert_lean()
        assert (kernels[3].stack_bytes, kernels[3].spill_bytes) == (0, 0)
