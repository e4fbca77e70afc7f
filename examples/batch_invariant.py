"""Show that a BiLSTM's tags change with the batch, find the layer, and fix it in one line.

    python examples/batch_invariant.py [FILE]

It first trains a small tagger, one sentence at a time, to mark each word that comes before a
capitalised one or ends its sentence. That takes a few seconds, and downloads nothing.
"""

import argparse
import re
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import shapesafe

TAGS = "other", "before a name", "last"


class Tagger(nn.Module):
    """It is given the lengths, but does not pack its input. Many taggers are written this way."""

    def __init__(self, vocabulary_size):
        super().__init__()
        self.words = nn.Embedding(vocabulary_size, 32)
        self.lstm = nn.LSTM(32, 32, batch_first=True, bidirectional=True)
        self.tags = nn.Linear(64, len(TAGS))

    def forward(self, ids, lengths):
        return self.tags(self.lstm(self.words(ids))[0])


def train(model, sentences, rows):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for words, ids in [*zip(sentences, rows, strict=True)] * 5:
        labels = torch.tensor([*(word.istitle() for word in words[1:]), TAGS.index("last")])
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(ids[None], [len(ids)])[0], labels).backward()
        optimizer.step()
    return model.eval()


def show_changes(title, sentences, alone, batched):
    changes = [
        f"    {word!r} in sentence {row}: {TAGS[own]!r} alone, {TAGS[other]!r} in the batch"
        for row, words in enumerate(sentences)
        for word, own, other in zip(words, alone[row], batched[row], strict=False)
        if own != other
    ]
    print(f"{title}: {len(changes)} of {sum(map(len, sentences))} tags change with the batch.")
    print(*changes[:5], sep="\n")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sample = Path(__file__).with_name("ner_sample.txt")
    parser.add_argument("file", nargs="?", type=Path, default=sample, help="one sentence a line")
    lines = parser.parse_args(argv).file.read_text(encoding="utf-8").splitlines()
    sentences = [words for line in lines if (words := re.findall(r"\w+", line))]
    known = sorted({word for words in sentences for word in words})
    vocabulary = {word: index for index, word in enumerate(known, 1)}  # 0 is the padding.
    rows = [torch.tensor([vocabulary[word] for word in words]) for words in sentences]
    torch.manual_seed(0)
    model = train(Tagger(len(vocabulary) + 1), sentences, rows)

    ids, lengths = pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])
    alone = [model(row[None], [len(row)])[0].argmax(1) for row in rows]
    show_changes("Padded", sentences, alone, model(ids, lengths).argmax(2))

    print(f"\n{shapesafe.explain(model, ids, lengths=lengths)}\n")

    shapesafe.batch_invariant(model)
    show_changes("With batch_invariant", sentences, alone, model(ids, lengths).argmax(2))


if __name__ == "__main__":
    main()
