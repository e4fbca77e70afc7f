"""Defines small models for the benchmark, the demo and the tests. The caller supplies the fix."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Join = Callable[[Tensor, Tensor], Tensor]


def plain_join(up: Tensor, skip: Tensor) -> Tensor:
    return torch.cat([up, skip], 1)


def _block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.ReLU(),
    )


class UNet(nn.Module):
    """Runs the usual U-Net. With `plain_join` it needs sides that are multiples of 2 ** levels."""

    def __init__(self, join: Join = plain_join, width: int = 16, levels: int = 3) -> None:
        super().__init__()
        self.join, self.pool = join, nn.MaxPool2d(2)
        widths = [width << level for level in range(levels + 1)]
        self.down = nn.ModuleList(map(_block, [3, *widths], widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(_block(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(width, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            x = block(self.pool(x) if skips else x)
            skips.append(x)
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = block(self.join(grow(x), skip))
        return self.head(x)


class _EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, attends: Tensor) -> Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, attends)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Tagger(nn.Module):
    """Gives each token one of nine tags, with an encoder of four layers that is 256 wide."""

    WORDS = 8000

    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(self.WORDS, 256), nn.Embedding(512, 256)
        self.layers = nn.ModuleList(_EncoderLayer(256, heads=4) for _ in range(4))
        self.head = nn.Linear(256, 9)

    def forward(self, tokens: Tensor, positions: Tensor, attends: Tensor) -> Tensor:
        x = self.words(tokens) + self.positions(positions)
        for layer in self.layers:
            x = layer(x, attends)
        return self.head(x)
