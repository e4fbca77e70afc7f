"""Times `skip_padding` on models of transformers, as a part of the models suite."""

import copy
import importlib.util
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .... import skip_padding
from ..case import Case, Settings, TimedCall, Timing, WrongResult
from ..harness import GpuClock, cpu_clock, interleave, time_once

BATCH = 32
_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 20, 3, 101

Build = Callable[[], nn.Module]


def from_config(name: str, **options: Any) -> nn.Module:
    """Build a model of transformers with random weights, so that nothing is downloaded."""
    import transformers

    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **options))


def cases(settings: Settings) -> Iterator[Case]:
    if settings.quick:
        return
    skipped = None if importlib.util.find_spec("transformers") else "it needs transformers"
    on_gpu = settings.device.type == "cuda"
    # On a GPU, a smaller batch would save less than the host's time, and so would run padded.
    for batch, width in [(BATCH, 128), (256, 512)] if on_gpu else [(BATCH, 64)]:
        measure = partial(
            inference, settings, partial(from_config, "bert"), lengths_of(batch, width)
        )
        yield Case(
            f"BERT base, {batch}x{width}",
            "skip_padding",
            0,
            measure,
            skipped=skipped,
            headline=on_gpu,
        )


def lengths_of(batch: int, width: int) -> Tensor:
    """Return shuffled lengths from 3 to the width, so that two fifths of the batch are real."""
    shares = torch.linspace(0, 1, batch) ** 1.55
    order = torch.randperm(batch, generator=torch.Generator().manual_seed(0))
    return (shares * width).round().long().clamp(min=3)[order]


def batch_of(lengths: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    real = torch.arange(int(lengths.max())) < lengths[:, None]
    ids = torch.randint(200, 1000, real.shape, generator=torch.Generator().manual_seed(0))
    return (ids * real).to(device), real.long().to(device)


def model_pair(settings: Settings, build: Build, trains: bool) -> tuple[nn.Module, nn.Module]:
    padded = build().to(settings.device).train(trains)
    return skip_padding(copy.deepcopy(padded)), padded


def outputs_of(model: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
    return model(input_ids=ids, attention_mask=mask)[0]


def in_four(model: nn.Module, ids: Tensor, mask: Tensor, lengths: Tensor) -> list[Tensor]:
    """Run a batch as four, each of rows of similar length and cut to its longest."""
    parts = [(rows, int(lengths[rows[-1]])) for rows in lengths.argsort().chunk(4)]
    return [outputs_of(model, ids[rows, :n], mask[rows, :n]) for rows, n in parts]


@torch.inference_mode()
def inference(
    settings: Settings, build: Build, lengths: Tensor, others: bool = True
) -> list[Timing]:
    """Time one batch. `others` adds the limit, and the batch sorted by length and split in four."""
    with torch.inference_mode(False):
        ours, padded = model_pair(settings, build, trains=False)
    ids, mask = batch_of(lengths, settings.device)
    real = mask.bool()

    calls: dict[tuple[str, str], TimedCall] = {
        ("skip_padding", "ours"): partial(outputs_of, ours, ids, mask),
        ("padded", "peer"): partial(outputs_of, padded, ids, mask),
    }
    if others:
        even = torch.full_like(lengths, round(int(lengths.sum()) / len(lengths)))
        calls["sorted, in four", "peer"] = partial(in_four, padded, ids, mask, lengths)
        calls["limit", "limit"] = partial(outputs_of, padded, *batch_of(even, settings.device))
    return race_passes(settings, calls, lambda a, b: torch.allclose(a[real], b[real], 1e-3, 1e-3))


def race_passes(
    settings: Settings, calls: dict[tuple[str, str], TimedCall], agree: Callable[[Any, Any], bool]
) -> list[Timing]:
    """Check and time the calls, of which ours and the padded model's come first.

    A pass takes up to half a minute, so there are few rounds.
    """
    clock = GpuClock(settings.device) if settings.device.type == "cuda" else cpu_clock
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "skip_padding")
        results, first = zip(
            *(time_once(call, settings.device) for call in list(calls.values())[:2]), strict=True
        )
    if not agree(*results):
        raise WrongResult("skip_padding gave a wrong result")
    del results
    rounds = min(max(int(_SECONDS / (2 * first[1])), _FEWEST_ROUNDS), _MOST_ROUNDS)
    samples = interleave([partial(clock, call, 1) for call in calls.values()], rounds)
    timings = []
    for key, taken in zip(calls, samples, strict=True):
        on_device, on_host = zip(*taken, strict=True)
        host = statistics.median(on_host) if settings.device.type == "cuda" else None
        timings.append(Timing.of(*key, on_device, host))
    return [*timings, Timing.of("first call", "aside", first[:1])]
