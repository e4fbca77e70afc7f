"""Calls whose shapes are right, but whose values a pad and a crop would spoil, and sound ones."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from shapesafe import ShapeError, SizeRule, any_size, size_rule
from tests.align.oracle import rand
from tests.models.any_size.nets import Calls, by_eights, pad_to

EXAMPLE, ODD = rand(2, 1, 16, 16), rand(2, 1, 13, 19)


def net(x):
    """It needs a multiple of 8, and its norm spreads the padding over all values."""
    return F.group_norm(F.avg_pool2d(by_eights(x), 3, 1, 1), 1)


def warp(x, matrix):
    grid = F.affine_grid(x.new_tensor([matrix]).expand(len(x), 2, 3), x.shape, align_corners=False)
    return F.grid_sample(x, grid, align_corners=False)


def ramp(x):
    return torch.linspace(-1, 1, x.shape[-1], device=x.device)


def columns(x):
    return torch.arange(x.shape[-1], device=x.device)


def relative_bias(x):
    table = F.interpolate(x.new_tensor([[[0, 9, 1]]]), 2 * x.shape[-1] - 1, mode="linear")[0, 0]
    return table[columns(x) + x.shape[-1] - 1]


def flow_warp(x):
    rows, columns = (torch.linspace(-1, 1, n, device=x.device) for n in x.shape[2:])
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
    flow = F.interpolate(F.avg_pool2d(x, 8), scale_factor=8, mode="bilinear", align_corners=True)
    return F.grid_sample(x, grid + flow.movedim(1, -1) / x.shape[-1], align_corners=True)


def written_into(x):
    out = torch.zeros_like(x)
    out[:, :1] = x.flip(2)
    return out


def in_windows(x):
    """It mixes windows of 4 by 4, which share the batch axis, as Swin does."""
    batch, _, height, width = x.shape
    windows = x.view(batch, height // 4, 4, width // 4, 4).transpose(2, 3).reshape(-1, 16)
    windows = (windows @ windows.new_ones(16, 16).tril()).view(batch, height // 4, -1, 4, 4)
    return windows.transpose(2, 3).reshape(x.shape)


def unpatchified(x):
    tokens = F.pixel_unshuffle(x, 4).flatten(2).mT
    tokens = tokens + tokens.mean(1, keepdim=True)
    patches = tokens.reshape(len(x), x.shape[2] // 4, -1, 4, 4)
    return torch.einsum("nhwpq->nhpwq", patches).reshape(x.shape)


def on_a_grid(x):
    """It mixes positions that lie a quarter of the width apart, as MaxViT does."""
    return x.unflatten(-1, (4, -1)).mT.cumsum(-1).mT.flatten(-2)


def pair(x, axis):
    return torch.stack([net(x), x], axis)


SPOILT = {
    "flip": (lambda x: net(x).flip(-1), "flipped"),
    "flip of the input": (lambda x: net(x.flip(2)), "flipped"),
    "two flips": (lambda x: net(x.flip(2)).flip(3), "flipped"),
    "one flip of each axis": (lambda x: net(x).flip(3).mT.flip(3).mT, "flipped"),
    "a pad in front": (lambda x: F.pad(net(x), (x.shape[3] // 2, 0)), "size"),
    "flip in place": (lambda x: written_into(net(x)), "flipped"),
    "flip by index": (lambda x: net(x)[..., torch.arange(x.shape[-1] - 1, -1, -1)], "flipped"),
    "argsort": (lambda x: net(x).argsort(-1), "indices"),
    "rot90": (lambda x: net(x).rot90(1, (2, 3)), "flipped"),
    "indices": (lambda x: F.max_pool2d(net(x), 2, return_indices=True), "output 1 holds indices"),
    "spectrum": (lambda x: torch.fft.fft2(net(x)).abs(), "spectrum"),
    "half a spectrum": (lambda x: torch.fft.rfft(net(x)), "spectrum"),
    "affine_grid": (lambda x: warp(net(x), [[0.8, 0.2, 0], [-0.2, 0.8, 0]]), "grid"),
    "linspace": (lambda x: by_eights(x) + 0.1 * ramp(x), "grid"),
    "arange": (lambda x: net(x) + torch.arange(x.shape[-1]).to(x) / x.shape[-1], "grid"),
    "a grid by its maximum": (lambda x: net(x) + columns(x) / columns(x).max(), "grid"),
    "a grid by its step": (lambda x: net(x) + torch.arange(0, 0.999, 1 / x.shape[3]).to(x), "grid"),
    "a centred grid": (lambda x: net(x) + (columns(x) - x.shape[-1] / 2) / 9, "grid"),
    "a window": (lambda x: net(x) * torch.hann_window(x.shape[-1], device=x.device), "grid"),
    "flipped indices": (lambda x: net(x)[..., columns(x).flip(0)], "flipped"),
    "fftshift": (lambda x: torch.fft.fftshift(net(x), (2, 3)), "rolled"),
    "a second half": (lambda x: net(x).chunk(2, -1), "output 1 is rolled, sliced"),
    "a centre crop": (lambda x: net(x)[:, :, x.shape[2] // 4 : -x.shape[2] // 4], "sliced"),
    "concat": (lambda x: torch.cat([net(x), F.avg_pool2d(x, (1, 4))], -1).relu(), "concatenated"),
    "repeat": (lambda x: net(x).repeat(1, 1, 1, 2), "concatenated"),
    "stacked columns": (lambda x: pair(x, 3).flatten(3).relu(), "concatenated"),
    "stacked rows": (lambda x: pair(x, 2).reshape(len(x), 1, -1, x.shape[3]), "concatenated"),
    "by way of tokens": (lambda x: pair(x, 3).flatten(2).view(*x.shape[:3], -1), "concatenated"),
    "expanded": (lambda x: net(x)[:, :, None].expand(-1, -1, 3, -1, -1).flatten(2, 3), "concat"),
    "stacked, then a linear head": (
        lambda x: F.linear(pair(x, 3).flatten(3)[..., None].clone(), x.new_ones(1, 1))[..., 0],
        "concatenated",
    ),
    "tiles": (lambda x: net(x).unflatten(-1, (2, -1)).movedim(3, 1).flatten(1, 2), "tiled"),
    "transposed": (lambda x: net(x).mT + 0 * x, "transposed"),
}
SOUND = {
    "flipping back": lambda x: net(x) + net(x.flip(3)).flip(3),
    "turning back": lambda x: net(x.rot90(1, (2, 3))).rot90(-1, (2, 3)),
    "flipping back while transposed": lambda x: net(x.flip(3)).mT.flip(2).mT,
    "flipped channels": lambda x: net(x).expand(-1, 3, -1, -1).flip(1)[:, :1],
    "a filter by FFT": lambda x: torch.fft.irfft2(torch.fft.rfft2(net(x)) * 2),
    "unpooling": lambda x: F.max_unpool2d(*F.max_pool2d(net(x), 2, return_indices=True), 2),
    "a warp that moves nothing": lambda x: warp(net(x), [[1, 0, 0], [0, 1, 0]]),
    "a warp by a flow": flow_warp,
    "encoded positions": lambda x: net(x) + (9 * ramp(x)).sin(),
    "pyramid pooling": lambda x: net(x) + F.interpolate(F.adaptive_avg_pool2d(x, 3), x.shape[2:]),
    "rolling back": lambda x: torch.fft.ifftshift(net(torch.fft.fftshift(x, 3)), 3),
    "a relative bias": lambda x: net(x) + relative_bias(x),
    "pixel coordinates": lambda x: net(x) + columns(x) / x.new_tensor(9),
    "windows": lambda x: in_windows(net(x)),
    "unpatchify": lambda x: unpatchified(net(x)),
    "a grid of windows": lambda x: on_a_grid(net(x)),
    "interleaving": lambda x: F.avg_pool2d(pair(x, 4).flatten(3), (1, 2)),
    "rows in the batch": lambda x: net(x).transpose(1, 2).flatten(0, 1).sin().view(x.shape),
    "two halves": lambda x: torch.cat([half * 2 for half in net(x).chunk(2, -1)], -1),
}


@pytest.mark.parametrize("name", SPOILT)
def test_an_output_that_padding_would_spoil_is_an_error(name):
    function, words = SPOILT[name]
    model = any_size(Calls(function), torch.zeros_like(EXAMPLE))
    for x in torch.zeros_like(ODD), ODD:
        with pytest.raises(ShapeError, match=words):
            model(x)
    assert_close(model(EXAMPLE), function(EXAMPLE))


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_that_looks_alike_works(name):
    function = SOUND[name]
    expected = function(pad_to(ODD, 16, 24))[..., :13, :19]
    for rule in EXAMPLE, SizeRule(8):
        assert_close(any_size(Calls(function), rule)(ODD), expected)


def test_a_pixel_shuffle_that_is_written_as_stacks_works():
    def forward(x):
        wide = pair(x, 4).flatten(3)
        return torch.stack([wide, -wide], 3).flatten(2, 3)

    expected = forward(pad_to(ODD, 16, 24))[..., :26, :38]
    assert_close(any_size(Calls(forward), EXAMPLE)(ODD), expected)


def test_samples_that_share_an_axis_with_their_frames_are_an_error_but_one_sample_is_not():
    model = Calls(lambda x: x.unflatten(1, (-1, 4)).flatten(0, 2))
    any_size(model, rand(1, 8, 3), dims=1)
    assert torch.equal(model(x := rand(1, 7, 3)), x[0])
    with pytest.raises(ShapeError, match="concatenated"):
        model(rand(2, 7, 3))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_written_rule_is_checked_too_and_after_pickling(mode):
    model = any_size(nn.Sequential(Calls(torch.fliplr)), SizeRule(8, dims=1))
    with mode(), pytest.raises(ShapeError, match="flipped"):
        pickle.loads(pickle.dumps(model))(rand(2, 13))


def test_a_written_rule_does_not_hide_a_transposed_output():
    with pytest.raises(ShapeError, match="transposed"):
        any_size(Calls(lambda x: by_eights(x).mT), SizeRule(8))(ODD[..., :15])


def test_a_flip_minds_only_its_own_axis_and_may_be_let_through():
    function, x = SPOILT["flip"][0], ODD[..., :16]
    assert_close(any_size(Calls(function), EXAMPLE)(x), function(pad_to(x, 16, 16))[:, :, :13])
    model = any_size(Calls(function), EXAMPLE, uncropped=True)
    assert_close(model(ODD), function(pad_to(ODD, 16, 24)))


def test_each_kind_of_call_is_checked_and_only_once(monkeypatch):
    passes = []
    monkeypatch.setattr(Calls, "count", staticmethod(passes.append), raising=False)

    def forward(x, flips):
        Calls.count(x.shape)
        return net(x).flip(2) if flips else net(x)

    model = any_size(Calls(forward), SizeRule(8))
    model(ODD, False)
    passes.clear()
    model(rand(2, 1, 21, 30), False)
    assert passes == [(2, 1, 24, 32)]
    with pytest.raises(ShapeError, match="flipped"):
        model(ODD, True)


def test_a_model_that_gets_its_weights_later_is_checked_then():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), Calls(lambda x: by_eights(x).flip(2)))
    nn.init.zeros_(model[0].weight)
    any_size(model, EXAMPLE)(ODD)
    nn.init.ones_(model[0].weight)
    with pytest.raises(ShapeError, match="flipped"):
        model(ODD)


def test_a_small_map_that_the_model_resizes_must_follow():
    def forward(x, depth):
        return net(x) + 0.1 * F.interpolate(depth, x.shape[2:], mode="bilinear")

    depth = rand(2, 1, 4, 5)
    for example in (EXAMPLE, torch.zeros(2, 1, 4, 4)), (SizeRule(8),):
        with pytest.raises(ShapeError, match=r"(?s)resizes the argument other.*follow='other'"):
            any_size(Calls(forward), *example)(ODD, depth)
    model = any_size(Calls(forward), EXAMPLE, rand(2, 1, 4, 4), follow="other")
    expected = forward(pad_to(ODD, 16, 24), pad_to(depth, 4, 6))[..., :13, :19]
    assert_close(model(ODD, depth), expected)
    style = rand(2, 1, 1, 1)
    expected = forward(pad_to(ODD, 16, 24), style)[..., :13, :19]
    assert_close(any_size(Calls(forward), EXAMPLE, style)(ODD, style), expected)


def test_lengths_as_fractions_are_an_error_and_as_counts_are_not():
    def masked(x, lengths):
        inside = torch.arange(x.shape[-1], device=x.device) < lengths[:, None, None]
        return x.unflatten(-1, (-1, 4)).flatten(-2) * inside

    wave, x = rand(2, 1, 32), rand(2, 1, 29)
    model = Calls(lambda x, shares: masked(x, shares * x.shape[-1]))
    with pytest.raises(ShapeError, match="argument other as fractions"):
        any_size(model, wave, torch.ones(2), dims=-1)(x, torch.tensor([1, 0.5]))
    lengths = torch.tensor([29, 7])
    result = any_size(Calls(masked), wave, lengths, dims=-1)(x, lengths)
    assert torch.equal(result, masked(F.pad(x, (0, 3)), lengths)[..., :29])


def test_a_spectrogram_and_its_inverse_work():
    def forward(x):
        window = torch.hann_window(16, device=x.device)
        spectrogram = x.stft(16, 4, window=window, return_complex=True)
        return spectrogram.istft(16, 4, window=window)

    x = rand(2, 61)
    assert_close(any_size(Calls(forward), rand(2, 64), dims=-1)(x), x)


class Remembers(nn.Module):
    def __init__(self, reads):
        super().__init__()
        self.reads, self.maps = reads, None

    def set_image(self, x):
        self.maps = by_eights(x)

    def forward(self, x):
        y = by_eights(x)
        self.maps = y + self.maps if self.reads and self.maps is not None else y
        return self.maps


def test_a_state_that_is_kept_is_an_error_but_a_map_that_is_only_noted_is_not():
    for rule in EXAMPLE, SizeRule(8):
        model = any_size(Remembers(reads=True), rule)
        with pytest.raises(ShapeError, match="stores maps"):
            model(ODD)
        assert model.maps is None
        with pytest.raises(ShapeError, match="stores maps"):
            any_size(Remembers(reads=False).set_image, rule).set_image(ODD)
        assert torch.equal(any_size(Remembers(reads=False), rule)(ODD), ODD)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_state_that_is_returned_names_uncropped(stride):
    def step(x, state=None):
        new = F.avg_pool2d(by_eights(x), stride) + (0 if state is None else state)
        return F.interpolate(new, scale_factor=stride), new

    model = any_size(Calls(step), EXAMPLE)
    with pytest.raises(ShapeError, match=r"uncropped=\('1',\)"):
        model(ODD, model(ODD)[1])
    any_size(model, EXAMPLE, uncropped=("1",))
    padded = pad_to(ODD, 16, 24)
    assert_close(model(ODD, model(ODD)[1])[0], step(padded, step(padded)[1])[0][..., :13, :19])


class Video(nn.Module):
    """It takes 4k+1 frames, and drops any others at the end."""

    def encode(self, x):
        starts = range(1, x.shape[2] - 3, 4)
        return torch.cat([x[:, :, :1], *(x[:, :, i : i + 4].mean(2, True) for i in starts)], 2)

    def forward(self, x):
        return self.encode(x).repeat_interleave(4, 2)[:, :, 3:]


def causal_convolution(x):
    return F.conv3d(F.pad(x, (0, 0, 0, 0, 3, 0)), x.new_ones(1, 1, 4, 1, 1), stride=(4, 1, 1))


@pytest.mark.parametrize("frames", [6, 7, 8, 9])
@pytest.mark.parametrize("encode", [Video().encode, Calls(causal_convolution)])
def test_an_encoder_that_drops_frames_gets_its_true_rule(encode, frames):
    rule = size_rule(encode, rand(1, 1, frames, 2, 2))
    assert (rule.multiple[0], rule.remainder[0]) == (4, 1)


def test_a_rule_whose_sizes_drop_frames_is_an_error():
    model = any_size(Calls(causal_convolution), SizeRule((4, 1, 1), scale=(1 / 4, 1, 1)))
    with pytest.raises(ShapeError, match="ignores its last frames"):
        model(rand(1, 1, 7, 2, 2))


def test_another_method_is_not_left_to_drop_frames():
    clip, x = rand(1, 1, 9, 2, 2), rand(1, 1, 7, 2, 2)
    for rule in clip, SizeRule((4, 1, 1), (1, 0, 0)):
        model = any_size(Video(), rule)
        assert model(x).shape == x.shape and model.encode(clip).shape[2] == 3
        with pytest.raises(ShapeError, match=r"any_size\(model\.encode, "):
            model.encode(x)
    any_size(model.encode, clip)
    assert any_size(model, clip).encode(x).shape[2] == 3
