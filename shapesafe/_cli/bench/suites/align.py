"""`cat` at real decoder shapes, against pad, slice or interpolate followed by `torch.cat`."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._align import add, cat
from ..case import DTYPES, Case, Settings, Timing
from ..timing import compiled, race

FIXES: dict[str, dict[str, Any]] = {
    "crop": {},
    "zeros": {"fill": 0},
    "replicate": {},
    "nearest": {"resize": "nearest"},
}


class Join(NamedTuple):
    """A skip of this shape, and an upsampled tensor with as many channels that needs `fix`."""

    fix: str
    shape: tuple[int, ...]
    dtype: str = "fp32"
    channels_last: bool = False

    def name(self) -> str:
        layout = " channels-last" * self.channels_last
        return f"{self.fix} {'x'.join(map(str, self.shape))} {self.dtype}{layout}"

    def output_bytes(self) -> int:
        return 2 * math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def up_shape(self) -> tuple[int, ...]:
        if self.fix == "nearest":
            return (*self.shape[:2], *((n + 1) // 2 for n in self.shape[2:]))
        return (*self.shape[:2], *(n + (1 if self.fix == "crop" else -1) for n in self.shape[2:]))


JOINS = [
    # Audio
    Join("crop", (8, 256, 125)),
    Join("zeros", (16, 512, 63), "fp16"),
    Join("replicate", (8, 128, 451)),
    Join("nearest", (16, 256, 251), "bf16"),
    # The bottom of an image U-Net, where rows are narrow
    Join("crop", (8, 512, 7, 7), "fp16"),
    Join("zeros", (8, 512, 7, 7)),
    Join("replicate", (8, 1024, 7, 7), "bf16"),
    Join("nearest", (8, 512, 7, 7)),
    Join("crop", (2, 1280, 15, 15), "fp16"),
    Join("replicate", (4, 512, 15, 15)),
    # Its middle
    Join("crop", (4, 128, 61, 61)),
    Join("zeros", (4, 256, 33, 33), "bf16"),
    Join("nearest", (2, 320, 45, 75), "fp16"),
    Join("crop", (4, 256, 31, 31), "fp16", True),
    Join("zeros", (4, 128, 61, 61), "fp32", True),
    Join("replicate", (2, 64, 75, 113), "bf16", True),
    Join("nearest", (4, 128, 57, 57), "fp32", True),
    # Its top
    Join("crop", (2, 64, 301, 451), "fp16"),
    Join("zeros", (2, 64, 301, 451)),
    Join("replicate", (1, 32, 301, 451)),
    Join("nearest", (1, 64, 301, 451)),
    Join("crop", (1, 64, 301, 451), "fp32", True),
    # Volumes
    Join("crop", (1, 32, 39, 47, 39)),
    Join("zeros", (2, 128, 9, 11, 9), "fp16"),
    Join("replicate", (1, 32, 39, 47, 39), "fp16", True),
    Join("nearest", (1, 64, 19, 23, 19)),
]
# Four times the L2 of an L20, so that their rates are the memory's.
_GPU_JOINS = [
    Join("crop", (8, 64, 301, 451), "fp16"),
    Join("zeros", (4, 64, 301, 451)),
    Join("replicate", (8, 64, 301, 451), "bf16", True),
    Join("nearest", (64, 320, 45, 75), "fp16"),
]
_QUICK = [JOINS[i] for i in (0, 4, 9, 11, 12, 14, 19, 23)]
_SUMS = [JOINS[i] for i in (8, 10, 15, 16)]


def cases(settings: Settings) -> Iterator[Case]:
    joins = _QUICK if settings.quick else JOINS
    if settings.device.type == "cuda":
        joins = joins + _GPU_JOINS
    if settings.shapes:
        joins = [Join(fix, shape, settings.dtype) for shape in settings.shapes for fix in FIXES]
    for backward in (False, True):
        for join in joins:
            size = join.output_bytes()
            moved = size + size // 2 + math.prod(join.up_shape()) * DTYPES[join.dtype].itemsize
            group = "forward and backward" if backward else "forward"
            measure = functools.partial(_measure_join, settings, join, backward)
            yield Case(join.name(), group, 0 if backward else moved, measure, 8 * size)
    if not settings.shapes:
        for join in [] if settings.quick else _SUMS:
            size = join.output_bytes() // 2
            measure = functools.partial(_measure_join, settings, join, False, adds=True)
            yield Case(join.name(), "add", 0, measure, 8 * size)
        yield from _call_cases(settings)


def by_hand(fix: str, adds: bool = False) -> Callable[[Tensor, Tensor], Tensor]:
    def join(up: Tensor, skip: Tensor) -> Tensor:
        sizes = skip.shape[2:]
        if fix == "crop":
            up = up[(slice(None), slice(None), *[slice(n) for n in sizes])]
        elif fix == "nearest":
            up = F.interpolate(up, size=sizes)
        else:
            up = F.pad(up, (0, 1) * len(sizes), "constant" if fix == "zeros" else fix)
        return up + skip if adds else torch.cat([up, skip], 1)

    return join


def _measure_join(
    settings: Settings, join: Join, backward: bool, adds: bool = False
) -> list[Timing]:
    def make(shape: tuple[int, ...]) -> Tensor:
        # Small integers, so that gradients are equal in whatever order they are summed.
        x = torch.randint(-8, 8, shape, dtype=DTYPES[join.dtype], device=settings.device)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if join.channels_last else x

    up, skip = (make(shape).requires_grad_(backward) for shape in (join.up_shape(), join.shape))
    output = make((join.shape[0], 2 * join.shape[1], *join.shape[2:]))
    options = FIXES[join.fix]

    def bind(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], Any]:
        if backward:
            return lambda: torch.autograd.grad(function(up, skip), (up, skip), output)
        return lambda: function(up, skip)

    peers = {"eager": bind(by_hand(join.fix, adds))}
    if not settings.quick:
        peers["compiled"] = bind(compiled(by_hand(join.fix, adds)))
    if adds:
        return race(settings, lambda: add(up, skip, like=skip, **options), peers)
    ours = bind(lambda up, skip: cat([up, skip], 1, like=skip, **options))
    return race(settings, ours, peers, limit=None if backward else output.clone)


def _call_cases(settings: Settings) -> Iterator[Case]:
    """Calls so small that the host's time is all there is."""
    up, skip, down = (torch.rand(1, 4, n, n, device=settings.device) for n in (8, 7, 6))
    many = list(torch.rand(30_000, 2, 3, device=settings.device))
    mended = {
        "tiny crop": (lambda: cat([up, skip], 1), lambda: torch.cat([up[:, :, :7, :7], skip], 1)),
        "tiny replicate": (
            lambda: cat([down, skip], 1),
            lambda: torch.cat([F.pad(down, (0, 1, 0, 1), "replicate"), skip], 1),
        ),
        "tiny zeros, like=": (
            lambda: cat([down, skip], 1, like=skip, fill=0),
            lambda: torch.cat([F.pad(down, (0, 1, 0, 1)), skip], 1),
        ),
    }
    matching = {
        "tiny": (lambda: cat([up, up], 1), lambda: torch.cat([up, up], 1)),
        "tiny, like=": (lambda: cat([up, up], 1, like=up), lambda: torch.cat([up, up], 1)),
        "30,000 tensors": (lambda: cat(many), lambda: torch.cat(many)),
    }
    for group, calls in {"tiny calls": mended, "matching shapes": matching}.items():
        for name, (ours, eager) in calls.items():
            measure = functools.partial(
                race, settings, ours, {"eager": eager}, launches_kernel=calls is mended
            )
            yield Case(name, group, 0, measure)
