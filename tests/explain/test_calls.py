"""`explain` names the cause, and its advice works when it is followed."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shapesafe
from shapesafe import explain, patch
from tests.align.oracle import rand
from tests.models.any_size.nets import Calls, UNet, pad_to, upscale

ODD = rand(2, 1, 14, 19)


def follow(text, model):
    return eval(text.splitlines()[-1], {"model": model, "torch": torch, "shapesafe": shapesafe})


def test_a_call_that_fails():
    model = UNet().eval()
    text, expected = explain(model, ODD), model(pad_to(ODD, 16, 20))[..., :14, :19]
    assert re.search(
        r"(?s)must match.*torch.cat at \S+nets\.py:\d+ got"
        r".*was rounded up from \d+ .* in the layer down\.\d"
        r".*Cause: the input is 14x19, and this model needs multiples of 4",
        text,
    )
    assert torch.equal(follow(text, model)(ODD), expected)


def test_through_instance_norm_it_prefers_the_fix_that_changes_values_least():
    def forward(x):
        up = F.interpolate(F.avg_pool2d(F.avg_pool2d(x, 8), 2, ceil_mode=True), scale_factor=2)
        return F.instance_norm(F.avg_pool2d(x, 8) + up) * 0 + F.instance_norm(x[..., ::8, ::8])

    x = torch.linspace(0, 1, 72).square()[:, None].expand(1, 1, 72, 64) + 0.01 * rand(1, 1, 72, 64)
    assert explain(Calls(forward), x).endswith("shapesafe.patch(model)")


def test_outputs_that_cannot_be_cropped_are_named_in_uncropped():
    model = Calls(lambda x: (upscale(x), upscale(x).flatten(1)))
    text = explain(model, ODD)
    assert text.endswith("uncropped=['1'])")
    assert follow(text, model)(ODD)[0].shape == (2, 1, 28, 38)


def test_a_call_that_lacks_an_argument_raises_its_own_error():
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'input2'"):
        explain(nn.Bilinear(2, 2, 2), rand(1, 2))


def test_a_call_that_rounds_and_one_that_is_right():
    model = nn.Sequential(nn.AvgPool2d(4), nn.Upsample(scale_factor=4))
    text = explain(model, rand(1, 1, 8, 8))
    assert "The call works" in text and "samples were not compared" in text
    text = explain(model, ODD)
    assert "rounds its output: (2, 1, 12, 16)" in text and "in the layer 0" in text
    assert follow(text, model)(ODD).shape == ODD.shape


def test_the_name_of_a_layer_does_not_make_an_axis_rounded():
    model = nn.Sequential()
    model.grounded, model.up = nn.AvgPool2d(4), nn.Upsample(scale_factor=4)
    text = explain(model, rand(1, 1, 16, 19))
    assert "19 is axis 3 of the input" in text and "axis 2" not in text


def test_it_advises_a_fill_that_makes_no_nan():
    model, x = Calls(lambda x: upscale(x.log() - x.log())), rand(2, 1, 16, 19).abs() + 1
    assert follow(explain(model, x, dims=-1), model)(x).isfinite().all()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: upscale(x).flatten(1), "Fix: resize the input to 16x24"),
        (lambda x: x + torch.ones(32, 32), "32 was made by torch.ones"),
        (lambda x: F.conv2d(x, torch.ones(1, 3, 1, 1)), "1 is axis 1 of the input"),
    ],
)
def test_it_never_advises_a_call_that_would_be_refused(function, words):
    text = explain(Calls(function), ODD)
    assert re.search(words, text, re.S) and "any_size(" not in text


@pytest.mark.parametrize(
    ("scale", "options", "sizes", "warns"),
    [
        (2, {}, (13, 19), True),
        (2, {}, (15, 19), False),
        (2, {"size": "max"}, (13, 19), False),
        (4, {}, (13, 19), False),
    ],
)
def test_patch_warns_only_of_an_output_that_is_rounded(scale, options, sizes, warns, recwarn):
    def forward(x):
        half = x[..., ::2, ::2]
        joined = torch.cat([F.interpolate(half[..., ::2, ::2], scale_factor=2), half], 1)
        return F.interpolate(joined, scale_factor=scale)

    patch(Calls(forward), **options)(rand(1, 1, *sizes))
    assert sum("any_size" in str(each.message) for each in recwarn) == warns


@pytest.mark.parametrize("lookup", ["index", "slice"])
def test_a_largest_size_is_not_taken_for_rounding(lookup):
    class Positions(torch.nn.Embedding):
        def forward(self, x):
            at = torch.arange(x.shape[1], device=x.device)
            return x + (super().forward(at) if lookup == "index" else self.weight[: len(at)])

    text = explain(Positions(64, 3), torch.rand(1, 100, 3), dims=1)
    assert "The call fails" in text and "Cause:" not in text and "Fix:" not in text
