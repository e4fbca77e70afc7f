"""A kernel writes all that is its own and nothing else, on each of its paths."""

import math

import pytest
import torch

import shapesafe
from shapesafe._kernels.align import ALIGN
from shapesafe._kernels.align.plan import AxisRule, Change, lay_out
from shapesafe._runtime.launch import launch
from shapesafe._runtime.tensors import describe
from tests.align.oracle import fitted, rand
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


def whole_numbers(shape, backend, channels_last=False, offset=0):
    """In float16, `offset` elements past 16 bytes. Their sums are exact in any order."""
    x = rand(math.prod(shape) + offset, dtype=torch.int16).half().to(backend.device)[offset:]
    return x.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if channels_last else x.view(shape)


def run_fenced(backend, change, tensors):
    """The output, whose bytes were all `Fenced.MARK`."""
    plan = lay_out(change, describe(tensors))
    fenced = Fenced(plan.shape, plan.dtype, backend.device)
    out = fenced.tensor.as_strided(plan.shape, plan.strides)
    with backend.must_run():
        launch(ALIGN, backend.device, plan, out, tensors)
    fenced.assert_intact()
    return out


def marks(shape):
    return Fenced(shape, torch.half).tensor


@pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels_last"])
@pytest.mark.parametrize("channels", [3, 24], ids=["unaligned", "aligned"])
@pytest.mark.parametrize("places", ["-x", "x-", "x-x", "-x-x-", "xxxxxxxxx-x"])
def test_never_writes_to_the_place_of_a_linear_resize(backend, channels_last, channels, places):
    shape = (2, channels, 7, 9) if len(places) < 9 else (2, channels, 3, 3)
    shapes = {"x": shape, "-": (2, channels, 2, 2)}
    tensors = [whole_numbers(shapes[x], backend, channels_last) + i for i, x in enumerate(places)]
    change = Change("copy", 1, AxisRule("center", "linear"), (shape,) * len(places), torch.half)
    expected = [x.cpu() if x.shape == shape else marks(shape) for x in tensors]
    assert_identical(run_fenced(backend, change, tensors), torch.cat(expected, 1))


@pytest.mark.parametrize("op", ["copy", "add", "fold"])
def test_writes_nothing_where_a_linear_resize_has_the_whole_output(backend, op):
    if op != "copy" and backend.name not in ("cuda", "triton"):
        pytest.skip("no call makes this plan, and only the GPU backends allow for it")
    shape, resized = (2, 8, 5, 7), whole_numbers((2, 8, 3, 4), backend)
    tensors = [whole_numbers(shape, backend), resized] if op == "add" else [resized]
    change = Change(op, None, AxisRule("center", "linear"), (shape,) * len(tensors), torch.half)
    assert_identical(run_fenced(backend, change, tensors), marks(shape))


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("op", ["copy", "add"])
def test_whole_chunks_come_from_sources_at_any_address(backend, op, offset):
    shape = 2, 16, 9, 9
    up, skip = (whole_numbers((2, 16, n, n), backend, True, offset) for n in (8, 9))
    dim, rule = 1 if op == "copy" else None, AxisRule("center", "constant", 7.0, "7.0")
    out = run_fenced(backend, Change(op, dim, rule, (shape, shape), torch.half), [up, skip])
    padded = fitted(up, shape, fill=7)
    assert_identical(out, torch.cat([padded, skip], 1) if op == "copy" else padded + skip)


def gradient_of(shape, gradient, mode):
    x = torch.zeros(shape, dtype=torch.double, requires_grad=True)
    grown = fitted(x, gradient.shape, resize="nearest" if mode == "nearest" else None)
    return torch.autograd.grad(grown, x, gradient.double().cpu())[0].half()


@pytest.mark.parametrize(("mode", "sizes"), [("replicate", (4, 7, 3)), ("nearest", (5, 9, 3))])
@pytest.mark.parametrize(
    ("channels", "channels_last", "offset"),
    [(3, False, 0), (16, False, 0), (19, False, 1), (19, True, 0), (24, True, 0), (24, True, 1)],
)
def test_a_fold_in_each_kind_of_group(backend, mode, sizes, channels, channels_last, offset):
    shape = 2, channels, 3, 5, 4
    gradient = whole_numbers((2, channels + 8, *sizes), backend, channels_last, offset)[:, 8:]
    change = Change("fold", None, AxisRule("center", mode), (shape,), torch.half)
    assert_identical(run_fenced(backend, change, [gradient]), gradient_of(shape, gradient, mode))


@pytest.mark.parametrize(("old", "new"), [(2**20, 2**21 - 1), (2**21 - 1, 1_398_103)])
@pytest.mark.slow
def test_a_fold_finds_the_copies_of_a_map_that_float32_rounds(backend, old, new):
    if backend.variant not in ("cuda-host", "cuda-gpu", "triton-gpu"):
        pytest.skip("only the GPU kernels guess, and the interpreter would take minutes")
    gradient = whole_numbers((new,), backend)
    change = Change("fold", None, AxisRule("start", "nearest"), ((old,),), torch.half)
    out = run_fenced(backend, change, [gradient])
    assert_identical(out, gradient_of((old,), gradient, "nearest"))
