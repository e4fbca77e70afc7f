"""`any_size` equals a pad and a crop by hand, or raises."""

import copy
import dataclasses
import pickle
from collections import OrderedDict, namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shapesafe import ShapeError, SizeRule, any_size, pad, patch, size_rule, unpatch
from tests.align.oracle import rand
from tests.models.any_size.nets import Calls, UNet, ValidUNet, by_eights, pad_to, upscale
from tests.support.tensors import assert_identical

EXAMPLE, ODD = rand(2, 1, 16, 16), rand(2, 1, 13, 19)
Pair = namedtuple("Pair", "map total")


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: torch.Tensor


class Holder:
    def __init__(self, value):
        self.value, self.me, self.setting = value, self, 3


def quarter(x):
    return F.avg_pool2d(x, 4)


def test_an_upscaler_at_337_rows():
    x = rand(1, 1, 337, 21)
    assert_identical(
        any_size(Calls(upscale), EXAMPLE)(x), upscale(pad_to(x, 344, 24))[..., :674, :42].clone()
    )


def test_logits_at_a_quarter():
    x = rand(1, 1, 101, 135)
    result = any_size(Calls(quarter), EXAMPLE)(x)
    assert result.shape[2:] == (26, 34) and torch.equal(result, quarter(pad_to(x, 104, 136)))


@pytest.mark.parametrize("rule", [rand(1, 1, 92, 92), SizeRule(8, 4, minimum=92, offset=-88)])
def test_valid_convolutions(rule):
    model, x = ValidUNet(), rand(1, 1, 101, 135)
    expected = model(pad_to(x, 108, 140))[..., :13, :47]
    assert torch.equal(any_size(model, rule)(x), expected)
    with pytest.raises(ShapeError, match="too small"):
        model(rand(1, 1, 50, 135))


@pytest.mark.parametrize(
    ("x", "dims", "expected"),
    [
        (torch.arange(3.0).expand(1, 1, 4, 3), None, 1),
        (torch.arange(3.0).expand(1, 1, 4, 3), -1, 0),
        (torch.arange(3).expand(1, 1, 4, 3), None, 0),
    ],
)
def test_the_default_fill_reflects_only_a_floating_input_on_two_axes(x, dims, expected):
    model = any_size(Calls(lambda x: x.roll(1, -1)), SizeRule(4, dims=dims))
    assert model(x)[0, 0, 0].tolist() == [expected, 0, 1]


def test_the_example_is_a_whole_call():
    def forward(x, other):
        return by_eights(x) * other

    for args, kwargs in ((EXAMPLE, 3), {}), ((), {"x": EXAMPLE, "other": 3}):
        assert torch.equal(any_size(Calls(forward), *args, **kwargs)(ODD, 2), ODD * 2)
    model = any_size(Calls(forward), EXAMPLE, other=EXAMPLE, follow="other")
    assert torch.equal(model(ODD, ODD), ODD * ODD)
    with pytest.raises(TypeError, match="not both"):
        any_size(Calls(forward), SizeRule(8), dims=-1)
    with pytest.raises(TypeError, match="a call that works"):
        any_size(Calls(forward))


def test_a_fixed_classifier_is_told_to_resize():
    model = any_size(nn.Sequential(nn.Flatten(), nn.Linear(256, 3)), EXAMPLE)
    with pytest.raises(ShapeError, match=r"Resize the input to \(16, 16\)") as caught:
        model(ODD)
    assert "pad" not in str(caught.value)


def test_boxes_are_said_to_refer_to_the_padded_size():
    model = Calls(lambda x: {"boxes": by_eights(x).mean((2, 3)).sigmoid().expand(-1, 4)})
    with pytest.raises(ShapeError, match=r"uncropped=.*canvas.*padded size, \(16, 24\)"):
        any_size(model, EXAMPLE)(ODD)


def test_at_a_valid_size_the_call_is_untouched():
    assert any_size(nn.Identity(), SizeRule(4))(EXAMPLE) is EXAMPLE


def test_each_output_is_cropped_at_its_own_axes_whatever_holds_it():
    def forward(x):
        y = F.pixel_shuffle(F.pixel_unshuffle(x, 8), 8).repeat(1, 3, 1, 1)
        last = y.contiguous(memory_format=torch.channels_last)
        return OrderedDict(a=[quarter(y), None], b=Frozen(y.permute(0, 3, 2, 1)), c=Holder(last))

    result, full = any_size(Calls(forward), EXAMPLE)(x=ODD), ODD.repeat(1, 3, 1, 1)
    assert type(result) is OrderedDict and result["a"][0].shape == (2, 3, 4, 5)
    assert torch.equal(result["b"].value, full.permute(0, 3, 2, 1))
    assert torch.equal(result["c"].value, full)
    assert result["c"].value.is_contiguous(memory_format=torch.channels_last)
    assert result["a"][0].is_contiguous()


@pytest.mark.parametrize(
    "extra",
    [
        torch.sum,
        lambda y: y.flatten(2),
        lambda y: y.mean(3),
        lambda y: y.sum().item(),
        lambda y: y.shape[2],
    ],
)
def test_an_output_that_cannot_be_cropped_is_named_and_may_be_let_through(extra):
    def forward(x):
        return Pair(upscale(x), extra(upscale(x)))

    rule = size_rule(Calls(forward), EXAMPLE)
    with pytest.raises(
        ShapeError, match=r"(?s)output total,.*cannot be cropped.*uncropped=\('total',\)"
    ):
        any_size(Calls(forward), rule)(ODD)
    for uncropped in "total", [1], True:
        result = any_size(Calls(forward), rule, uncropped=uncropped)(ODD)
        assert result.map.shape == (2, 1, 26, 38)
        assert_close(result.total, forward(pad_to(ODD, 16, 24)).total)


def test_a_rule_by_hand_is_checked_against_each_output():
    with pytest.raises(ShapeError, match="does not have the rule's scale"):
        any_size(Calls(quarter), SizeRule(4))(ODD)
    assert any_size(Calls(quarter), SizeRule(4, scale=0.25))(ODD).shape == (2, 1, 4, 5)


def test_an_argument_with_the_inputs_sizes_must_follow():
    def forward(x, other):
        return upscale(x.masked_fill(other[:, None], -1))

    mask, example = ODD[:, 0] > 0, (EXAMPLE, EXAMPLE[:, 0] > 0)
    with pytest.raises(ShapeError, match=r"(?s)argument other.*follow=\{'other'"):
        any_size(Calls(forward), SizeRule(8, scale=2))(ODD, mask)
    with pytest.raises(ShapeError, match="other must grow with the input, name it in follow"):
        any_size(Calls(forward), size_rule(Calls(forward), *example))(ODD, mask)
    model = any_size(Calls(forward), size_rule(Calls(forward), *example, follow={"other": True}))
    expected = forward(pad_to(ODD, 16, 24), pad_to(mask, 16, 24, True))[..., :26, :38]
    assert torch.equal(model(other=mask, x=ODD), expected)
    with pytest.raises(ShapeError, match="axis 1 should be 13"):
        model(ODD, mask[:, 1:])


def test_a_fill_that_makes_nan():
    def forward(x):
        return quarter(x.log() - x.log().mT.mT)

    x = ODD.abs() + 1
    with pytest.raises(ShapeError, match=r'NaN.*fill=0.*"replicate"'):
        any_size(Calls(forward), EXAMPLE, fill=0)(x)
    for fill in None, "replicate":
        assert any_size(Calls(forward), EXAMPLE, fill=fill)(x).isfinite().all()


def test_a_fixed_size_points_to_pad_which_works():
    model = Calls(lambda x: x + torch.ones(16, 16))
    rule, x = size_rule(model, EXAMPLE), ODD[..., :9]
    with pytest.raises(ShapeError, match=r"(?s)fixed size.*shapesafe\.pad.*sliding-window"):
        any_size(model, rule)(x)
    padded, padding = pad(x, rule)
    assert torch.equal(padding.crop(model(padded)), x + 1)


def test_a_rule_that_does_not_fit_the_input():
    with pytest.raises(ShapeError, match="Add the batch axis"):
        any_size(Calls(quarter), EXAMPLE)(ODD[0])
    with pytest.raises(ShapeError, match=r"for 3 axes.*dims="):
        any_size(Calls(quarter), SizeRule((2, 2, 2)))(ODD)
    with pytest.raises(TypeError, match=r"pass SizeRule\(32\)"):
        any_size(Calls(quarter), 32)


def gradients(model, call):
    x = ODD.clone().requires_grad_()
    model.zero_grad()
    call(x).square().sum().backward()
    return [x.grad, *(p.grad for p in model.parameters())]


@pytest.mark.parametrize(
    "through",
    [
        lambda model, x: model(x),
        lambda model, x: checkpoint(model, x, use_reentrant=True),
        lambda model, x: checkpoint(model, x, use_reentrant=False),
    ],
)
def test_it_trains_with_the_hand_written_gradients(through):
    model = UNet()
    expected = gradients(model, lambda x: model(pad_to(x, 16, 20))[..., :13, :19])
    any_size(model, EXAMPLE)
    assert_close(gradients(model, lambda x: through(model, x)), expected)


@pytest.mark.parametrize("order", [1, -1])
def test_it_combines_with_patch_is_copied_and_is_undone(order, recwarn):
    model = UNet().eval()
    expected, keys = model(pad_to(ODD, 16, 20))[..., :13, :19], list(model.state_dict())
    for change in (patch, lambda model: any_size(model, SizeRule(4)))[::order]:
        change(model)
    probed = any_size(copy.deepcopy(model), size_rule(unpatch(copy.deepcopy(model)), EXAMPLE))
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(probed)):
        assert torch.equal(each(ODD), expected) and list(each.state_dict()) == keys
    assert not recwarn and type(unpatch(model)) is UNet
    with pytest.raises(RuntimeError, match="must match"):
        model(ODD)


@pytest.mark.parametrize("example", [(33, 33), (13, 19)])
def test_an_odd_example_gives_a_backbone_no_extra_row(example):
    model = Calls(lambda x: [x, F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 5, 4, 2)])
    any_size(model, rand(1, 1, *example))
    assert [y.shape[2:] for y in model(rand(1, 1, 32, 30))] == [(32, 30), (16, 15), (8, 8)]


@pytest.mark.parametrize(
    ("function", "example", "multiple"),
    [
        (lambda x: F.pad(x, (0, -x.shape[-1] % 64)), 50, 64),
        (lambda x: x.unfold(-1, 400, 160).mean(-1), 12345, 160),
        (lambda x: x[..., ::160], 12345, 160),
        (lambda x: x[0].stft(400, 160, window=x.new_ones(400), return_complex=True), 12345, 160),
        (
            lambda x: (x + x.new_ones(128)[: x.shape[-1]]).unflatten(-1, (-1, 16)).flatten(-2),
            96,
            16,
        ),
    ],
)
def test_a_window_that_no_layer_states_is_found(function, example, multiple):
    assert size_rule(Calls(function), rand(1, 1, example), dims=-1).multiple == (multiple,)


def test_a_mask_that_had_another_size_in_the_example_is_still_refused():
    model = Calls(lambda x, mask: by_eights(x) * F.interpolate(mask, size=x.shape[2:]))
    any_size(model, size_rule(model, rand(1, 1, 32, 32), rand(1, 1, 16, 16)))
    with pytest.raises(ShapeError, match="follow"):
        model(rand(1, 1, 20, 20), rand(1, 1, 20, 20))


def test_a_minimum_that_holds_only_jointly_leaves_a_strip_untouched():
    model = Calls(lambda x: x + F.instance_norm(F.avg_pool2d(x, 16)).square().mean())
    strip = rand(1, 1, 21, 200)
    expected = model(strip)
    any_size(model, rand(1, 1, 64, 64))
    assert torch.equal(model(strip), expected) and model(rand(1, 1, 21, 21)).shape[2:] == (21, 21)


def test_followers_that_are_channels_last_or_square():
    model = Calls(lambda x, flow: by_eights(x) * flow.sum(-1)[:, None])
    any_size(model, size_rule(model, rand(1, 1, 32, 32), rand(1, 32, 32, 2), follow="other"))
    x, flow = rand(1, 1, 13, 19), rand(1, 13, 19, 2)
    assert torch.equal(model(x, flow), x * flow.sum(-1)[:, None])

    model = Calls(lambda x, mask: (mask @ x).unflatten(1, (-1, 4)).flatten(1, 2))
    any_size(model, size_rule(model, rand(1, 16, 3), rand(1, 16, 16), dims=1, follow="other"))
    x, mask = rand(1, 13, 3), rand(1, 13, 13)
    torch.testing.assert_close(model(x, mask), mask @ x)


def test_infinity_from_the_padding_raises_but_nan_that_is_cropped_does_not():
    example, x = rand(1, 2, 32, 32).abs() + 1, rand(1, 2, 13, 19).abs() + 1
    with pytest.raises(ShapeError, match="fill="):
        any_size(Calls(lambda x: by_eights(x) + x.log().mean()), example, fill=0)(x)
    model = any_size(Calls(lambda x: by_eights(x) / x.norm(dim=1, keepdim=True)), example, fill=0)
    assert model(x).isfinite().all()


def test_a_distribution_of_torchs_is_cropped():
    normal, independent = torch.distributions.Normal, torch.distributions.Independent
    model = Calls(lambda x: independent(normal(by_eights(x), 1.0, validate_args=False), 2))
    result = any_size(model, rand(1, 2, 32, 32))(rand(1, 2, 13, 19))
    assert result.sample().shape == (1, 2, 13, 19) and result.event_shape == (13, 19)


def test_a_model_that_calls_itself_is_padded_once():
    class Twice(torch.nn.Module):
        def forward(self, x, again=True):
            return by_eights(x) + self(x[..., :1, :1], False) if again else x

    x = rand(1, 1, 13, 19)
    assert torch.equal(any_size(Twice(), SizeRule(8))(x), x + x[..., :1, :1])


def test_an_example_with_unclear_axes_gets_advice_that_works():
    model = nn.Sequential(nn.Conv1d(1, 4, 4, 4), nn.ConvTranspose1d(4, 1, 4, 4))
    example = torch.rand(1, 1, 64)
    with pytest.raises(ShapeError, match=r"dims=-1 for \(B, C, T\)"):
        any_size(model, example)
    any_size(model, example, dims=-1)
    assert model(torch.rand(1, 1, 61)).shape == (1, 1, 61)
