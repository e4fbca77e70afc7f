"""Other people's models, unedited. Each true rule is written from the architecture."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy
import pytest
import torch

from benchmarks.zoo import ZOO
from shapesafe import ShapeError, any_size, size_rule
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.slow


class Truth(NamedTuple):
    multiple: int | tuple
    remainder: int | tuple = 0
    offset: tuple | None = None  # Of every output, for each axis.
    channels_last: bool = False
    refused: str | None = None
    square: bool = False


CAUSAL = (4, 8, 8), (1, 0, 0)
TRUTH = {
    # smp's Unet resizes to each skip. Its other nets check for their encoder's output stride.
    "smp Unet": Truth(1),
    "smp UnetPlusPlus": Truth(32),
    "smp FPN": Truth(32),
    "smp PSPNet": Truth(8),
    "smp Linknet": Truth(32),
    "smp MAnet": Truth(32),
    "smp PAN": Truth(16),
    "smp DeepLabV3": Truth(8),
    "smp DeepLabV3Plus": Truth(16),
    "smp UPerNet": Truth(32),
    "smp Segformer": Truth(32),
    # The product of the strides. BasicUNet pads each join itself.
    "MONAI UNet, 1-D": Truth(8),
    "MONAI UNet, 2-D": Truth(8),
    "MONAI UNet, 3-D": Truth((2, 4, 4)),
    "MONAI UNet, stride 3": Truth(6),
    "MONAI AttentionUnet": Truth(8),
    "MONAI BasicUNet": Truth(1),
    "MONAI SegResNet": Truth(8),
    "MONAI DynUNet": Truth(8),
    "MONAI VNet": Truth(16),
    "MONAI AutoEncoder": Truth(4),
    "MONAI SwinUNETR": Truth(32),
    "MONAI UNETR": Truth(1, refused="fixed size"),
    # Three blocks halve twice. The conditioned U-Net resizes to each skip.
    "diffusers UNet2D": Truth(4),
    "diffusers UNet2DCondition": Truth(1),
    "diffusers ControlNet": Truth(4),
    "diffusers VAE": Truth(4),
    "diffusers VAE, encode": Truth(4),
    "diffusers VAE, decode": Truth(1),
    "diffusers tiny VAE": Truth(8),
    "diffusers VQModel": Truth(4, refused="commit_loss"),
    # The first frame has a latent of its own, and then four share one.
    "diffusers Wan VAE": Truth(*CAUSAL),
    "diffusers Wan VAE, encode": Truth(*CAUSAL, offset=(Fraction(3, 4), 0, 0)),
    "diffusers Wan VAE, decode": Truth(1, offset=(-3, 0, 0)),
    # Logits at a quarter, to which the other stages are resized.
    "SegFormer": Truth(4),
    # Four stages, each doubled and joined to the one before.
    "GLPN": Truth(32),
    # A square grid of 16-pixel patches, of which the last map is halved.
    "DPT": Truth(32, square=True),
    # It pads to its window, but then reshapes the result to the sizes from before that.
    "Swin2SR": Truth(8),
    "Encodec, encoder": Truth(20),
    "Encodec": Truth(20),
    # The last of the maps is at a stride of 32.
    "ConvNeXt backbone": Truth(32),
    "timm ResNet features": Truth(32),
    "timm MobileNet features": Truth(32),
    "timm Swin features": Truth(32, channels_last=True),
    "timm ViT": Truth(1, refused="fixed size"),
}


def each(value, count):
    return value if isinstance(value, tuple) else (value,) * count


def tensors(output):
    if isinstance(output, torch.Tensor):
        return [output]
    if isinstance(output, (list, tuple)):
        return [x for item in output for x in tensors(item)]
    return tensors(
        [*(output if isinstance(output, dict) else getattr(output, "__dict__", {})).values()]
    )


def padded(x, sizes):
    gaps = [new - old for new, old in zip(sizes, x.shape[2:], strict=True)]
    widths = [(0, 0), (0, 0), *((0, gap) for gap in gaps)]
    return torch.from_numpy(
        numpy.pad(x.numpy(), widths, "reflect" if len(gaps) > 1 else "constant")
    )


def cropped(y, sizes, valid, truth):
    first = y.dim() - len(sizes) - truth.channels_last
    for place, offset in enumerate(truth.offset or (0,) * len(sizes)):
        scale = Fraction(y.shape[first + place] - offset) / valid[place]
        y = y.narrow(first + place, 0, math.ceil(scale * sizes[place] + offset))
    return y


def test_each_model_has_a_true_rule():
    assert TRUTH.keys() == ZOO.keys() and len(ZOO) >= 40


@pytest.mark.parametrize("name", ZOO)
@torch.no_grad()
def test_the_rule_is_right_and_outputs_equal_a_pad_and_crop_by_hand(name):
    specimen, truth = ZOO[name], TRUTH[name]
    pytest.importorskip(specimen.library)
    torch.manual_seed(0)
    fn, (batch, channels, *example) = specimen.build(), specimen.shape
    rule = size_rule(
        fn, torch.rand(specimen.shape), **specimen.others(specimen.shape), **specimen.options
    )
    classes = each(truth.multiple, len(example)), each(truth.remainder, len(example))
    assert (rule.multiple, rule.remainder) == classes
    assert ("square" in str(rule)) == truth.square

    calls = []
    for changes in (-1, 3, 7), (5, 1, 2):
        sizes = [n + change for n, change in zip(example, changes, strict=False)]
        x, others = torch.rand(batch, channels, *sizes), specimen.others((batch, channels, *sizes))
        least = [max(sizes)] * len(sizes) if truth.square else sizes
        valid = [n + (r - n) % m for n, m, r in zip(least, *classes, strict=True)]
        by_hand = {
            key: padded(value, [8 * n for n in valid]) if key == "controlnet_cond" else value
            for key, value in others.items()
        }
        outputs = [] if truth.refused else tensors(fn(padded(x, valid), **by_hand))
        calls.append((x, others, [cropped(y, sizes, valid, truth) for y in outputs]))

    model = any_size(fn, rule)
    fn = model if specimen.method == "forward" else getattr(model, specimen.method)
    for x, others, expected in calls:
        if truth.refused:
            with pytest.raises(ShapeError, match=truth.refused):
                fn(x, **others)
            continue
        assert expected
        for result, wanted in zip(tensors(fn(x, **others)), expected, strict=True):
            assert_identical(result.contiguous(), wanted.contiguous())
