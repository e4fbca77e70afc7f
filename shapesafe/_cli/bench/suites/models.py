"""Whole models, with shapesafe and with the hand-written fix. Most of their time is not ours."""

import copy
import functools
import random
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._align import cat
from ...._masks import Packing, attention_mask
from ...._models import patch
from ..case import Case, Settings, Timing
from ..networks import Tagger, UNet
from ..timing import assert_equal, race

_close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)


def cases(settings: Settings) -> Iterator[Case]:
    yield Case("training step, 2x3x125x189", "U-Net", 0, lambda: _training_step(settings))
    yield Case("patched pass, 1x3x256x256", "cost of patch", 0, lambda: _patched_pass(settings))
    if not settings.quick:
        yield Case("32 sentences, padded", "NER inference", 0, lambda: _tagging(settings, False))
    yield Case("32 sentences, packed", "NER inference", 0, lambda: _tagging(settings, True))


def _pad_to_skip(up: Tensor, skip: Tensor) -> Tensor:
    if up.shape != skip.shape:
        up = F.pad(
            up, (0, skip.shape[3] - up.shape[3], 0, skip.shape[2] - up.shape[2]), "replicate"
        )
    return torch.cat([up, skip], 1)


def _training_step(settings: Settings) -> list[Timing]:
    ours = UNet(lambda up, skip: cat([up, skip], 1, like=skip)).to(settings.device)
    theirs = copy.deepcopy(ours)
    theirs.join = _pad_to_skip
    image = torch.rand(2, 3, 125, 189, device=settings.device)

    def step(model: UNet) -> Callable[[], Tensor]:
        # A rate of zero does an optimizer's work, and keeps the two models comparable.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

        def run() -> Tensor:
            loss = (model(image) - image).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return run

    return race(
        settings, step(ours), {"F.pad and torch.cat": step(theirs)}, check=_close, seconds=12
    )


@torch.no_grad()
def _patched_pass(settings: Settings) -> list[Timing]:
    """At a size that needs no mending, so that the mode's own cost is all that differs."""
    model = UNet().to(settings.device)
    patched, image = patch(copy.deepcopy(model)), torch.rand(1, 3, 256, 256, device=settings.device)
    peers = {"unpatched": lambda: model(image)}
    check = _close if image.is_cuda else assert_equal  # cuDNN does not promise the same bits twice.
    return race(
        settings, lambda: patched(image), peers, check=check, launches_kernel=False, seconds=8
    )


@torch.no_grad()
def _tagging(settings: Settings, packed: bool) -> list[Timing]:
    device, model = settings.device, Tagger().to(settings.device).eval()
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

    return race(
        settings,
        in_packs if packed else padded,
        {"padded, arange mask": by_arange},
        check=lambda result, expected: _close(result[real], expected[real]),
        seconds=6,
    )
