"""A training script that knows nothing of shapesafe, and crashes in `torch.cat`.

shapesafe run examples/crash.py
"""

import torch
import torch.nn.functional as F
from torch import nn


class UNet(nn.Module):
    def __init__(self, width: int = 16, depth: int = 3) -> None:
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, width, 1), nn.Conv2d(width, 3, 1)
        self.down = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for _ in range(depth))
        self.up = nn.ModuleList(nn.Conv2d(2 * width, width, 3, 1, 1) for _ in range(depth))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, skips = self.stem(x), []
        for layer in self.down:
            skips.append(x)
            x = layer(x).relu()
        for layer in self.up:
            x = F.interpolate(x, scale_factor=2)
            x = layer(torch.cat([x, skips.pop()], 1)).relu()
        return self.head(x)


if __name__ == "__main__":
    model = UNet()
    for height, width in (64, 64), (60, 80):
        images = torch.rand(2, 3, height, width)
        print(f"{height}x{width}: loss {F.mse_loss(model(images), images).item():.1f}")
