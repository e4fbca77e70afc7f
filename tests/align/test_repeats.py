"""A remembered call must notice everything that a first call would."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from shapesafe import ShapeError, add, align, cat, fit
from shapesafe._align import eager, repeats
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
    repeats._seen.clear()  # Or it might fill up, and be cleared, between these calls.
    ours(UP)


def test_the_second_call_is_not_planned_and_reads_the_new_data(monkeypatch):
    monkeypatch.setattr(eager, "_look_up", None)
    assert_identical(ours(UP * 2, SKIP + 1), oracle(UP * 2, SKIP + 1))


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


def test_a_freed_storage_is_an_error_and_not_a_crash():
    up = UP.clone()
    up.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        cat([up, SKIP], 1)


def test_the_memory_is_bounded():
    for size in range(3, 1200, 2):
        cat([torch.ones(1, 1, size), torch.ones(1, 1, size + 1)], 1)
    assert len(repeats._seen) <= 256
