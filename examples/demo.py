"""Explains a crash, and shows the three fixes: odd sizes, padding, and a load from meta.

    python examples/demo.py [--seconds 40] [--picture out/denoised.png]

The part on padding downloads dslim/bert-base-NER. With no network it is left out.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import denoise
import load_checkpoint
import ner
import torch
import transformers
from rich.console import Console
from rich.table import Table

import shapesafe


class Unedited(denoise.Denoiser):
    def forward(self, noisy: torch.Tensor) -> torch.Tensor:
        return super().forward(noisy, torch.cat)


def crash() -> str:
    script = os.path.relpath(Path(__file__).with_name("crash.py"))
    print(f"$ shapesafe run {script}")
    command = [sys.executable, "-m", "shapesafe", "run", script]
    printed = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(printed.stdout)
    return f"shapesafe run explained an unedited script. {printed.stdout.splitlines()[-2]}"


def odd_sizes(seconds: float, picture: Path) -> str:
    noisy, denoised = denoise.run(seconds, picture)
    model, photo = Unedited(), denoise.load("chelsea", "cpu")
    height, width = shapesafe.any_size(model, torch.rand(1, 3, 64, 64))(photo).shape[2:]
    return (
        "torch.cat raised on a 300x451 photo. With shapesafe.cat([up, skip], 1), the U-Net trained "
        f"on three photos at their own sizes, and took them from {noisy:.1f} dB to "
        f"{denoised:.1f} dB: see {picture}. With shapesafe.any_size(model, example), the unedited "
        f"U-Net returned {height}x{width}."
    )


@torch.inference_mode()
def padding() -> str:
    transformers.logging.set_verbosity_error()
    try:
        tokenizer, padded = ner.load()
    except OSError as error:
        print(str(error).splitlines()[0])
        return f"Left out: {ner.MODEL} could not be downloaded."
    skipping = shapesafe.skip_padding(copy.deepcopy(padded))
    lines = Path(__file__).with_name("ner_sample.txt").read_text("utf-8").splitlines()
    batch = tokenizer(lines, padding=True, return_tensors="pt")
    real = batch["attention_mask"].bool()

    print(f"Tagging {len(lines)} sentences, six times with their padding and six times without.")
    times, logits = {padded: [], skipping: []}, {}
    for model in [padded, skipping] * 6:
        start = time.perf_counter()
        logits[model] = model(**batch).logits
        times[model].append(time.perf_counter() - start)
    torch.testing.assert_close(logits[skipping][real], logits[padded][real], rtol=0, atol=1e-3)

    for line, encoding, row in zip(lines[:4], batch.encodings, logits[skipping], strict=False):
        labels = [padded.config.id2label[i] for i in row.argmax(-1).tolist()]
        print(
            line, *(f"\n  {kind:4} {text}" for text, kind in ner.entities(line, encoding, labels))
        )
    before, after = (statistics.median(seconds[1:]) for seconds in times.values())
    return (
        f"{1 - real.float().mean():.0%} of the batch was padding. With "
        f"shapesafe.skip_padding(model), BERT took {after:.2f} s instead of {before:.2f} s on the "
        f"CPU ({before / after:.1f}x), with the same logits on real tokens. Its first call, which "
        f"checks the model, took {times[skipping][0]:.1f} s."
    )


def weights() -> str:
    with tempfile.TemporaryDirectory() as folder:
        report = load_checkpoint.main(Path(folder))
    return (
        'model.to("cpu") raised "Cannot copy out of meta tensor". shapesafe.materialize(model, '
        f"path) found the prefix, and loaded {len(report.loaded)} tensors. A file that lacked a "
        "layer gave an error that names the layer."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=40, help="how long the U-Net trains")
    parser.add_argument("--picture", type=Path, default=Path("out/denoised.png"))
    arguments = parser.parse_args()
    jobs = {
        "A crash": crash,
        "Sizes": lambda: odd_sizes(arguments.seconds, arguments.picture),
        "Padding": padding,
        "Weights": weights,
    }
    console, summary = Console(markup=False), Table(show_header=False, show_lines=True)
    for name, job in jobs.items():
        console.rule(name)
        summary.add_row(name, job())
    console.rule("Summary")
    console.print(summary)
    console.print("To measure the kernels, run: .venv/bin/shapesafe bench --quick")


if __name__ == "__main__":
    main()
