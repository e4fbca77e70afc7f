"""The classes that the stored pickles name. Their names and their place may never change."""

import torch
import torch.nn.functional as F
from torch import nn


class Join(nn.Module):
    def forward(self, x):
        return torch.cat([F.interpolate(F.avg_pool2d(x, 2), scale_factor=2), x], 1)


def residual(x):
    return x + x[..., 1:, 1:]


class Net(nn.Module):
    """A module of each kind that `patch` treats differently."""

    def __init__(self):
        super().__init__()
        self.join, self.hooked, self.conv = Join(), nn.Identity(), nn.Conv2d(2, 4, 1)
        self.hooked.forward = residual
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        tokens = self.conv(self.hooked(self.join(x))).flatten(2).mT
        return self.attention(tokens, tokens, tokens)[0]
