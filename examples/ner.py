"""Tag the people, places and organisations in a text file with a pretrained BERT.

    python examples/ner.py examples/ner_sample.txt [--padded | --packed] [--check]

Each line is one sentence, and a batch is as wide as its longest. One line makes the padding free:

    shapesafe.skip_padding(model)

`--padded` leaves that line out. `--packed` shows `Packing` instead. Needs `transformers`.
"""

import argparse
import copy
import sys
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from transformers import AutoModelForTokenClassification, AutoTokenizer

import shapesafe

MODEL = "dslim/bert-base-NER"


def load(name=MODEL, device="cpu"):
    model = AutoModelForTokenClassification.from_pretrained(name).to(device).eval()
    return AutoTokenizer.from_pretrained(name), model


def packed_logits(model, batch):
    """Sentences share rows."""
    packing = shapesafe.Packing(keep=batch["attention_mask"])
    return packing.unpack(model(**packing.inputs(model, **batch)).logits)


def entities(line, encoding, labels):
    """(text, kind) for each run of words whose first pieces are labelled B-kind, I-kind, ..."""
    found, open_kind, last_word = [], None, None
    for word, (begin, end), label in zip(encoding.word_ids, encoding.offsets, labels, strict=False):
        if word is None:
            continue
        place, _, kind = label.partition("-")
        if word != last_word and (place != "I" or kind != open_kind):
            open_kind = kind or None
            if open_kind:
                found.append([begin, end, kind])
        elif open_kind:
            found[-1][1] = end
        last_word = word
    return [(line[begin:end], kind) for begin, end, kind in found]


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="UTF-8 text, one sentence a line")
    ways = parser.add_mutually_exclusive_group()
    ways.add_argument("--padded", action="store_true", help="run the model as it is")
    ways.add_argument("--packed", action="store_true", help="pack sentences into shared rows")
    parser.add_argument("--check", action="store_true", help="compare with the padded model")
    parser.add_argument("--batch", type=int, default=64, help="sentences a batch")
    parser.add_argument("--model", default=MODEL, help="a token classifier's name or folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(argv)
    if arguments.batch < 1:
        parser.error("--batch must be at least 1")
    try:
        text = arguments.file.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {arguments.file}: {error}")
    arguments.lines = [(n, line) for n, line in enumerate(text.splitlines(), 1) if line.strip()]
    return arguments


@torch.inference_mode()
def main(argv=None):
    arguments = parse_arguments(argv)
    tokenizer, model = load(arguments.model, arguments.device)
    longest = model.config.max_position_embeddings
    padded = copy.deepcopy(model) if arguments.check else None
    if not (arguments.padded or arguments.packed):
        shapesafe.skip_padding(model)
    report, gap = [], 0.0
    starts = range(0, len(arguments.lines), arguments.batch)
    for first in track(starts, "Tagging", console=Console(stderr=True)):
        numbers, lines = zip(*arguments.lines[first : first + arguments.batch], strict=True)
        batch = tokenizer(
            list(lines), padding=True, truncation=True, max_length=longest, return_tensors="pt"
        ).to(model.device)
        logits = packed_logits(model, batch) if arguments.packed else model(**batch).logits
        if arguments.check:
            gaps = (padded(**batch).logits - logits)[batch["attention_mask"].bool()]
            gap = max(gap, gaps.abs().max().item())
        best = logits.argmax(-1).tolist()
        for number, line, encoding, ids in zip(numbers, lines, batch.encodings, best, strict=True):
            if encoding.overflowing:
                print(f"Line {number} was cut to {longest} tokens.", file=sys.stderr)
            labels = [model.config.id2label[i] for i in ids]
            report += [
                f"{number}\t{kind}\t{text}\n" for text, kind in entities(line, encoding, labels)
            ]
    sys.stdout.writelines(report)
    if arguments.check:
        print(f"Largest gap to the padded model's logits: {gap:.1e}", file=sys.stderr)
    return int(not gap <= 1e-4)


if __name__ == "__main__":
    sys.exit(main())
