"""Small hand-written models."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn

from tests.models.skip_padding.proof import WORDS, ids_for, real_tokens


class Tagger(nn.Module):
    """One block of attention. `extra(model, x, mask)` is a further step, which tests supply."""

    def __init__(self, extra=None, **members):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.positions = nn.Embedding(WORDS, 16), nn.Embedding(200, 16)
        self.project, self.mix, self.head = nn.Linear(16, 48), nn.Linear(16, 16), nn.Linear(16, 5)
        self.extra = extra
        for name, member in members.items():
            setattr(self, name, member)

    def attend(self, x, seen):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2)

    def forward(self, ids, attention_mask=None):
        real = attention_mask.bool()
        x = self.words(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        x = x + self.mix(self.attend(x, real[:, None, None]))
        return self.head(self.extra(self, x, real) if self.extra else x)


def tagging(real=None):
    """A run of a `Tagger`, for `proof`."""
    real = real_tokens("right") if real is None else real

    def run(model):
        logits = model(ids_for(real), real.long())[real]
        return logits, logits.square().mean()

    return run


def over_time(layer, x):
    return layer(x.transpose(1, 2)).transpose(1, 2)


WAITING = []  # Global, since a trial copies whatever the model holds.


class Meanwhile(nn.Module):
    """Gives another thread its turn, in the middle of the first pass that reaches it."""

    def forward(self, x):
        if WAITING:
            action, results = WAITING.pop()
            with ThreadPoolExecutor(1) as pool:
                results.append(pool.submit(action).result())
        return x


@contextmanager
def during_the_check(action):
    """Have `Meanwhile` run `action` once. The list that it yields gets the result."""
    WAITING.append((action, results := []))
    yield results
    assert not WAITING
