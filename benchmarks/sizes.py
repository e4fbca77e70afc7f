"""Times `size_rule`, `any_size` and `collate`."""

import copy
import importlib.util
import sys
import time
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.zoo import ZOO, Specimen
from shapesafe import SizeRule, any_size, collate, size_rule
from shapesafe._cli.bench.case import Case, Contest, Settings, Timing
from shapesafe._cli.bench.harness import race
from shapesafe._cli.bench.loads.probe import status_bytes
from shapesafe._cli.bench.processes import Worker

_STABLE_DIFFUSION = Specimen(
    "diffusers",
    lambda diffusers: diffusers.UNet2DConditionModel(cross_attention_dim=768),
    (1, 4, 64, 64),
    others=lambda shape: {"timestep": 1, "encoder_hidden_states": torch.ones(1, 77, 768)},
)


def cases(settings: Settings) -> Iterator[Case]:
    valid = partial(race, settings, partial(_at_valid_size, settings))
    yield Case("a model that does nothing, at a valid size", "cost of any_size", 0, valid)
    for side in (64, 256) if not settings.quick else (64,):
        measure = partial(race, settings, partial(_collating, settings, side))
        yield Case(f"16 images of up to 3x{side}x{side}", "collate", 0, measure)
    if settings.quick or settings.device.type != "cpu":
        return
    libraries = {specimen.library.partition(".")[0] for specimen in ZOO.values()}
    absent = sorted(name for name in libraries if not importlib.util.find_spec(name))
    if sys.platform != "linux":
        absent.append("Linux")
    skipped = f"it needs {' and '.join(absent)}" if absent else None
    for name, task in {
        f"{len(ZOO)} tiny models": _zoo,
        "Stable Diffusion U-Net, on meta": _large,
    }.items():
        yield Case(name, "size_rule", 0, lambda task=task: [Worker([]).call(task)], skipped=skipped)


def _seconds(specimen: Specimen, on_meta: bool = False) -> tuple[float, int]:
    """Return the seconds of one `size_rule`, and the growth of the process's peak memory."""
    with torch.device("meta" if on_meta else "cpu"):
        fn = specimen.build()
    x, others = torch.rand(specimen.shape), specimen.others(specimen.shape)
    before, start = status_bytes("VmRSS"), time.perf_counter()
    size_rule(fn, x, **others, **specimen.options)
    return time.perf_counter() - start, status_bytes("VmHWM") - before


def _zoo() -> Timing:
    """Probe each model once. The median and the quartiles are over the models."""
    return Timing.of("size_rule", "ours", [_seconds(specimen)[0] for specimen in ZOO.values()])


def _large() -> Timing:
    seconds, peak = _seconds(_STABLE_DIFFUSION, on_meta=True)
    return Timing.of("size_rule", "ours", [seconds], peak_bytes=peak)


def _at_valid_size(settings: Settings) -> Contest:
    model, x = nn.Identity(), torch.rand(1, 3, 64, 64, device=settings.device)
    wrapped = any_size(copy.deepcopy(model), SizeRule(32))
    peers = {"unwrapped": lambda: model(x)}
    return Contest(lambda: wrapped(x), peers, backend="best", launches_kernel=False)


def _collating(settings: Settings, side: int) -> Contest:
    sizes = torch.randint(
        side * 5 // 8, side + 1, (16, 2), generator=torch.Generator().manual_seed(0)
    )
    images = [torch.rand(3, *each, device=settings.device) for each in sizes.tolist()]

    def by_hand() -> Tensor:
        height, width = (max(x.shape[axis] for x in images) for axis in (1, 2))
        return torch.stack(
            [F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images]
        )

    return Contest(lambda: collate(images)[0], {"F.pad and torch.stack": by_hand})
