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
        r"(?s)nets\.py, line \d+:\n +return self\.head\(torch\.cat.*must match"
        r".*first layer that rounds is down\.0 \(Conv2d\): conv2d with"
        r".*a guess.*4k.*\(12, 16\) and \(16, 20\)",
        text,
    )
    assert torch.equal(follow(text, model)(ODD), expected)


def test_a_call_that_rounds_and_one_that_is_right():
    model = nn.Sequential(nn.AvgPool2d(4), nn.Upsample(scale_factor=4))
    assert "the call works" in explain(model, rand(1, 1, 8, 8))
    text = explain(model, ODD)
    assert "rounds its output: (2, 1, 12, 16)" in text and "0 (AvgPool2d)" in text
    assert follow(text, model)(ODD).shape == ODD.shape


def test_it_advises_a_fill_that_makes_no_nan():
    model, x = Calls(lambda x: upscale(x.log() - x.log())), rand(2, 1, 16, 19).abs() + 1
    assert follow(explain(model, x, dims=-1), model)(x).isfinite().all()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: upscale(x).flatten(1), r"flattened grid.*Resize the input to \(16, 24\)"),
        (lambda x: x + torch.ones(32, 32), r"fixed size.*Resize the input to \(32, 32\)"),
        (lambda x: F.conv2d(x, torch.ones(1, 3, 1, 1)), "No size that was tried works"),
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
    assert "The call fails" in text and "largest size" in text and "any_size(" not in text
