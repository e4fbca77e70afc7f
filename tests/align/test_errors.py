"""A real bug gets an error that names its cause and its cure."""

import math
import re

import pytest
import torch

from shapesafe import ShapeError, add, align, cat, fit
from tests.align.oracle import fitted

OPENING = "^Sizes of tensors must match except in dimension"


def ones(*shapes):
    return [torch.ones(shape) for shape in shapes]


@pytest.mark.parametrize(
    ("a", "b", "dim", "words"),
    [
        (
            (2, 8, 32, 32),
            (2, 4, 64, 64),
            1,
            'axis 2 is 32 against 64.*wrong level.*resize="nearest"',
        ),
        ((1, 1, 64, 64), (1, 1, 66, 66), 1, "not of 2.*padding.*like="),
        ((1, 1, 136, 136), (1, 1, 104, 104), 1, "valid convolutions.*like="),
        ((32, 4, 8, 8), (3, 4, 8, 8), 1, "batch sizes differ"),
        ((4, 4, 8, 8), (3, 4, 8, 8), 1, "batch sizes differ"),
        ((2, 4, 8, 8), (2, 3, 8, 8), 0, "channels differ"),
        ((1, 160), (2, 200), 1, "mono and stereo"),
        ((160, 1), (200, 2), 0, "mono and stereo"),
        ((32, 64, 100), (16, 64, 100), 1, "batch sizes differ"),
        ((96, 16, 20), (64, 15, 20), 1, "no batch axis"),
        ((2, 5, 768), (2, 77, 1024), 1, "feature widths differ"),
        ((4, 2, 160), (4, 1, 160), -1, "mono and stereo"),
        ((128, 16, 16), (64, 15, 15), 1, "no batch axis"),
        ((8, 16, 16), (8, 15, 15), 0, r"no batch axis.*dims=\(1, 2\)"),
        ((2, 101, 8), (2, 100, 4), -1, "not evident.*dims=1"),
        ((5, 5, 20, 20), (5, 0, 19, 20), 1, "empty"),
        ((5, 5, 19, 20), (5, 0, 20, 20), 1, "empty"),
        ((1, 1, 0, 3), (1, 1, 1, 3), 1, "empty"),
    ],
)
def test_cat_names_the_cause(backend, a, b, dim, words):
    with pytest.raises(ShapeError, match=f"(?s){OPENING}.*{words}") as caught:
        cat([x.to(backend.device) for x in ones(a, b)], dim)
    assert str(a) in str(caught.value) and str(b) in str(caught.value)


def test_a_target_does_not_excuse_a_skip_from_the_wrong_level():
    low, skip = ones((1, 1, 32, 32), (1, 1, 64, 64))
    for like in (low, skip):
        with pytest.raises(ShapeError, match=r"(?s)wrong level.*tolerance=32"):
            cat([low, skip], 1, like=like)
    assert cat([low, skip], 1, like=skip, tolerance=32).shape == (1, 2, 64, 64)
    assert cat([low, skip], 1, like=low, tolerance=math.inf).shape == (1, 2, 32, 32)


@pytest.mark.parametrize(
    ("sizes", "target"),
    [
        ((30,), (20,)),
        ((24, 24), (25, 23)),
        ((24, 24), (24, 22)),
        ((1, 30), (1, 24)),
        # The first and the last skip of the original U-Net, at 1080x1920.
        ((131, 236), (96, 203)),
        ((1076, 1916), (888, 1736)),
    ],
)
def test_by_default_a_target_allows_rounding_and_the_crop_of_valid_convolutions(sizes, target):
    x, like = torch.rand(1, 1, *sizes), torch.rand(1, 1, *target)
    assert torch.equal(cat([x, like], 1, like=like)[:, :1], fitted(x, like.shape))


@pytest.mark.parametrize(
    ("sizes", "target", "words"),
    [
        ((480, 640), (640, 480), "look swapped"),
        ((24, 24), (26, 26), "padded by 1 at most"),
        ((30, 30), (19, 19), "cropped by 10 at most"),
        ((30, 30), (30, 27), "about as much from every axis"),
        ((64, 64), (62, 57), "about as much from every axis"),
    ],
)
@pytest.mark.parametrize("function", [lambda *x, **k: cat(x, 1, **k)[:, :1], add, align])
def test_any_other_crop_or_pad_needs_the_tolerance_that_the_error_names(
    function, sizes, target, words
):
    x, like = torch.rand(1, 1, *sizes), torch.zeros(1, 1, *target)
    with pytest.raises(ShapeError, match="probably a bug") as caught:
        function(x, like, like=like)
    assert words in str(caught.value)
    tolerance = int(re.search(r"tolerance=(\d+)", str(caught.value))[1])
    found = function(x, like, like=like, tolerance=tolerance)[0]
    assert torch.equal(found.view(like.shape), fitted(x, like.shape))


def test_gaps_of_one_do_not_add_up():
    with pytest.raises(ShapeError, match=r"(?s)14 against 16.*tensors 1 and 3"):
        cat(ones((0,), (1, 1, 14), (1, 1, 15), (1, 1, 16)), 1)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: cat(ones((1, 2, 8, 8), (2, 8, 8)), 1), "same number of dimensions.*batch axis"),
        (lambda: cat(ones((1, 1, 3), (1, 1, 4)), 1, tolerance=0), "tolerance=0"),
        (lambda: cat(ones((2, 9, 4), (2, 9, 4)), 2, like=torch.ones(2, 8, 4)), "dims=1"),
        (lambda: cat(ones((2, 9, 4), (2, 9, 4)), 2, size=8), "dims=1"),
        (lambda: add(*ones((2, 4, 9), (2, 4, 8))), "^The size of tensor a.*dims=2"),
        (lambda: add(*ones((2, 4, 5, 5), (2, 3, 5, 5))), "channels"),
        (lambda: add(*ones((2, 4, 6, 6), (4, 5, 5))), "never aligned"),
        (lambda: add(*ones((2, 4, 6, 6), (4, 1, 1)), size=5), "never aligned"),
        (lambda: add(*ones((1, 1, 8, 8), (1, 1, 1, 1)), size=8), "does not broadcast"),
        (lambda: align(*ones((32, 1, 5, 5), (3, 1, 5, 5))), "batch"),
        (lambda: align(*ones((2, 9), (2, 8))), "dims=1"),
        (lambda: fit(torch.ones(3, 9, 9), multiple=8), "dims="),
        (lambda: fit(torch.ones(1, 1, 9, 9), like=torch.ones(8, 8)), r"dims=\(-2, -1\)"),
        (lambda: fit(torch.ones(1, 1, 0, 9), (4, 9)), "empty"),
    ],
)
def test_other_shape_errors(call, words):
    with pytest.raises(ShapeError, match=f"(?s){words}"):
        call()


@pytest.mark.parametrize("other", [4, 3], ids=["matching", "mismatched"])
@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"like": torch.ones(1, 1, 3), "size": 3}, ValueError, "not both"),
        ({"like": (1, 1, 3)}, TypeError, "size="),
        ({"size": "mean"}, ValueError, "min"),
        ({"size": (3, 3)}, ValueError, "2 entries"),
        ({"size": -1}, ValueError, "at least 0"),
        ({"size": 3.0}, TypeError, "integers"),
        ({"size": torch.ones(1, 1, 3)}, TypeError, "like="),
        ({"dims": 1}, ValueError, "being concatenated"),
        ({"dims": 3}, ValueError, "3 axes"),
        ({"dims": (2, -1)}, ValueError, "twice"),
        ({"dims": True}, TypeError, "integers"),
        ({"anchor": "middle"}, ValueError, "center"),
        ({"fill": "zeros"}, ValueError, "replicate"),
        ({"fill": None}, TypeError, "number"),
        ({"fill": 1e39}, ValueError, "cannot hold"),
        ({"fill": 1j}, ValueError, "cannot hold"),
        ({"resize": "bilinear"}, ValueError, "interpolate"),
        ({"tolerance": 2}, ValueError, "needs a target"),
        ({"tolerance": -1}, ValueError, "0 or more"),
        ({"tolerance": math.nan}, ValueError, "0 or more"),
        ({"tolerance": "1"}, TypeError, "number"),
        ({"axis": 1}, TypeError, "not both"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_bad_options_are_refused_even_when_nothing_needs_mending(other, options, error, words):
    with pytest.raises(error, match=words):
        cat(ones((1, 1, 4), (1, 1, other)), 1, **options)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (torch.uint8, -1),
        (torch.uint8, 256),
        (torch.int64, 0.5),
        (torch.int64, math.nan),
        (torch.int64, 2**63),
        (torch.bool, 2),
        (torch.float16, -1e9),
        (torch.float8_e4m3fn, math.inf),
    ],
    ids=str,
)
def test_a_fill_that_the_dtype_cannot_hold(dtype, fill):
    with pytest.raises(ValueError, match="cannot hold"):
        fit(torch.zeros(3, dtype=dtype), 4, fill=fill)


def test_what_is_not_a_dense_tensor():
    x = torch.ones(1, 1, 4, 4)
    with pytest.raises(TypeError, match="Unpack"):
        align([x, x])
    with pytest.raises(TypeError):
        cat([x, None], 1, like=x)
    with pytest.raises(TypeError, match="Call to_dense"):
        fit(x.to_sparse(), 3)
    for options in ({}, {"size": 3, "multiple": 2}, {"multiple": 0}, {"size": "min"}):
        with pytest.raises(ValueError):
            fit(x, **options)


def test_out_may_not_overlap_an_input_or_need_a_gradient():
    out, skip = torch.zeros(1, 4, 3, 3), torch.ones(1, 3, 3, 3)
    with pytest.raises(RuntimeError, match="shares memory with tensor 0"):
        cat([out[:, 3:, :2, :2], skip], 1, out=out)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        cat([torch.ones(1, 1, 4, 4, requires_grad=True), skip], 1, out=out)
    assert not out.any()
