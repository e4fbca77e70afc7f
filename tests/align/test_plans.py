"""No result depends on an earlier call, or on whether C++ or Python planned it."""

import contextlib
import math
import random

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from shapesafe import ShapeError, add, align, cat, fit, use_backend
from shapesafe._align import plans
from shapesafe._align.options import parse_options
from shapesafe._runtime import extension
from shapesafe._runtime.kernel import launches
from shapesafe._runtime.tensors import describe
from tests.align.oracle import fitted, rand
from tests.support.tensors import assert_identical

UP, SKIP = rand(2, 3, 4, 4), rand(2, 3, 5, 5)


def ours(up, skip=SKIP):
    parts = [cat([up, skip], 1), add(up, skip), *align(up, skip), fit(up, like=skip, fill=0.5)]
    return torch.cat([*parts, cat([skip, up, skip + 1], 1, anchor="end")], 1)


def oracle(up, skip=SKIP):
    end, half = fitted(up, skip.shape, "end"), fitted(up, skip.shape, fill=0.5)
    up = fitted(up, skip.shape)
    return torch.cat([up, skip, up + skip, up, skip, half, skip, end, skip + 1], 1)


@pytest.fixture(autouse=True)
def remembered():
    ours(UP)


def test_the_second_call_is_not_planned_and_reads_the_new_data():
    misses = plans.cached.cache_info().misses
    assert_identical(ours(UP * 2, SKIP + 1), oracle(UP * 2, SKIP + 1))
    assert plans.cached.cache_info().misses == misses


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.double(),
        lambda x: x.transpose(2, 3),
        lambda x: x[:1].expand_as(x),
        torch._neg_view,
    ],
)
def test_another_kind_of_tensor_with_the_same_shape(change):
    assert_identical(ours(change(UP)), oracle(change(UP)))


def test_gradients_and_grad_mode():
    up = UP.clone().requires_grad_()
    for enabled in (False, True, False, True):
        with torch.set_grad_enabled(enabled):
            assert ours(up).requires_grad == enabled


def test_transforms_and_tracers():
    expected = torch.func.jvp(oracle, (UP,), (UP,))[1]
    with forward_ad.dual_level():
        assert_identical(
            forward_ad.unpack_dual(ours(forward_ad.make_dual(UP, UP))).tangent, expected
        )
    assert_identical(torch.func.vmap(ours)(UP[None])[0], oracle(UP))
    for options in ({}, {"pre_dispatch": True}):
        ours(UP)
        assert_identical(make_fx(lambda x: ours(x), **options)(UP)(UP * 2), oracle(UP * 2))


def test_other_options_are_other_calls():
    assert cat([UP, SKIP], 1, like=UP).shape[2:] == (4, 4)
    assert cat([UP, SKIP], 1, like=SKIP).shape[2:] == (5, 5)
    assert not cat([UP, SKIP], 1, fill=0)[:, :3, -1].any()
    zeros = torch.full_like(SKIP, -0.0)
    assert [add(UP, zeros, fill=f)[0, 0, -1, -1].signbit() for f in (0, -0.0)] == [False, True]
    assert [fit(UP, 5, fill=f)[0, 0, -1, -1].signbit() for f in (0.0, -0.0)] == [False, True]
    with pytest.raises(ShapeError):
        cat([UP, SKIP], 0)


def test_the_memory_is_bounded():
    for size in range(3, 1200, 2):
        fit(torch.ones(1, 1, size), size + 1)
    assert plans.cached.cache_info().currsize <= 256


@pytest.mark.parametrize("width", [3, 4])
def test_an_unrelated_mismatch_does_not_change_a_later_result(width):
    def outcome():
        parts = [torch.ones(1, 1, 3), torch.ones(1, 1, width).to(torch.float8_e4m3fn)]
        try:
            with torch.autocast("cpu", torch.bfloat16):
                return cat(parts, 1).dtype
        except RuntimeError as error:
            return str(error)

    for _ in range(100):
        cat([SKIP, SKIP], 1)
    before = outcome()
    cat([UP, SKIP], 1)
    assert outcome() == before


def random_call(rng):
    function = rng.choice(["cat", "cat", "add", "align", "fit"])
    base = [rng.choice([1, 2, 3, 4, 6, 7]) for _ in range(rng.randint(1, 5))]

    def tensor():
        shape = [n + rng.choice([-1, 1, 1, 3]) * (rng.random() < i / 8) for i, n in enumerate(base)]
        order = rng.choice([range(len(base)), [0, *range(2, len(base)), 1][: len(base)]])
        return torch.empty_permuted(shape, list(order))

    def sizes():
        return rng.choice([4, tuple(base[2:]), tuple(base[-1:]), tuple(base[-2:])])

    tensors = [tensor() for _ in range({"add": 2, "fit": 1}.get(function, rng.randint(1, 3)))]
    target = rng.choice(["like", "size", "multiple" if function == "fit" else None])
    like = tensor() if target == "like" else None
    size = rng.choice([sizes(), sizes(), "min", "max"][: 2 if function == "fit" else 4])
    options = parse_options(
        like,
        size if target == "size" else None,
        rng.choice([None, None, None, -1, (2, 3), (-1, -2), (1, 2), (0, 0)]),
        "center",
        rng.choice([0.5, "replicate"]),
        rng.choice([None, None, "nearest", "linear"]),
        None
        if function == "fit"
        else rng.choice([None, None, 0, 1, *[2, math.inf] * bool(target)]),
        False,
    )._replace(multiple=sizes() if target == "multiple" else None)
    dim = rng.choice([1, 1, 1, 0, -1, 5]) if function == "cat" else None
    return function, describe(tensors), dim, None if like is None else like.shape, options


def test_cpp_plans_as_python_does_or_leaves_the_call_to_it(monkeypatch):
    rng, module, planned = random.Random(0), extension.module, 0
    monkeypatch.setattr(extension, "module", None)
    for _ in range(6000):
        call = random_call(rng)
        native = module.align_plan(plans.AlignPlan, plans._rule_for, *call)
        with contextlib.nullcontext() if native else contextlib.suppress(ShapeError, ValueError):
            assert native in (None, plans._plan_for_kernel(*call)), call
        planned += bool(native and any(native))
    assert planned > 500


@pytest.mark.parametrize("rule", [{}, {"fill": 0}, {"fill": "reflect", "anchor": "end"}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.int64, torch.complex128])
def test_the_usual_cat_needs_no_plan_in_python(monkeypatch, rule, dtype):
    up, skip = rand(2, 3, 41, 43).to(dtype), rand(2, 3, 42, 41).to(dtype)
    with use_backend("torch"):
        expected = cat([up, skip], 1, like=skip, **rule)
    monkeypatch.setattr(plans, "cached", None)
    before = launches()["cpu"]
    assert_identical(cat([up, skip], 1, like=skip, **rule), expected)
    assert launches()["cpu"] == before + 1


def test_the_usual_calls_never_reach_the_python_planner(monkeypatch):
    monkeypatch.setattr(plans, "_changes", None)
    up, skip = rand(2, 3, 14, 14), rand(2, 3, 13, 15)
    assert_identical(ours(up, skip), oracle(up, skip))
    assert fit(up, multiple=8).shape == cat([up], 1, size=16, tolerance=2).shape == (2, 3, 16, 16)
