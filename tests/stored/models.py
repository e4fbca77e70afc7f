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


class Cropper(nn.Module):
    """Its concatenation needs four rows cropped or padded, and no column."""

    def forward(self, x):
        return torch.cat([x, x[:, :, 4:]], 1)


class Smoother(nn.Module):
    """It takes multiples of four, and its convolution reads the fill."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(16, 16, 3, padding=1)

    def encode(self, x):
        return self.conv(F.pixel_unshuffle(x, 4))

    def forward(self, x, weight=None):
        image = F.pixel_shuffle(self.encode(x), 4)
        return {"image": image if weight is None else image * weight, "score": image.mean()}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)

    def forward(self, ids):
        return self.layer(self.embed(ids), src_key_padding_mask=ids == 0)


def is_real(ids):
    return ids != 0


def observe(module, args, output):
    """A hook that changes nothing."""
