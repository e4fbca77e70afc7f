"""Small whole models, for the benchmark, the demo and the tests. The caller supplies the fix."""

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
    """The usual U-Net. With `plain_join` it needs sides that are multiples of 2 ** levels."""

    def __init__(self, join: Join = plain_join, width: int = 16, levels: int = 3) -> None:
        super().__init__()
        self.join = join
        widths = [width << level for level in range(levels + 1)]
        self.down = nn.ModuleList(map(_block, [3, *widths], widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(_block(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(width, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            x = block(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = block(self.join(grow(x), skip))
        return self.head(x)


class Tagger(nn.Module):
    """A pre-norm encoder with a tag for each token, of BERT-mini's size."""

    WIDTH, HEADS, LAYERS, WORDS, POSITIONS, TAGS = 256, 4, 4, 8000, 512, 9

    def __init__(self) -> None:
        super().__init__()
        width = self.WIDTH
        self.words = nn.Embedding(self.WORDS, width)
        self.positions = nn.Embedding(self.POSITIONS, width)
        self.layers = nn.ModuleList(
            nn.ModuleList(
                [
                    nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
                    nn.Linear(width, width),
                    nn.Sequential(
                        nn.LayerNorm(width),
                        nn.Linear(width, 4 * width),
                        nn.GELU(),
                        nn.Linear(4 * width, width),
                    ),
                ]
            )
            for _ in range(self.LAYERS)
        )
        self.head = nn.Linear(width, self.TAGS)

    def forward(self, tokens: Tensor, positions: Tensor, attends: Tensor) -> Tensor:
        x = self.words(tokens) + self.positions(positions)
        for project, merge, feed in self.layers:  # type: ignore[misc]
            q, k, v = project(x).unflatten(-1, (3, self.HEADS, -1)).permute(2, 0, 3, 1, 4)
            x = x + merge(
                F.scaled_dot_product_attention(q, k, v, attends).transpose(1, 2).flatten(2)
            )
            x = x + feed(x)
        return self.head(x)
