"""What probing finds, and what it leaves alone."""

import copy
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shapesafe import ShapeError, SizeRule, any_size, size_rule
from tests.align.oracle import rand
from tests.models.any_size.nets import Calls, UNet, ValidUNet


def test_valid_convolutions():
    rule = size_rule(ValidUNet(), rand(1, 1, 108, 124))
    assert rule == SizeRule(
        (8, 8), (4, 4), minimum=(92, 92), scale=(1, 1), offset=(-88, -88), dims=(2, 3)
    )
    assert "8k+4 from 92" in str(rule) and "n - 88" in str(rule) and "only rounds" in str(rule)
    assert str(pickle.loads(pickle.dumps(rule))) == str(rule)


def test_a_pointwise_operator_with_two_results():
    model = Calls(lambda x: F.pixel_unshuffle(torch.frexp(x).exponent * x, 4))
    assert size_rule(model, rand(1, 1, 16, 16)).multiple == (4, 4)


@pytest.mark.parametrize("window", [2, 7, 12, 56])
def test_a_window_that_no_stride_shows(window):
    model = Calls(lambda x: x.unflatten(2, (-1, window)).flip(3).flatten(2, 3))
    assert size_rule(model, rand(1, 1, 2 * window, 5)).multiple == (window, 1)


@pytest.mark.parametrize("shape", [(101, 135), (99, 64), (70, 33)])
@pytest.mark.parametrize("times", [1, 4])
def test_an_example_whose_output_is_rounded_gives_the_exact_rule(shape, times):
    model = nn.Sequential(nn.Conv2d(1, 1, 7, 4, 3), nn.Upsample(scale_factor=times))
    rule = size_rule(model, rand(1, 1, *shape))
    assert (rule.multiple, rule.remainder, rule.offset) == ((4, 4), (0, 0), (0, 0))


def test_a_table_of_positions_that_ends_at_the_example():
    model = Calls(lambda x: F.avg_pool1d(x, 4) + torch.ones(16)[: x.shape[2] // 4])
    assert size_rule(model, rand(1, 1, 64), dims=-1).next(13) == 16


def test_the_minimum_holds_on_all_axes_at_once():
    rule = size_rule(nn.Sequential(nn.AvgPool2d(4), nn.InstanceNorm2d(1)), rand(1, 1, 16, 16))
    assert rule.next((1, 1)) == (8, 8)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: torch.fft.fft2(x).real, "an FFT"),
        (F.instance_norm, "instance norm"),
        (lambda x: x * F.adaptive_avg_pool2d(x, 1), "global pooling"),
        (lambda x: x - x.mean((2, 3), keepdim=True), "statistics over space"),
        (lambda x: x + x.mT, "square"),
        (lambda x: x.flatten(1) @ torch.ones(64, 2), "only 8"),
    ],
)
def test_the_printed_rule_says_what_it_saw(function, words):
    assert words in str(size_rule(Calls(function), rand(1, 1, 8, 8)))
    assert words not in str(size_rule(Calls(torch.relu), rand(1, 1, 8, 8)))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_the_old_weight_norm_and_a_forward_that_needs_values():
    model = nn.Sequential(
        torch.nn.utils.weight_norm(nn.Conv1d(1, 1, 6, 6)), Calls(lambda x: x * x.max().item())
    )
    assert size_rule(model, rand(1, 1, 60), dims=2).multiple == (6,)


@pytest.mark.parametrize("needs_values", [False, True])
def test_probing_changes_nothing_and_runs_no_hook(needs_values):
    def noisy(x):
        noise = torch.rand(()) + x.add_(1)
        return noise * x.sum().item() if needs_values else noise

    def state():
        return [t.tolist() for t in (torch.get_rng_state(), x, *model.state_dict().values())]

    model, x, seen = nn.Sequential(Calls(noisy), UNet()), rand(2, 1, 8, 8), []
    model.register_forward_pre_hook(lambda *_: seen.append("pre"))
    model[1].head.register_forward_hook(lambda *_, **__: seen.append("post"), with_kwargs=True)
    before = state()
    with nn.modules.module.register_module_forward_hook(lambda *_: seen.append("global")):
        assert size_rule(model, x).multiple == (4, 4)
        assert state() == before and not seen and type(model) is nn.Sequential
        model(x)
    assert set(seen) == {"pre", "post", "global"}


def test_a_model_on_meta_a_lazy_one_and_one_that_already_pads():
    with torch.device("meta"):
        model = UNet()
    lazy = nn.LazyConv2d(1, 4, 4)
    for each in model, lazy, any_size(UNet(), SizeRule(4)):
        assert size_rule(each, rand(2, 1, 8, 8)).multiple == (4, 4)
    assert lazy.has_uninitialized_params() and lazy(rand(2, 1, 8, 8)).shape == (2, 1, 2, 2)


def test_errors_say_what_to_pass():
    x = rand(2, 1, 8, 8)
    with pytest.raises(ShapeError, match=r"(?s)call that works.*must match.*explain"):
        size_rule(UNet(), rand(2, 1, 9, 8))
    with pytest.raises(ShapeError, match="dims=-1"):
        size_rule(nn.Conv1d(1, 1, 1), rand(1, 1, 8))
    with pytest.raises(ValueError, match=r"follow names 'mask'.*\['other'\]"):
        size_rule(Calls(torch.add), x, x, follow="mask")
    with pytest.raises(TypeError, match="or one of its methods"):
        size_rule(torch.relu, x)


def test_a_closure_is_copied_and_a_function_that_calls_the_original_is_not_run():
    model = Calls(None)
    model.net, model.lock = UNet(), threading.Lock()
    before = copy.deepcopy(model.state_dict())
    model.function = lambda x: model.net(x)
    assert size_rule(model, rand(2, 1, 8, 8)).multiple == (4, 4)
    model.function = eval("lambda x: net(x)", {"net": model.net})
    with pytest.raises(TypeError, match="still uses the original"):
        size_rule(model, rand(2, 1, 8, 8))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
