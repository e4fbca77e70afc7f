"""Times whole models, with shapesafe and with a hand-written fix. Most of the time is not ours."""

import copy
import importlib.util
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .... import patch
from ...._align import cat
from ...._masks import Packing, attention_mask
from ..case import Case, Contest, Settings, assert_equal
from ..harness import compiled, race
from ..networks import Tagger, UNet
from . import padding

_close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)

# Nets of segmentation_models_pytorch, with their encoders.
_SEGMENTERS = {
    "Segformer": "mit_b0",
    "UPerNet": "resnet18",
    "DeepLabV3Plus": "resnet18",
    "FPN": "resnet18",
    "PSPNet": "resnet18",
    "Unet": "resnet18",
}


def cases(settings: Settings) -> Iterator[Case]:
    def case(name: str, group: str, build: Callable[..., Contest], *args: object) -> Case:
        return Case(name, group, 0, partial(race, settings, partial(build, settings, *args)))

    yield case("training step, 2x3x125x189", "U-Net", _unet, True, None)
    yield case("patched pass, 1x3x256x256", "cost of patch", _patched_pass)
    yield case("32 sentences, packed", "NER inference", _tagging, True)
    yield from padding.cases(settings)
    if settings.quick:
        return
    yield case("32 sentences, padded", "NER inference", _tagging, False)
    for name, trains, dynamic in [
        ("inference", False, False),
        ("inference, dynamic", False, True),
        ("training step", True, False),
    ]:
        yield case(f"{name}, 2x3x125x189", "compiled U-Net", _unet, trains, dynamic)
    absent = not importlib.util.find_spec("segmentation_models_pytorch")
    for name in _SEGMENTERS:
        found = case(f"{name} training step, 2x3x224x224", "fast_resize", _segmenter, name)
        yield replace(found, skipped="it needs segmentation_models_pytorch" if absent else None)


def _pad_to_skip(up: Tensor, skip: Tensor) -> Tensor:
    if up.shape != skip.shape:
        up = F.pad(
            up, (0, skip.shape[3] - up.shape[3], 0, skip.shape[2] - up.shape[2]), "replicate"
        )
    return torch.cat([up, skip], 1)


def _repeat_edges(up: Tensor, skip: Tensor) -> Tensor:
    """Pad and concatenate without F.pad, whose backward Inductor 2.14 fails on in this net."""
    for axis in 2, 3:
        if up.shape[axis] < skip.shape[axis]:
            up = torch.cat([up, up.narrow(axis, -1, 1)], axis)
    return torch.cat([up, skip], 1)


def _training_step(
    model: Callable[[Tensor], Tensor], weights: nn.Module, image: Tensor
) -> Callable[[], Tensor]:
    # A rate of zero does an optimizer's work, and keeps the two models comparable.
    optimizer = torch.optim.SGD(weights.parameters(), lr=0.0)

    def run() -> Tensor:
        torch.manual_seed(0)  # For dropout.
        loss = (model(image) - image).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return run


def _unet(settings: Settings, trains: bool, dynamic: bool | None) -> Contest:
    """Time a U-Net. Both sides are compiled, unless `dynamic` is None."""
    net = UNet(lambda up, skip: cat([up, skip], 1, like=skip)).to(settings.device)
    by_hand = copy.deepcopy(net)
    by_hand.join = _repeat_edges if trains and dynamic is not None else _pad_to_skip
    image = torch.rand(2, 3, 125, 189, device=settings.device)

    def bind(weights: UNet) -> Callable[[], Tensor]:
        model = weights if dynamic is None else compiled(weights, dynamic)
        return (
            _training_step(model, weights, image)
            if trains
            else partial(torch.no_grad()(lambda x: model(x)), image)
        )

    eager = dynamic is None
    return Contest(
        bind(net),
        {"by hand": bind(by_hand)},
        check=_close,
        backend="every" if eager else "best",
        launches_kernel=eager,
        seconds=12,
    )


def _segmenter(settings: Settings, name: str) -> Contest:
    import segmentation_models_pytorch as smp

    theirs = getattr(smp, name)(_SEGMENTERS[name], encoder_weights=None, classes=3)
    ours = patch(copy.deepcopy(theirs.to(settings.device)), fast_resize=True)
    image = torch.rand(2, 3, 224, 224, device=settings.device)
    peers = {"unpatched": _training_step(theirs, theirs, image)}
    return Contest(
        _training_step(ours, ours, image), peers, check=_close, backend="best", seconds=30
    )


def _patched_pass(settings: Settings) -> Contest:
    """Time `patch` at a size that needs no fix, so that its own cost is all that differs."""
    model = UNet().to(settings.device).requires_grad_(False)
    patched, image = patch(copy.deepcopy(model)), torch.rand(1, 3, 256, 256, device=settings.device)
    peers = {"unpatched": lambda: model(image)}
    check = _close if image.is_cuda else assert_equal  # cuDNN does not promise the same bits twice.
    return Contest(
        lambda: patched(image), peers, check=check, backend="best", launches_kernel=False, seconds=8
    )


def _tagging(settings: Settings, packed: bool) -> Contest:
    device, model = settings.device, Tagger().to(settings.device).eval().requires_grad_(False)
    # Skewed as news sentences are: most are short, and a few set the batch's width.
    draw = random.Random(0)
    sizes = [min(int(draw.lognormvariate(3, 0.6)) + 3, 128) for _ in range(32)]
    lengths, width = torch.tensor(sizes, device=device), max(sizes)
    tokens = torch.randint(Tagger.WORDS, (len(sizes), width), device=device)
    real = torch.arange(width, device=device) < lengths[:, None]

    def by_arange() -> Tensor:
        positions = torch.arange(width, device=device)
        return model(tokens, positions, (positions < lengths[:, None])[:, None, None])

    def padded() -> Tensor:
        mask = attention_mask(lengths, like=tokens)
        return model(tokens, mask.position_ids(), mask.sdpa())

    def in_packs() -> Tensor:
        packing = Packing(sizes, width)
        mask = packing.mask.to(device)
        return packing.unpack(model(packing.pack(tokens), mask.position_ids(), mask.sdpa()))

    return Contest(
        in_packs if packed else padded,
        {"padded, arange mask": by_arange},
        check=lambda result, expected: _close(result[real], expected[real]),
        seconds=6,
    )
