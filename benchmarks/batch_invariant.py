"""The cases that time `batch_invariant`, against a loop over samples and the padded call."""

import copy
from functools import partial

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCTC, AutoModelForTokenClassification

import shapesafe
from shapesafe._cli.bench.case import Case, Timing, WrongResult
from shapesafe._cli.bench.harness import interleave, time_once

SECONDS, FEWEST_ROUNDS, MOST_ROUNDS = 20, 5, 101
RATE = 16_000


class Tagger(nn.Module):
    """A BiLSTM that does not pack its input, so its backward direction starts on the padding."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(1000, 128)
        self.lstm = nn.LSTM(128, 128, batch_first=True, bidirectional=True)
        self.tags = nn.Linear(256, 9)

    def forward(self, input_ids, attention_mask):
        return (self.tags(self.lstm(self.words(input_ids))[0]),)


def wav2vec2():
    return AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")


def bert():
    return AutoModelForTokenClassification.from_pretrained("dslim/bert-base-NER")


def tokens(lengths):
    return [torch.randint(200, 1000, (n,)) for n in lengths]


def waveforms(seconds):
    return [torch.randn(round(RATE * each)) for each in seconds]


def sentence_lengths(count):
    """From 4 to about 30 words, and 12 on average."""
    return (4 + torch.empty(count).log_normal_(1.9, 0.6)).clamp(max=30).long().tolist()


def half_padding(count, longest):
    """Sizes that all differ, and that fill half of the batch."""
    shortest = longest / 8
    shares = torch.linspace(0, 1, count, dtype=torch.float64) ** 1.48
    return (shortest + (longest - shortest) * shares)[torch.randperm(count)].tolist()


def distinct_lengths(count):
    return (torch.randperm(count) + 5).tolist()


def cases(settings):
    def case(name, group, build, samples, peer):
        return Case(name, group, 0, partial(measure, settings, build, samples, peer))

    def speech():
        return waveforms(half_padding(8, 8))

    def distinct():
        return tokens(distinct_lengths(32))

    def sentences():
        return tokens(sentence_lengths(64))

    group = "every length differs"
    yield case("BiLSTM tagger, 32 sentences", group, Tagger, distinct, "loop")
    yield case("bert-base-NER, 32 sentences", group, bert, distinct, "loop")
    yield case("wav2vec2-base-960h, 8 clips", group, wav2vec2, speech, "loop")
    group = "lengths repeat"
    yield case("BiLSTM tagger, 64 short sentences", group, Tagger, sentences, "loop")
    yield case("bert-base-NER, 64 short sentences", group, bert, sentences, "loop")
    yield case("wav2vec2-base-960h, 8 clips", "half padding", wav2vec2, speech, "padded")


def contenders(device, build, make_samples):
    """Each takes the same padded batch, and returns a padded batch."""
    torch.manual_seed(0)
    samples, model = make_samples(), build().to(device).eval()
    ours = shapesafe.batch_invariant(copy.deepcopy(model))
    x = pad_sequence(samples, batch_first=True).to(device)
    mask = shapesafe.length_mask([len(each) for each in samples], x.shape[1]).long().to(device)

    def loop():
        rows = [
            model(x[i : i + 1, :n], attention_mask=mask[i : i + 1, :n])[0][0]
            for i, n in enumerate(mask.sum(1).tolist())
        ]
        return pad_sequence(rows, batch_first=True)

    return {
        "batch_invariant": lambda: ours(x, attention_mask=mask)[0],
        "loop": loop,
        "padded": lambda: model(x, attention_mask=mask)[0],
    }


def measure(settings, build, make_samples, peer):
    calls = contenders(settings.device, build, make_samples)
    ours = calls["batch_invariant"]
    with torch.inference_mode():
        first = time_once(ours, settings.device)[1]
        expected, seconds = time_once(calls["loop"], settings.device)
        if not torch.allclose(ours(), expected, 1e-2, 1e-3 * float(expected.abs().max())):
            raise WrongResult("batch_invariant differs from the loop")
        most = 1 if settings.quick else MOST_ROUNDS
        rounds = min(max(int(SECONDS / (2 * seconds)), FEWEST_ROUNDS), most)
        taken = interleave(
            [lambda f=f: time_once(f, settings.device)[1] for f in (ours, calls[peer])], rounds
        )
    return [
        Timing.of("batch_invariant", "ours", taken[0]),
        Timing.of(peer, "peer", taken[1]),
        Timing.of("first call", "aside", [first]),
    ]
