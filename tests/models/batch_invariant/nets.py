"""Small models that read their padding, sound ones like them, and a batch for each."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

LENGTHS = [12, 7, 4, 7, 9]


class Net(nn.Module):
    """`body(net, x, real)` is its forward pass."""

    def __init__(self, body, **modules):
        super().__init__()
        self.body = body
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x, attention_mask=None, **others):
        return self.body(self, x, attention_mask, **others)


class Tagger(nn.Module):
    def __init__(self, packs=False, batch_first=True):
        super().__init__()
        self.packs = packs
        self.words = nn.Embedding(50, 6)
        self.lstm = nn.LSTM(6, 5, batch_first=batch_first, bidirectional=True)
        self.drop = nn.Dropout(0.3)
        self.tags = nn.Linear(10, 3)

    def forward(self, ids, lengths):
        x, batch_first = self.words(ids), self.lstm.batch_first
        if self.packs:
            x = pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
        x = self.lstm(x)[0]
        return self.tags(self.drop(pad_packed_sequence(x, batch_first)[0] if self.packs else x))


def real_of(lengths, width=None, side="right"):
    lengths = torch.as_tensor(lengths)
    real = torch.arange(width or int(lengths.max())) < lengths[:, None]
    return real.flip(1) if side == "left" else real


def ids_of(lengths=LENGTHS, width=None, side="right"):
    real = real_of(lengths, width, side)
    return torch.randint(3, 50, real.shape) * real, real.long()


def vectors(lengths=LENGTHS, width=None, side="right", channels=6):
    """The padding is noise, so that any use of it shows."""
    real = real_of(lengths, width, side)
    return torch.randn(*real.shape, channels), real


def images(sizes=((40, 48), (33, 36), (36, 33)), channels=3):
    real = torch.zeros(len(sizes), *map(max, zip(*sizes, strict=True)), dtype=torch.bool)
    for row, size in zip(real, sizes, strict=True):
        row[tuple(map(slice, size))] = True
    return torch.randn(len(sizes), channels, *real.shape[1:]) * real[:, None], real


def over_time(module, x):
    return module(x.transpose(1, 2)).transpose(1, 2)


def masked_mean(x, real):
    return (x * real[..., None]).sum(1) / real.sum(1, keepdim=True)


def _convolve(net, x, real):
    return over_time(net.conv, x)


def conv_net(**options):
    return Net(_convolve, conv=nn.Conv1d(6, 4, 3, **{"padding": 1, **options}))


def loop(fn, x, real):
    """Return each sample's result alone. `x` has the batch and the time first."""
    return [
        fn(row[keep.bool()][None], keep[keep.bool()][None])
        for row, keep in zip(x, real, strict=True)
    ]


def stacked(rows, width=None, side="right"):
    """Pad results of shape `(1, time, ...)` with zeros, and concatenate them."""
    width = width or max(row.shape[1] for row in rows)
    margins = [(0, width - row.shape[1])[:: -1 if side == "left" else 1] for row in rows]
    pairs = zip(rows, margins, strict=True)
    return torch.cat([F.pad(row, (0, 0) * (row.ndim - 2) + margin) for row, margin in pairs])


def from_config(name, head="AutoModel", **options):
    import transformers

    small = {
        "vocab_size": 50,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 24,
        "initializer_range": 0.2,
    }
    config = transformers.AutoConfig.for_model(name, **small | options)
    return getattr(transformers, head).from_config(config).eval()


def speech_model(name="wav2vec2", head="AutoModel", **options):
    front = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    return from_config(name, head, **front | positions | options)


def waveforms(lengths=(400, 251, 170, 251)):
    real = real_of(lengths)
    return torch.randn(real.shape) * real, real.long()
