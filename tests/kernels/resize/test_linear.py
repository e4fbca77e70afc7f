"""Every backend against `F.interpolate` in float64, on drawn shapes, strides and dtypes."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import shapesafe
from shapesafe._kernels.resize import reference
from tests.align.oracle import interpolated, rand
from tests.kernels.align.test_properties import FLOATS, LAYOUTS, laid_out
from tests.support.tensors import Fenced


def assert_rounded_once(result, expected, backend):
    """Within one rounding of the exact value, and float32's error on the sum."""
    # Torch finds its positions in float32, so the reference is off by a share of the axis's length.
    # A GPU's thread adds a whole box in turn, here up to 15,600 terms. The CPU goes axis by axis.
    sums = {"torch": 2e-5, "cpu": 2e-6}.get(backend.name, 5e-6)
    atol = (1e-12 if result.dtype == torch.float64 else sums) * max(expected.abs().max().item(), 3)
    rtol = torch.finfo(result.dtype).eps / 2
    torch.testing.assert_close(result.cpu().double(), expected.cpu(), rtol=rtol, atol=atol)


def check(backend, tensors, dim, target, align_corners, layout="dense"):
    tensors = [x.requires_grad_() for x in tensors]
    options = {
        "size": tuple(target.values()),
        "dims": tuple(target),
        "align_corners": align_corners,
    }
    result = shapesafe.cat(tensors, dim, resize="linear", **options)
    wide = [x.detach().cpu().double().requires_grad_() for x in tensors]
    expected = torch.cat([interpolated(x, target, align_corners) for x in wide], dim)
    assert result.dtype == tensors[0].dtype
    assert_rounded_once(result.detach(), expected.detach(), backend)
    weights = laid_out(result.shape, layout, result.dtype, backend.device, 9)
    wanted = torch.autograd.grad(expected, wide, weights.cpu().double())
    for got, want in zip(torch.autograd.grad(result, tensors, weights), wanted, strict=True):
        assert_rounded_once(got, want, backend)


@st.composite
def calls(draw):
    rank = draw(st.integers(2, 5))
    dim = draw(st.integers(0, rank - 1))
    free = [axis for axis in range(rank) if axis != dim]
    dims = sorted(draw(st.sets(st.sampled_from(free), min_size=1, max_size=3)))
    wide = draw(st.sampled_from([1, rank - 1]))
    sizes = [st.integers(1, 40 if axis == wide else 20 // rank + 1) for axis in range(rank)]
    base = [draw(size) for size in sizes]
    layout = draw(st.sampled_from([None, "channels_last", *LAYOUTS]))
    recipes = []
    for _ in range(draw(st.integers(1, 3))):
        shape = list(base)
        for axis in [*dims, dim] if draw(st.integers(0, 3)) else [dim]:
            shape[axis] = draw(sizes[axis])
        recipes.append((shape, layout or draw(st.sampled_from(LAYOUTS))))
    return recipes, dim, {axis: base[axis] for axis in dims}


def test_values_and_gradients_are_interpolates(backend):
    @settings(max_examples=backend.draws(200))
    @given(calls(), st.sampled_from(FLOATS), st.booleans(), st.sampled_from(LAYOUTS))
    def check_one(call, dtype, align_corners, layout):
        recipes, dim, target = call
        tensors = [laid_out(*r, dtype, backend.device, seed) for seed, r in enumerate(recipes)]
        check(backend, tensors, dim, target, align_corners, layout)

    with backend.must_run("resize"):
        check_one()


LARGE = [
    ((2, 5, 150, 70), (301, 141)),
    ((2, 40, 33, 47), (130, 95)),
    ((1, 600, 9, 17), (35, 67)),
    ((2, 3, 201, 150), (45, 400)),
    ((2, 9, 1, 2), (120, 130)),
    ((2, 3, 2500), (7001,)),
    ((1, 2, 30_000), (13,)),
    ((1, 9, 20, 23, 21), (39, 47, 41)),
]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dense", "channels_last"])
@pytest.mark.parametrize(("shape", "size"), LARGE, ids=str)
def test_outputs_of_many_tiles_and_threads(backend, layout, shape, size):
    if backend.variant == "triton-interpreted" or backend.name == "torch":
        pytest.skip("the interpreter is too slow, and torch's own positions too coarse")
    for dtype, corners in (torch.float32, False), (torch.bfloat16, True):
        shapes = [shape, (shape[0], 2, *size)]
        tensors = [laid_out(each, layout, dtype, backend.device, 0) for each in shapes]
        with backend.must_run("resize"):
            check(backend, tensors, 1, dict(enumerate(size, 2)), corners, layout)


@pytest.mark.parametrize("align_corners", [False, True])
def test_gradients_to_second_order(backend, align_corners):
    shapes = [(1, 2, 2, 5), (1, 2, 3, 3)]
    inputs = [rand(*s, dtype=torch.float64, device=backend.device).requires_grad_() for s in shapes]

    def joins(up, skip):
        options = {"like": skip, "resize": "linear", "align_corners": align_corners}
        return shapesafe.cat([up, shapesafe.add(up, skip, **options)], 1, **options) ** 2

    # Duals and batched gradients never reach a kernel, so one backend will do for them.
    more = backend.variant == "cpu"
    quick = {"fast_mode": True, "check_undefined_grad": more, "check_batched_grad": more}
    with backend.must_run("resize"):
        assert gradcheck(joins, inputs, check_forward_ad=more, **quick)
        assert gradgradcheck(joins, inputs, check_fwd_over_rev=more, **quick)


@pytest.mark.parametrize(("old", "new"), [(5, 19), (19, 5), (40, 13), (13, 40), (12, 12 * 8)])
def test_a_nan_spreads_no_further_than_in_torch(backend, old, new):
    for place in range(0, old, 1 if backend.name == "cpu" else 4):
        x = torch.ones(1, 1, old, device=backend.device)
        x[..., place] = torch.nan
        ours = shapesafe.fit(x, new, resize="linear")
        theirs = F.interpolate(x, new, mode="linear")
        assert not (ours.isnan() & ~theirs.isnan()).any()
        source = torch.ones(1, 1, new, device=backend.device, requires_grad=True)
        ours, theirs = (
            torch.autograd.grad(y, source, x)[0].isnan()
            for y in (
                shapesafe.fit(source, old, resize="linear"),
                F.interpolate(source, old, mode="linear"),
            )
        )
        assert ours.any() and not (ours & ~theirs).any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [3, 7, 17, 451])
def test_writes_all_of_the_output_and_nothing_else(backend, dtype, width):
    sizes = [(2, width // 2), (3, width), (5, 2 * width), (3, width)]
    tensors = [rand(2, 1 + i, *s, dtype=dtype, device=backend.device) for i, s in enumerate(sizes)]
    expected = torch.cat([interpolated(x.cpu().double(), {2: 3, 3: width}) for x in tensors], 1)
    fenced = Fenced(expected.shape, dtype, backend.device)
    with backend.must_run("resize"), backend.must_run("align"):
        shapesafe.cat(tensors, 1, size=(3, width), resize="linear", out=fenced.tensor)
    fenced.assert_intact()
    torch.testing.assert_close(fenced.tensor.cpu().double(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("align_corners", [False, True])
def test_the_references_backward_for_a_gpu_is_torchs_too(align_corners):
    for old in [(1, 9), (5, 2), (14, 30)]:
        for new in [(1, 1), (7, 7), (29, 4)]:
            x = rand(2, *old, dtype=torch.float64).requires_grad_()
            y = interpolated(x, dict(enumerate(new, 1)), align_corners)
            weights = rand(*y.shape, dtype=torch.float64)
            expected = torch.autograd.grad(y, x, weights)[0]
            torch.testing.assert_close(
                reference.gathered(weights, x.shape, align_corners), expected
            )
