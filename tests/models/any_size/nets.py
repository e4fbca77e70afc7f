"""Small models with a known rule."""

import torch
import torch.nn.functional as F
from torch import nn


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, other=None):
        return self.function(x) if other is None else self.function(x, other)


class UNet(nn.Module):
    """It takes multiples of 4."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(1, 2, 3, 2, 1), nn.BatchNorm2d(2), nn.Conv2d(2, 2, 3, 2, 1)
        )
        self.up, self.head = nn.ConvTranspose2d(2, 2, 4, 4), nn.Conv2d(3, 1, 3, padding=1)

    def forward(self, x):
        return self.head(torch.cat([self.up(self.down(x)), x], 1))


class ValidUNet(nn.Module):
    """It takes 92 + 8k, and gives 88 less."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 5)

    def forward(self, x, depth=3):
        x = self.conv(x)
        if depth == 0:
            return x
        up = F.interpolate(self.forward(F.max_pool2d(x, 2), depth - 1), scale_factor=2)
        top, left = ((n - m) // 2 for n, m in zip(x.shape[2:], up.shape[2:], strict=True))
        return self.conv(up + x[..., top : top + up.shape[2], left : left + up.shape[3]])


def upscale(x):
    """It doubles, and needs a multiple of 8."""
    return F.pixel_shuffle(F.pixel_unshuffle(x, 8).cumsum(1).repeat(1, 4, 1, 1), 16)


def by_eights(x):
    """It changes nothing, and needs a multiple of 8."""
    return F.pixel_shuffle(F.pixel_unshuffle(x, 8), 8)


def pad_to(x, height, width, value=None):
    """It reflects, unless it gets a value."""
    widths = 0, width - x.shape[-1], 0, height - x.shape[-2]
    return F.pad(x, widths, "reflect") if value is None else F.pad(x, widths, value=value)
