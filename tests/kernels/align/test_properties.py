"""Every backend against the oracle, on drawn shapes, strides, dtypes and options."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shapesafe
from tests.align.oracle import fitted, rand
from tests.support.tensors import assert_identical

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.bool, torch.uint8, torch.int16, torch.int64, torch.uint32]
DTYPES += [torch.complex64, torch.complex128, torch.float8_e4m3fn]
LAYOUTS = ["dense", "dense", "channels_last", "cropped", "stepped", "reversed", "expanded"]

rules = st.fixed_dictionaries(
    {
        "anchor": st.sampled_from(["start", "center", "end"]),
        "fill": st.sampled_from([0, 1, "replicate", "reflect"]),
        "resize": st.sampled_from([None, None, None, "nearest"]),
    }
)


def laid_out(shape, layout, dtype, device, seed):
    def make(*sizes):
        return rand(*sizes, dtype=dtype, device=device, seed=seed)

    if layout == "channels_last" and len(shape) > 2:
        return make(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    if layout == "cropped":
        return make(*(n + 1 for n in shape))[(slice(1, None),) * len(shape)]
    if layout == "stepped":
        return make(*shape[:-1], 2 * shape[-1])[..., ::2]
    if layout == "reversed":
        return make(*shape[::-1]).permute(*reversed(range(len(shape))))
    if layout == "expanded":
        return make(*shape[:-1], 1).expand(shape)
    return make(*shape)


@st.composite
def calls(draw, dtypes, operands, joined):
    """Operands' recipes, the axis of the join, and the target's sizes by axis."""
    rank = draw(st.integers(2 if joined else 1, 5))
    dim = draw(st.integers(0, rank - 1)) if joined else None
    free = [axis for axis in range(rank) if axis != dim]
    dims = sorted(draw(st.sets(st.sampled_from(free), min_size=1, max_size=3)))
    sizes = [st.integers(1, 40 if axis == rank - 1 else 14 // rank + 1) for axis in range(rank)]
    base = [draw(size) for size in sizes]
    layout = draw(st.sampled_from([None, *LAYOUTS]))
    recipes = []
    for _ in range(draw(operands)):
        shape = list(base)
        for axis in [*dims, *([dim] if joined else [])]:
            near = st.integers(max(base[axis] - 1, 1), base[axis] + 1)
            shape[axis] = draw(near | sizes[axis])
        recipes.append((shape, layout or draw(st.sampled_from(LAYOUTS))))
    return recipes, draw(st.sampled_from(dtypes)), dim, {axis: base[axis] for axis in dims}


def build(call, rule, device):
    recipes, dtype, _, target = call
    tensors = [laid_out(*recipe, dtype, device, seed) for seed, recipe in enumerate(recipes)]
    options = dict(size=tuple(target.values()), dims=tuple(target), tolerance=math.inf, **rule)
    return tensors, options


def expected_parts(tensors, target, rule):
    return [fitted(x, [target.get(a, n) for a, n in enumerate(x.shape)], **rule) for x in tensors]


def check_many(backend, check, *strategies, left_to_reference=lambda call, rule: False):
    """`left_to_reference(call, rule)` says which draws a kernel need not take."""

    def check_one(drawn):
        too_wide = backend.name == "triton" and drawn[0][1] == torch.complex128
        with backend.falls_back(too_wide or left_to_reference(*drawn[:2])):
            check(*drawn)

    with backend.must_run():
        settings(max_examples=backend.draws(150))(given(st.tuples(*strategies))(check_one))()


def test_cat_equals_the_oracle(backend):
    def check(call, rule):
        tensors, options = build(call, rule, backend.device)
        expected = torch.cat(expected_parts(tensors, call[3], rule), call[2])
        assert_identical(shapesafe.cat(tensors, call[2], **options), expected)

    check_many(backend, check, calls(DTYPES, st.sampled_from([1, 2, 2, 3, 10]), True), rules)


def test_add_equals_the_oracle(backend):
    def check(call, rule):
        tensors, options = build(call, rule, backend.device)
        a, b = expected_parts(tensors, call[3], rule)
        assert_identical(shapesafe.add(*tensors, **options), a + b)

    check_many(
        backend,
        check,
        calls([*FLOATS, *FLOATS, torch.int16], st.just(2), False),
        rules,
        left_to_reference=lambda call, rule: call[1] == torch.int16,
    )


def test_align_equals_the_oracle(backend):
    def check(call, rule):
        tensors, options = build(call, rule, backend.device)
        results = shapesafe.align(*tensors, **options)
        for result, expected in zip(results, expected_parts(tensors, call[3], rule), strict=True):
            assert_identical(result, expected)

    check_many(backend, check, calls(DTYPES, st.integers(1, 2), False), rules)


def test_gradients_equal_the_oracles(backend):
    def check(call, rule, layout):
        tensors, options = build(call, rule, backend.device)
        tensors = [x.requires_grad_() for x in tensors]
        result = shapesafe.cat(tensors, call[2], **options)
        # Whole numbers, so that a sum in any order is exact, and is rounded once.
        weights = laid_out(result.shape, layout, torch.int16, backend.device, 9).to(result.dtype)
        wide = [x.detach().double().requires_grad_() for x in tensors]
        oracle = torch.cat(expected_parts(wide, call[3], rule), call[2])
        expected = torch.autograd.grad(oracle, wide, weights.double())
        for got, want in zip(torch.autograd.grad(result, tensors, weights), expected, strict=True):
            assert_identical(got, want.to(got.dtype))

    check_many(
        backend,
        check,
        calls(FLOATS, st.integers(1, 2), True),
        rules,
        st.sampled_from(LAYOUTS),
        left_to_reference=lambda call, rule: rule["fill"] == "reflect" and not rule["resize"],
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", ["dense", "channels_last"])
@pytest.mark.parametrize("width", [7, 61, 5001])
@pytest.mark.slow
def test_outputs_large_enough_for_threads_and_long_rows(backend, dtype, layout, width):
    if backend.variant == "triton-interpreted":
        pytest.skip("too slow in the interpreter, which has no threads to test")
    height = 9000 // width + 2
    skip = laid_out((3, 5, height, width), layout, dtype, backend.device, 0)
    crop, pad, low = (height + 1, width + 1), (height - 1, width - 1), (height // 2, width // 2)
    for size, rule in [(crop, {}), (pad, {}), (pad, {"fill": 0}), (low, {"resize": "nearest"})]:
        up = laid_out((3, 5, *size), layout, dtype, backend.device, 1).requires_grad_()
        wide = up.detach().double().requires_grad_()
        expected = fitted(wide, skip.shape, **rule)
        with backend.must_run():
            joined = shapesafe.cat([up, skip], 1, like=skip, **rule)
        assert_identical(joined, torch.cat([expected.to(dtype), skip], 1))
        assert_identical(shapesafe.add(skip, up, like=skip, **rule), expected.to(dtype) + skip)
        weights = (joined.detach() * 4).round()
        (gradient,) = torch.autograd.grad(joined, up, weights)
        (wanted,) = torch.autograd.grad(expected, wide, weights[:, :5].double())
        assert torch.equal(gradient, wanted.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_add_rounds_every_16_bit_value_as_torch_does(backend, dtype):
    a = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 1, 256, 256).to(backend.device)
    b = torch.cat([a.flatten().roll(1031).view_as(a), a[:, :, :1]], 2)
    with backend.must_run():
        result = shapesafe.add(a, b, like=a)
    torch.testing.assert_close(result, a + b[:, :, :256], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize(
    "size", [(7,), (2, 3), (7, 7), (5, 33), (3, 5, 7), (2, 125), (9, 125)], ids=str
)
@pytest.mark.parametrize("layout", ["dense", "cropped"])
def test_many_small_planes_at_every_alignment(backend, dtype, size, layout):
    if backend.variant not in ("cpu", "cpu-portable", "torch"):
        pytest.skip("only a CPU has its own code for many planes")
    skip = rand(2, 19, *size, dtype=dtype)
    for gap in (-1, 1, 4):
        up = laid_out((2, 17, *(n + gap for n in size)), layout, dtype, "cpu", 1)
        for rule in ({"fill": 9}, {}, {"fill": "reflect"}, {"resize": "nearest"}):
            expected = torch.cat([skip, fitted(up, (2, 17, *size), **rule)], 1)
            joined = shapesafe.cat([skip, up], 1, like=skip, tolerance=math.inf, **rule)
            assert_identical(joined, expected)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, *FLOATS, torch.complex128], ids=lambda dtype: str(dtype)[6:]
)
@pytest.mark.slow
def test_rows_of_every_width_through_each_kind_of_program(backend, dtype):
    if backend.name != "cpu":
        pytest.skip("only the CPU has row programs")
    nearest = {"resize": "nearest"}
    for width in range(2, 140 // dtype.itemsize + 3):
        skip = rand(1, 6, 5, width, dtype=dtype)
        changes = [(width + gap, rule) for gap in (1, -1) for rule in ({"fill": 9}, {})]
        changes += [(width - 1, {"anchor": "end", "fill": fill}) for fill in (9, "reflect")]
        changes += [(old, nearest) for old in {width // 2, -(-width // 2), width // 3 + 1}]
        for old, rule in [*changes, (width // 2, {}), (width, {"fill": 9})]:
            up = rand(1, 6, 3, old, dtype=dtype, seed=1)
            expected, options = fitted(up, skip.shape, **rule), dict(tolerance=math.inf, **rule)
            joined = shapesafe.cat([skip, up], 1, like=skip, **options)
            assert_identical(joined, torch.cat([skip, expected], 1))
            with backend.falls_back(dtype not in FLOATS):
                assert_identical(shapesafe.add(up, skip, like=skip, **options), expected + skip)


@pytest.mark.parametrize("shape", [(1, 1, 26), (1, 1, 1, 1, 26)], ids=str)
def test_nearest_in_float64_picks_as_in_float32_and_its_gradient_follows(backend, shape):
    x = torch.arange(26.0, dtype=torch.float64, device=backend.device).view(shape).requires_grad_()
    picked = shapesafe.fit(x, 22, dims=-1, resize="nearest").flatten()[11]
    assert picked == 12
    assert torch.autograd.grad(picked, x)[0].flatten().nonzero().tolist() == [[12]]
