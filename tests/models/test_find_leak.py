"""The name that a warning gives to the first module that reads its padding."""

import pytest
import torch

import shapesafe
from shapesafe._models.find_leak import leaking_module
from tests.models.batch_invariant.nets import (
    Net,
    conv_net,
    images,
    speech_model,
    vectors,
    waveforms,
)


@pytest.mark.filterwarnings("error")
def test_names_a_conformers_depthwise_convolution_under_skip_padding():
    model = speech_model("wav2vec2-conformer", feat_extract_norm="layer")
    assert leaking_module(shapesafe.skip_padding(model), waveforms(), {}) == (
        "`encoder.layers.0.conv_module.depthwise_conv` (Conv1d)"
    )


def test_the_warning_of_skip_padding_names_it_too_after_one_search(monkeypatch):
    searches = []
    search = lambda *args: searches.append(args) or leaking_module(*args)  # noqa: E731
    monkeypatch.setattr("shapesafe._models.skip_padding.verify.leaking_module", search)
    model = speech_model("wav2vec2-conformer", feat_extract_norm="layer")
    with pytest.warns(UserWarning, match=r"in `encoder.layers.0.conv_module.depthwise_conv`"):
        shapesafe.skip_padding(model)(*waveforms([800, 170, 120]))
    assert len(searches) == 1


def test_takes_a_mask_that_the_call_does_not_name():
    x, real = vectors()
    assert leaking_module(conv_net(), (x,), {}) is None
    assert leaking_module(conv_net(), (x,), {}, lambda x: real) == "`conv` (Conv1d)"


def test_names_nothing_if_the_model_is_sound_or_its_samples_cannot_run_alone():
    assert leaking_module(Net(lambda net, x, real: x.exp()), vectors(), {}) is None
    assert leaking_module(Net(lambda net, x, real: x + torch.ones(12, 1)), vectors(), {}) is None


def test_finds_a_leak_on_an_axis_that_the_smallest_image_fills():
    model = Net(lambda net, x, real: net.pool(x).sum(2), pool=torch.nn.AdaptiveAvgPool2d((None, 1)))
    batch = images([(8, 8), (2, 8), (8, 6)])
    assert leaking_module(model, batch, {}) == "`pool` (AdaptiveAvgPool2d)"
