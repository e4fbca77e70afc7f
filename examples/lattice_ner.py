"""Two ways that a hand-written mask breaks under DataParallel, and the same model with neither.

    python examples/lattice_ner.py

A lattice tagger reads a sentence's characters followed by the lexicon words found in it.
DataParallel does nothing without several GPUs, so `run_in_shards` does on one device what it does.
"""

import copy

import torch
from torch import nn

import shapesafe

CHARACTERS, WORDS = [150, 100, 70, 40], [64, 30, 24, 10]


class LatticeTagger(nn.Module):
    def __init__(self, vocabulary=500, features=32, tags=9):
        super().__init__()
        self.character = nn.Embedding(vocabulary, features)
        self.word = nn.Embedding(vocabulary, features)
        self.project = nn.Linear(features, 3 * features)
        self.classify = nn.Linear(features, tags)

    def forward(self, tokens, characters, words):
        """Each row of `tokens` is its characters, then its words, then padding."""
        x = self.character(tokens)
        is_character, is_word, bias = self.masks(x, characters, words)
        x = x * is_character + self.word(tokens) * is_word
        query, key, value = self.project(x)[:, None].chunk(3, -1)
        scores = query @ key.mT / query.shape[-1] ** 0.5 + bias
        return self.classify(x + (scores.softmax(-1) @ value)[:, 0])

    def masks(self, x, characters, words):
        return (
            shapesafe.length_mask(characters, like=x, keepdim=True),
            shapesafe.length_mask(words, like=x, start=characters, keepdim=True),
            shapesafe.attention_mask(characters + words, like=x).additive(),
        )


class GuessesTheWidth(LatticeTagger):
    """The first failure: a shard's longest row is shorter than the batch's."""

    def width(self, x, lengths):
        return int(lengths.max())

    def masks(self, x, characters, words):
        position = torch.arange(self.width(x, characters + words), device=x.device)
        is_character = position < characters[:, None]
        real = position < (characters + words)[:, None]
        dtype = self.bias_dtype(x)
        bias = (~real).to(dtype)[:, None, None] * torch.finfo(dtype).min
        return is_character[..., None], (real & ~is_character)[..., None], bias

    def bias_dtype(self, x):
        return x.dtype


class AsksAParameter(GuessesTheWidth):
    """The second failure, once the width is fixed: a replica has no parameters."""

    def width(self, x, lengths):
        return x.shape[1]

    def bias_dtype(self, x):
        return next(self.parameters()).dtype


def replicate(module):
    """As in DataParallel's replicas, the weights become plain attributes."""
    replica = copy.copy(module)
    replica._parameters = {}
    replica._modules = {name: replicate(child) for name, child in module.named_children()}
    replica.__dict__.update({name: w.clone() for name, w in module.named_parameters(recurse=False)})
    return replica


def run_in_shards(model, *inputs, shards=2):
    pieces = zip(*(x.chunk(shards) for x in inputs), strict=True)
    return torch.cat([replicate(model)(*piece) for piece in pieces])


def make_batch():
    characters, words = torch.tensor(CHARACTERS), torch.tensor(WORDS)
    return torch.randint(500, (4, max(CHARACTERS) + max(WORDS))), characters, words


def main():
    batch = make_batch()
    for kind in GuessesTheWidth, AsksAParameter, LatticeTagger:
        model = kind()
        whole = model(*batch)
        try:
            gap = (run_in_shards(model, *batch) - whole).abs().max()
            print(f"{kind.__name__}: runs in two shards, within {gap:.0e} of the whole batch")
        except (RuntimeError, StopIteration) as error:
            print(f"{kind.__name__}: runs whole, but in two shards raises {error!r}")


if __name__ == "__main__":
    main()
