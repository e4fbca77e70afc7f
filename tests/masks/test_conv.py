import random

import pytest
import torch
from torch import nn

from shapesafe import ShapeError, conv_lengths
from shapesafe._masks.conv import _KEEPING


def test_two_strided_convolutions():
    layers = nn.Sequential(nn.Conv1d(1, 1, 3, 2), nn.ReLU(), nn.Sequential(nn.Conv1d(1, 1, 3, 2)))
    assert conv_lengths([100, 50], layers).tolist() == [24, 11]
    assert conv_lengths([100, 50], (3, 2, 0), (3, 2, 0)).tolist() == [24, 11]


def random_layer(rng, rank):
    kernel, stride, dilation = (tuple(rng.randint(1, 4) for _ in range(rank)) for _ in range(3))
    padding = tuple(rng.randint(0, k // 2) for k in kernel)
    ceil = rng.random() < 0.5
    kind, *arguments = rng.choice(
        [
            ("Conv", 1, 1, kernel, stride, padding, dilation),
            ("Conv", 1, 1, 3, 1, rng.choice(["same", "valid"]), dilation),
            ("ConvTranspose", 1, 1, kernel, stride, padding, [s - 1 for s in stride]),
            ("MaxPool", kernel, stride, padding, 1, False, ceil),
            ("MaxPool", 2, None, 0, dilation, False, ceil),
            ("AvgPool", kernel, stride, padding, ceil),
            ("LPPool", 2, 3, rng.choice([None, 2]), ceil),
        ]
    )
    return getattr(nn, f"{kind}{rank}d")(*arguments)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_matches_each_sequence_run_alone(rank):
    for seed in range(60):
        rng = random.Random(seed)
        layer, axis = random_layer(rng, rank), rng.randrange(rank)
        lengths, expected = range(1 if rank == 1 else 13, 20), []
        for n in lengths:
            x = torch.ones(1, 1, *(n if i == axis else 13 for i in range(rank)))
            try:
                expected.append(layer(x).shape[2 + axis])
            except RuntimeError:  # Too short for the kernel.
                expected.append(0)
        for dim in 2 + axis, axis - rank:
            assert conv_lengths(lengths, layer, dim=dim).tolist() == expected, layer


def test_empty_stays_empty_and_narrow_integers_do_not_overflow():
    lengths = torch.tensor([0, 255], dtype=torch.uint8)
    assert conv_lengths(lengths, (1, 1, 2)).tolist() == [0, 259]


def test_takes_wrapped_lazy_and_length_keeping_layers():
    layers = nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 4, 3)),
        nn.GLU(1),
        nn.LazyConv1d(2, 2),
        nn.AdaptiveAvgPool2d((None, 1)),
        *(kind.__new__(kind) for kind in _KEEPING),
    )
    assert conv_lengths([10], layers, dim=2).tolist() == [7]


class CausalConv(nn.Conv1d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (2, 0)))


class Residual(nn.Sequential):
    def forward(self, x):
        return x


@pytest.mark.parametrize(
    ("layer", "dim", "error", "words"),
    [
        (nn.Linear(2, 2), None, TypeError, "what Linear does"),
        (nn.Sequential(nn.Upsample(scale_factor=2)), None, TypeError, "what Upsample does"),
        (nn.GLU(), None, TypeError, "what GLU does"),
        (CausalConv(1, 1, 3), None, TypeError, "what CausalConv does"),
        (Residual(nn.Conv1d(1, 1, 3)), None, TypeError, "what Residual does"),
        (nn.AdaptiveAvgPool1d(4), None, TypeError, "fixed size"),
        (nn.Conv2d(1, 1, 3), None, ValueError, "Pass dim"),
        (nn.Conv2d(1, 1, 3), 1, ShapeError, "axes 2 to 3"),
        ((3, 2), None, ValueError, r"\(kernel, stride, padding\)"),
        ((3, 0, 0), None, ValueError, "stride must be at least 1"),
    ],
)
def test_refuses_a_layer_that_it_cannot_follow(layer, dim, error, words):
    with pytest.raises(error, match=words):
        conv_lengths([9], layer, dim=dim)


def test_refuses_bad_lengths():
    with pytest.raises(ShapeError, match="never negative"):
        conv_lengths([-1], (3, 1, 1))
    with pytest.raises(TypeError, match="integers"):
        conv_lengths([0.5], (3, 1, 1))
