"""Other people's U-Nets, unedited, at sizes where they crash."""

import pytest
import torch

import shapesafe
from shapesafe._models.patch.api import PatchMode
from tests.align.oracle import rand
from tests.support.tensors import assert_identical

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:shapesafe mended")]

WIDTH = 32


def build(name):
    torch.manual_seed(0)
    if name == "UNet2DModel":
        return pytest.importorskip("diffusers").UNet2DModel(
            in_channels=1,
            out_channels=1,
            block_out_channels=(4, 4, 8, 8),
            layers_per_block=1,
            norm_num_groups=2,
            attention_head_dim=4,
        )
    nets = pytest.importorskip("monai.networks.nets")
    if name == "AttentionUnet":
        return nets.AttentionUnet(2, 1, 1, (2, 4, 4, 8), (2, 2, 2))
    if name == "SegResNet":
        return nets.SegResNet(2, 8, 1, 1)
    if name == "DynUNet":
        return nets.DynUNet(2, 1, 1, [3] * 4, [1, 2, 2, 2], [2] * 3, filters=[2, 4, 4, 8])
    return nets.VNet(2, 1, 1)


def run(model, x):
    return model(x, 1).sample if type(model).__name__ == "UNet2DModel" else model(x)


def assert_trains(model, height):
    x = rand(2, 1, height, WIDTH)
    model.zero_grad()
    y = run(model, x)
    assert y.shape == x.shape
    (y - x).square().mean().backward()
    first = next(model.parameters()).grad
    assert first.isfinite().all() and first.any()


@pytest.mark.parametrize("name", ["DynUNet", "VNet", "UNet2DModel"])
def test_trains_with_torch_cat_swapped_for_ours(name, monkeypatch):
    model = build(name)
    with pytest.raises(RuntimeError, match="must match"):
        run(model, rand(2, 1, 61, WIDTH))
    monkeypatch.setattr(torch, "cat", shapesafe.cat)
    for height in (50, 61, 67):
        assert_trains(model, height)


@pytest.fixture
def joins(monkeypatch):
    """The height and width that each cat and + of a patched model gives."""
    sizes, handle = [], PatchMode.__torch_function__

    def watch(self, func, *rest):
        result = handle(self, func, *rest)
        if func in (torch.cat, torch.add, torch.Tensor.add) and result.dim() == 4:
            sizes.append(result.shape[2:])
        return result

    monkeypatch.setattr(PatchMode, "__torch_function__", watch)
    return sizes


@pytest.mark.parametrize("name", ["AttentionUnet", "SegResNet", "DynUNet", "VNet", "UNet2DModel"])
def test_patched_it_trains_at_every_height_and_each_join_has_the_encoders_size(name, joins):
    model = build(name).eval()
    even = rand(1, 1, 64, WIDTH)
    expected = run(model, even)
    assert_identical(run(shapesafe.patch(model), even), expected)
    model.train()
    for height in range(49, 81):
        joins.clear()
        assert_trains(model, height)
        # The width halves exactly, so it tells a join's level. VNet alone rounds down.
        assert len({width for _, width in joins}) >= 3
        for size, width in joins:
            stride = WIDTH // width
            assert size == (height // stride if name == "VNet" else -(-height // stride))


def test_a_video_unet_returns_its_latents_size():
    down = [torch.nn.Conv3d(2, 2, 3, (1, 2, 2), 1) for _ in range(3)]
    merge, skips = torch.nn.Conv3d(4, 2, 1), [rand(1, 2, 3, 60, 80)]
    for layer in down:
        skips.append(layer(skips[-1]))
    x = skips.pop()
    for skip in reversed(skips):
        x = merge(
            shapesafe.cat([torch.nn.functional.interpolate(x, scale_factor=(1, 2, 2)), skip], 1)
        )
        assert x.shape == skip.shape
