"""`patch(model, fast_resize=True)` gives what the model's own `F.interpolate` would."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from shapesafe import patch
from shapesafe._runtime.kernel import launches
from tests.align.oracle import rand


class Resizes(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, x):
        return F.interpolate(x, **self.options)


def reaches_a_kernel(call):
    before = launches()
    call()
    return launches() != before


@pytest.mark.parametrize(
    ("rank", "options", "ours"),
    [
        (4, {"size": (9, 4), "mode": "bilinear"}, True),
        (4, {"size": 9, "mode": "bilinear", "align_corners": True}, True),
        (3, {"scale_factor": 2.0, "mode": "linear"}, True),
        (5, {"scale_factor": (2, 0.5, 1), "mode": "trilinear"}, True),
        (4, {"scale_factor": 2}, True),
        (4, {"scale_factor": 1.3, "mode": "bilinear", "align_corners": True}, True),
        (4, {"scale_factor": 1.3, "mode": "bilinear", "recompute_scale_factor": True}, True),
        (4, {"scale_factor": 1.3, "mode": "bilinear"}, False),
        (4, {"scale_factor": 1.3}, False),
        (4, {"size": 4, "mode": "bilinear", "antialias": True}, False),
        (4, {"size": 9, "mode": "bicubic"}, False),
        (4, {"size": 9, "mode": "nearest-exact"}, False),
        (4, {"size": 6, "mode": "bilinear"}, False),
    ],
    ids=str,
)
def test_values_strides_and_gradients_are_torchs(rank, options, ours):
    model = patch(Resizes(**options), fast_resize=True)
    for x in rand(2, 3, *[6] * (rank - 2)), rand(2, *[6] * (rank - 2), 3).movedim(-1, 1):
        x.requires_grad_()
        result, expected = model(x), F.interpolate(x, **options)
        assert_close(result, expected, check_stride=True)
        assert result is not x
        assert_close(*(torch.autograd.grad(y, x, expected) for y in (result, expected)))
        assert reaches_a_kernel(partial(model, x)) == ours


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8], ids=str)
def test_the_dtype_is_torchs_under_autocast_too(mode, dtype):
    x, model = rand(1, 2, 4, 4, dtype=dtype), Resizes(scale_factor=2, mode=mode)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(
            patch(copy.deepcopy(model), fast_resize=True)(x), model(x), rtol=0.02, atol=0.02
        )


@pytest.mark.parametrize(
    "options",
    [
        {"size": 5, "mode": "trilinear"},
        {"size": 5, "align_corners": False},
        {"size": (5, 5, 5)},
        {"size": 5, "scale_factor": 2},
        {"size": 0},
        {"size": 5, "recompute_scale_factor": True},
        {},
    ],
    ids=str,
)
def test_a_wrong_call_gets_torchs_error(options):
    with pytest.raises((ValueError, RuntimeError)) as expected:
        Resizes(**options)(rand(1, 1, 4, 4))
    with pytest.raises(expected.type) as caught:
        patch(Resizes(**options), fast_resize=True)(rand(1, 1, 4, 4))
    assert str(caught.value) == str(expected.value)


def test_it_is_off_by_default_reaches_torchs_own_layers_and_pickles():
    x, upsample = rand(1, 1, 4, 4), torch.nn.Upsample(scale_factor=2, mode="bilinear")
    assert not reaches_a_kernel(lambda: patch(Resizes(size=9))(x))
    for model in torch.nn.Sequential(upsample), copy.deepcopy(upsample):
        restored = pickle.loads(pickle.dumps(patch(model, fast_resize=True)))
        assert reaches_a_kernel(partial(restored, x))
    with pytest.raises(TypeError, match="True or False"):
        patch(Resizes(), fast_resize="yes")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Segformer", "UPerNet"])
def test_an_unedited_segmentation_net_trains_as_before(name):
    smp = pytest.importorskip("segmentation_models_pytorch")
    model, x = getattr(smp, name)("resnet18", encoder_weights=None).eval(), rand(1, 3, 64, 96)
    patched = patch(copy.deepcopy(model), fast_resize=True)
    assert reaches_a_kernel(lambda: patched(x).square().mean().backward())
    model(x).square().mean().backward()
    gradients = ([p.grad for p in each.parameters()] for each in (patched, model))
    assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_nearest_in_float64_picks_what_torch_does():
    x = torch.arange(26.0, dtype=torch.float64).view(1, 1, 26)
    assert torch.equal(patch(Resizes(size=22), fast_resize=True)(x), F.interpolate(x, 22))


def test_patching_again_turns_it_off():
    model, x = torch.nn.Upsample(scale_factor=2, mode="bilinear"), rand(1, 2, 4, 4)
    assert reaches_a_kernel(partial(patch(model, fast_resize=True), x))
    assert not reaches_a_kernel(partial(patch(model), x))
