"""Sentences a second through dslim/bert-base-NER: packed, padded, and padded in length order.

    python benchmarks/ner_throughput.py [TEXT] [--sentences N] [--batch N] [--json FILE]

TEXT has one sentence a line. Tokenizing is left out; padding, packing and masks are timed.
"""

import argparse
import dataclasses
import random
import runpy
from pathlib import Path

import torch

from shapesafe._cli.bench import stored
from shapesafe._cli.bench.case import Contest, Result, Settings
from shapesafe._cli.bench.timing import race
from shapesafe._runtime.backends import resolve_device

EXAMPLES = Path(__file__).parents[1] / "examples"
ner = runpy.run_path(str(EXAMPLES / "ner.py"))


def with_the_tokenizers_mask(model, tokenizer, sentences):
    return model(
        **tokenizer.pad({"input_ids": sentences}, return_tensors="pt").to(model.device)
    ).logits


def in_batches(logits_of, sentences, batch, by_length=False):
    """Each sentence's own logits, in arrival order."""
    order = list(range(len(sentences)))
    if by_length:
        order.sort(key=lambda i: len(sentences[i]))
    found = {}
    for first in range(0, len(order), batch):
        chosen = order[first : first + batch]
        for i, logits in zip(chosen, logits_of([sentences[i] for i in chosen]), strict=True):
            found[i] = logits[: len(sentences[i])]
    return [found[i] for i in range(len(sentences))]


def assert_same_logits(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-4)


@torch.inference_mode()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, default=EXAMPLES / "ner_sample.txt")
    parser.add_argument("--sentences", type=int, default=128, help="drawn from the text")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args(argv)

    device = resolve_device(arguments.device)
    tokenizer, model = ner["load"](device=device)
    lines = [line for line in arguments.text.read_text("utf-8").splitlines() if line.strip()]
    lines = random.Random(0).choices(lines, k=arguments.sentences)
    sentences = tokenizer(lines, truncation=True)["input_ids"]

    def padded(by_length):
        def logits_of(batch):
            return with_the_tokenizers_mask(model, tokenizer, batch)

        return in_batches(logits_of, sentences, arguments.batch, by_length)

    def packed():
        return in_batches(lambda b: ner["packed_logits"](model, b), sentences, arguments.batch)

    assert_same_logits(padded(by_length=True), padded(by_length=False))
    contest = Contest(
        packed,
        {"padded, arrival order": lambda: padded(by_length=False)},
        asides={"padded, length order": lambda: padded(by_length=True)},
        check=assert_same_logits,
        backend="best",
        launches_kernel=False,
    )
    timings = race(Settings(device), lambda: contest)

    lengths = [len(s) for s in sentences]
    print(
        f"{len(lengths)} sentences of {min(lengths)} to {max(lengths)} tokens (mean "
        f"{sum(lengths) / len(lengths):.0f}), {arguments.batch} a batch, on {device} with "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )
    timings[0] = dataclasses.replace(timings[0], name="packed, arrival order")
    for timing in timings:
        rate, low, high = (len(lengths) / t for t in (timing.median, timing.high, timing.low))
        speedup = timings[1].median / timing.median
        print(f"{timing.name:22} {rate:8.1f} sentences/s ({low:.1f} to {high:.1f}) {speedup:5.2f}x")
    if arguments.json:
        name = f"{len(lengths)} sentences of {min(lengths)} to {max(lengths)} tokens"
        result = Result("models", "bert-base-NER", name, 0, timings)
        stored.save(stored.Run.now(Settings(device), [result]), arguments.json)


if __name__ == "__main__":
    main()
