"""What an error advises gives the right values when it is followed."""

import re

import pytest
import torch
import torch.nn.functional as F

from shapesafe import ShapeError, add, align, cat, fit
from tests.align.oracle import rand


def advice(call, cause, **tensors):
    """The options on the line that names this cause, and that line's place."""
    with pytest.raises(ShapeError) as caught:
        call()
    lines = str(caught.value).splitlines()
    place, line = next((i, line) for i, line in enumerate(lines) if cause in line)
    options = {k: eval(v) for k, v in re.findall(r'(\w+)=("\w+"|\d+)', line)}
    return {**options, "like": tensors[re.search(r"like=<the (\w+)", line)[1]]}, place


@pytest.mark.parametrize("size", [13, 5])
def test_a_gap_of_three_after_a_stride_of_four(size):
    x = torch.arange(float(size)).view(1, 1, -1)
    up = x[..., ::4].repeat_interleave(4, -1)
    options, _ = advice(lambda: cat([up, x], 1), "stride of more than 2", skip=x)
    assert torch.equal(cat([up, x], 1, **options)[0, 0], x[0, 0] // 4 * 4)


@pytest.mark.parametrize("border", [1, 4])
def test_a_border_that_valid_convolutions_took(border):
    x = torch.arange(20.0).view(1, 1, -1)
    inner = F.avg_pool1d(x, 2 * border + 1, 1)
    options, _ = advice(lambda: cat([inner, x], 1), "valid convolutions", smaller=inner)
    torch.testing.assert_close(*cat([inner, x], 1, **options)[0])


@pytest.mark.parametrize(("few", "many"), [(96, 128), (39, 45)])
def test_another_rate_is_offered_a_resize_before_any_crop(few, many):
    a, b = (((torch.arange(n) + 0.5) / n).view(1, 1, 1, n) for n in (few, many))
    options, place = advice(lambda: add(a, b), "scale or the rate", tensor=a)
    assert place < advice(lambda: add(a, b), "crops the centre", smaller=a)[1]
    torch.testing.assert_close(add(a, b, **options), 2 * a)


def test_negative_dims_need_no_equal_rank(backend):
    logits, labels = (
        rand(2, 5, 16, 20).to(backend.device),
        rand(2, 15, 21).to(backend.device).long(),
    )
    with pytest.raises(ShapeError, match=r"dims=\(-2, -1\)"):
        fit(logits, like=labels)
    assert torch.equal(fit(logits, like=labels, dims=(-2, -1)), F.pad(logits, (0, 1, 0, -1)))
    assert torch.equal(fit(labels, like=logits, dims=(-2, -1)), F.pad(labels, (0, -1, 0, 1)))
    aligned, same = align(logits, labels, dims=(-2, -1), fill=0)
    assert same is labels and torch.equal(aligned, F.pad(logits, (0, 1, 0, -1)))
