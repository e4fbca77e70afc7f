"""The calls that people make, and the results that they should get."""

import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import shapesafe
from shapesafe import add, align, cat, fit
from shapesafe._align import dispatch
from tests.align.oracle import fitted, rand
from tests.support.tensors import assert_identical


@pytest.fixture
def make(backend):
    return lambda *shape, **options: rand(*shape, device=backend.device, **options)


def test_crops_the_end_when_the_encoder_rounded_up(backend, make):
    up, skip = make(2, 4, 16, 20), make(2, 3, 15, 20)
    with backend.must_run():
        assert_identical(cat([up, skip], 1), torch.cat([up[:, :, :15], skip], 1))


def test_pads_the_end_when_the_encoder_rounded_down(backend, make):
    up, skip = make(1, 2, 60, 60), make(1, 2, 61, 61)
    with backend.must_run():
        edge = F.pad(up, (0, 1, 0, 1), "replicate")
        assert_identical(cat([skip, up], 1), torch.cat([skip, edge], 1))
        assert_identical(cat([skip, up], 1, fill=0), torch.cat([skip, F.pad(up, (0, 1, 0, 1))], 1))


def test_crops_one_axis_and_pads_another_in_one_call(make):
    up, skip = make(1, 2, 40, 8, 4), make(1, 1, 39, 7, 5)
    expected = F.pad(up[:, :, :39, :7], (0, 1, 0, 0, 0, 0), "replicate")
    assert_identical(cat([up, skip], 1), torch.cat([expected, skip], 1))


def test_two_against_one_gives_one(make):
    a, b = make(4, 8, 2), make(4, 8, 1)
    assert_identical(cat([a, b], 1), torch.cat([a[..., :1], b], 1))


def test_frames_of_a_channels_last_shape_change_once_named(make):
    a, b = make(2, 101, 8), make(2, 100, 4)
    expected = torch.cat([a, torch.cat([b, b[:, -1:]], 1)], -1)
    assert_identical(cat([a, b], -1, dims=1), expected)
    assert_identical(cat([a, b], axis=2, dims=[-2]), expected)


@pytest.mark.parametrize(("large", "small"), [(136, 104), (71, 64)])
def test_valid_convolutions_get_a_centre_crop(make, large, small):
    skip, up = make(1, 1, large, large), make(1, 1, small, small)
    inner = slice((large - small) // 2, (large - small) // 2 + small)
    assert_identical(cat([skip, up], 1, like=up), torch.cat([skip[..., inner, inner], up], 1))


def test_an_additive_skip(backend, make):
    six, five, two, one = (make(2, 3, n, n) for n in (6, 5, 2, 1))
    with backend.must_run():
        assert_identical(add(six, five), six[..., :5, :5] + five)
    assert_identical(add(two, one, like=one), two[..., :1, :1] + one)
    assert_identical(add(two, one), two + one)


def test_add_broadcasts_while_it_mends(make):
    a, b = make(2, 3, 6, 7).requires_grad_(), make(1, 3, 5, 1).requires_grad_()
    result = add(a, b)
    assert_identical(result, a[:, :, :5] + b)
    result.sum().backward()
    assert torch.equal(b.grad, torch.full_like(b, 14))
    bias = make(3, 1, 1)
    assert_identical(add(a, bias), a + bias)
    assert_identical(add(a, bias, like=a), a + bias)


@pytest.mark.parametrize(("size", "shape"), [("min", (8, 9)), ("max", (10, 12)), (9, (9, 9))])
def test_size_names_the_target(size, shape):
    results = align(rand(1, 2, 8, 12), rand(1, 5, 10, 9), size=size, tolerance=3)
    assert [x.shape for x in results] == [(1, 2, *shape), (1, 5, *shape)]


@pytest.mark.parametrize(("old", "new"), [(26, 22), (26, 44), (8, 15), (3, 40)])
def test_nearest_picks_the_elements_that_interpolate_does(backend, make, old, new):
    low, skip = make(1, 2, old, old), make(1, 1, new, new)
    with backend.must_run():
        result = cat([low, skip], 1, like=skip, resize="nearest")
    assert_identical(result, torch.cat([F.interpolate(low, size=(new, new)), skip], 1))


@pytest.mark.parametrize("name", ["cpu", "torch"])
def test_nearest_rounds_a_huge_size_as_interpolate_does(name):
    x = torch.arange(2**24 + 3, dtype=torch.int32).view(torch.float32)[None, None]
    with shapesafe.use_backend(name):
        assert_identical(fit(x, 100_003, resize="nearest"), F.interpolate(x, size=100_003))


def test_fit_to_a_multiple_is_undone_by_fit_to_the_input(make):
    x = make(1, 3, 50, 64)
    for anchor in ("start", "center", "end"):
        padded = fit(x, multiple=(32, 5), anchor=anchor)
        assert padded.shape == (1, 3, 64, 65)
        assert_identical(fit(padded, like=x, anchor=anchor), x)


def test_fit_returns_its_input_or_new_memory():
    x = rand(1, 3, 8, 8)
    assert fit(x, multiple=4) is x
    assert fit(x, (7, 8)).untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


def test_takes_numpy_numbers_and_torch_sizes():
    x = rand(1, 1, 4, 4)
    expected = F.pad(x, (0, 1, 0, 1), value=2.0)
    assert_identical(fit(x, np.array([5, 5]), fill=np.float32(2)), expected)
    assert_identical(fit(x, 5, fill=np.longdouble(2)), expected)
    assert_identical(fit(x, 5, fill=np.clongdouble(2)), expected)
    large = np.longdouble(2**62) + 1
    assert fit(x.long(), 5, fill=large).flatten()[-1].item() == int(large)
    assert_identical(fit(x, expected.shape[2:], dims=(np.int64(2), 3), fill=2), expected)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (torch.int64, 2**63 - 1),
        (torch.int8, -128),
        (torch.bool, True),
        (torch.float16, -math.inf),
        (torch.float32, 0.0),
        (torch.float32, -0.0),
        (torch.float32, math.nan),
        (torch.float64, -0.1),
        (torch.complex128, 1 - 2j),
    ],
    ids=str,
)
def test_a_fill_keeps_every_bit(backend, make, dtype, fill):
    x = make(2, 19, dtype=dtype)
    with backend.falls_back(backend.name == "triton" and dtype == torch.complex128):
        assert_identical(fit(x, (3, 21), fill=fill), fitted(x, (3, 21), fill=fill))


def test_any_rank(backend, make):
    x = make(*[2] * 8)
    with backend.falls_back():
        assert_identical(fit(x, [3] * 8, fill="reflect"), fitted(x, [3] * 8, fill="reflect"))


def test_mixed_dtypes_and_a_legacy_empty_operand_promote_as_in_torch(make):
    a, b, empty = make(1, 2, 4, dtype=torch.int32), make(1, 2, 3).half(), make(0).double()
    assert_identical(cat([a, empty, b], 1), torch.cat([a[..., :3], empty, b], 1))


def test_conjugate_and_negative_views_are_resolved(make):
    a, b = make(1, 2, 4, 4, dtype=torch.complex64).conj(), make(1, 2, 3, 3, dtype=torch.complex64)
    assert_identical(cat([a, b], 1), torch.cat([a[..., :3, :3], b], 1))
    assert_identical(add(a.imag, b.real), a.imag[..., :3, :3] + b.real)
    assert_identical(fit(a.imag, (3, 3)), a.imag[..., :3, :3])


@pytest.mark.parametrize("shape", [(2, 3, 5, 5), (2, 1, 5, 5), (1, 3, 1, 5), (2, 3, 3, 5, 5)])
@pytest.mark.parametrize("formats", ["LL", "LC", "CC"])
def test_the_memory_format_is_torchs(make, shape, formats):
    last = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    a, b = (
        x.to(memory_format=last if letter == "L" else torch.contiguous_format)
        for x, letter in zip([make(*shape[:-1], 6), make(*shape)], formats, strict=True)
    )
    assert cat([a, b], 1).stride() == torch.cat([a[..., :5], b], 1).stride()


def test_an_empty_batch_is_mended_too():
    assert cat([rand(0, 2, 16, 16), rand(0, 3, 15, 15)], 1).shape == (0, 5, 15, 15)


def test_meta_tensors_give_the_shape():
    up, skip = torch.empty(1, 2, 16, 14, device="meta"), torch.empty(1, 3, 15, 15, device="meta")
    result = cat([up, skip], 1)
    assert result.is_meta and result.shape == (1, 5, 15, 15)


def test_a_default_device_does_not_move_the_result():
    up, skip = rand(1, 2, 4, 4), rand(1, 2, 5, 5)
    expected = torch.cat([F.pad(up, (0, 1, 0, 1), value=3.5), skip], 1)
    with torch.device("meta"):
        result = cat([up, skip], 1, fill=3.5)
    assert_identical(result, expected)


@pytest.mark.parametrize("count", [2, 30_000])
def test_tensors_of_one_shape_go_straight_to_torch(monkeypatch, count):
    monkeypatch.setattr(dispatch, "plan_call", None)
    tensors = list(rand(count, 2, 3))
    assert_identical(cat(tensors), torch.cat(tensors))
    assert_identical(cat(tensors, like=tensors[-1]), torch.cat(tensors))


def test_a_long_list_is_fixed_or_explained_too():
    tensors = [rand(1, 1, 4 + i % 2) for i in range(40)]
    assert_identical(cat(tensors, 1), torch.cat([fitted(x, (1, 1, 5)) for x in tensors], 1))
    with pytest.raises(shapesafe.ShapeError, match="tensors 0 and 40"):
        cat([*tensors, rand(1, 1, 9)], 1)


def test_can_replace_torch_cat(make, monkeypatch):
    up, skip = make(1, 2, 4, 6).requires_grad_(), make(1, 2, 5, 5)
    expected = torch.cat([fitted(up, (1, 2, 5, 5)), skip], 1)
    monkeypatch.setattr(torch, "cat", shapesafe.cat)
    assert_identical(torch.cat([up, skip], dim=1), expected)
    assert torch.cat(tensors=(skip, skip)).shape == (2, 2, 5, 5)
    torch.cat([up, skip], 1).sum().backward()
    assert up.grad.sum() == 50


@pytest.mark.parametrize("kind", ["exact", "empty", "strided", "wider", "offset"])
def test_out_is_filled_and_its_version_bumped(make, kind):
    up, skip = make(1, 2, 4, 4), make(1, 1, 3, 3)
    out = {
        "exact": make(1, 3, 3, 3),
        "empty": make(0),
        "strided": make(1, 3, 3, 6)[..., ::2],
        "wider": make(1, 3, 3, 3).double(),
        "offset": make(28)[1:].view(1, 3, 3, 3),
    }[kind]
    version = out._version
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert cat([up, skip], 1, out=out) is out
    assert out._version > version
    assert_identical(out, torch.cat([up[..., :3, :3], skip], 1).to(out.dtype))


def test_the_fast_path_allocates_the_output_alone():
    from shapesafe._cli.bench.harness import peak_bytes

    up, skip = rand(2, 4, 33, 40)[..., 1:, 8:], rand(2, 4, 33, 33)
    with shapesafe.use_backend("cpu"):
        assert peak_bytes(lambda: cat([up, skip], 1), up.device) == 2 * skip.nbytes
        assert peak_bytes(lambda: add(up, skip), up.device) == skip.nbytes
