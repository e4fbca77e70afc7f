"""Times `cat` at real decoder shapes, against pad, slice or interpolate and then `torch.cat`."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._align import add, cat
from ..case import DTYPES, Case, Contest, Settings, TimedCall, assert_equal
from ..first_calls import first_call_case
from ..harness import compiled, race

FIXES: dict[str, dict[str, Any]] = {
    "crop": {},
    "zeros": {"fill": 0},
    "replicate": {},
    "nearest": {"resize": "nearest"},
}
_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}

Function = Callable[..., Tensor]


class Join(NamedTuple):
    """Describes a skip of this shape, and other tensors with as many channels that need `fix`."""

    fix: str  # A key of FIXES, or "linear".
    shape: tuple[int, ...]
    dtype: str = "fp32"
    channels_last: bool = False
    scales: tuple[float, ...] = (2,)  # For a resize: how much each of the others grows.
    align_corners: bool = False

    def name(self) -> str:
        fix = self.fix
        if fix == "linear":
            fix = f"{'+'.join(f'{scale:g}' for scale in self.scales)} times to"
        extras = " channels-last" if self.channels_last else ""
        if self.align_corners:
            extras += " corners"
        return f"{fix} {'x'.join(map(str, self.shape))} {self.dtype}{extras}"

    def options(self) -> dict[str, Any]:
        return FIXES.get(self.fix, {"resize": "linear", "align_corners": self.align_corners})

    def input_shapes(self) -> list[tuple[int, ...]]:
        """Return the operands' shapes, with the skip's last."""
        lead, sizes = self.shape[:2], self.shape[2:]
        if self.fix in ("nearest", "linear"):
            others = [[math.ceil(n / scale) for n in sizes] for scale in self.scales]
        else:
            others = [[n + (1 if self.fix == "crop" else -1) for n in sizes]]
        return [*((*lead, *each) for each in others), self.shape]

    def output_shape(self) -> tuple[int, ...]:
        return self.shape[0], len(self.input_shapes()) * self.shape[1], *self.shape[2:]

    def output_bytes(self) -> int:
        return math.prod(self.output_shape()) * DTYPES[self.dtype].itemsize

    def moved_bytes(self) -> int:
        read = sum(map(math.prod, self.input_shapes())) * DTYPES[self.dtype].itemsize
        return read + self.output_bytes()

    def check(self, result: Any, expected: Any) -> None:
        (_assert_near if self.fix == "linear" else assert_equal)(result, expected)

    def make(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        # Small integers, so that gradients are equal in whatever order they are summed.
        x = torch.randint(-8, 8, shape, dtype=DTYPES[self.dtype], device=device)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if self.channels_last else x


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
LINEAR = [
    # SegFormer's head, DeepLabV3+, UPerNet's pyramid and its pooling, and DPT
    Join("linear", (2, 256, 56, 56), scales=(8, 4, 2)),
    Join("linear", (2, 256, 56, 56), "bf16", True, (8, 4, 2)),
    Join("linear", (2, 128, 129, 129), scales=(4,), align_corners=True),
    Join("linear", (2, 128, 75, 113), "fp16", scales=(4, 2)),
    Join("linear", (4, 512, 16, 16), scales=(16, 8, 6, 3)),
    Join("linear", (1, 256, 96, 96), "fp32", True, align_corners=True),
    # U-Nets, from the bottom to the top
    Join("linear", (8, 512, 15, 15)),
    Join("linear", (4, 128, 61, 61), align_corners=True),
    Join("linear", (4, 128, 61, 61), "bf16"),
    Join("linear", (4, 128, 57, 57), "fp16", True),
    Join("linear", (1, 64, 301, 451)),
    # Audio, volumes, and shrinking
    Join("linear", (8, 128, 1001)),
    Join("linear", (1, 32, 39, 47, 39)),
    Join("linear", (1, 32, 39, 47, 39), "bf16", True),
    Join("linear", (4, 128, 45, 45), scales=(0.5,)),
    Join("linear", (4, 128, 45, 45), "fp32", True, (0.5,)),
]
# Outputs too small to be fresh pages, so that `clone` is a hard limit to reach.
_NEAR_LIMIT = [
    Join("linear", (2, 72, 87, 133), dtype, channels_last)
    for dtype in ("fp32", "bf16")
    for channels_last in (False, True)
]
_GPU_LINEAR = [
    Join("linear", (16, 256, 128, 128), "fp16", scales=(8, 4, 2)),
    Join("linear", (16, 256, 128, 128), "bf16", True),
]
_QUICK = [JOINS[i] for i in (0, 4, 9, 11, 12, 14, 19, 23)]
_SUMS = [JOINS[i] for i in (8, 10, 15, 16)]
_COMPILED = [*(JOINS[i] for i in (0, 2, 5, 8, 10, 11, 12, 13, 16, 19, 22, 25)), LINEAR[7]]
_FIRST = [JOINS[i] for i in (17, 18, 19, 20)]
# Outputs of about 40 kB to 4 MB.
_NEW_SHAPES = [
    Join("crop", (1, 8, 25, 25)),
    Join("crop", (1, 32, 45, 45)),
    Join("crop", (2, 64, 63, 63)),
    Join("zeros", (1, 16, 31, 31)),
    Join("zeros", (1, 64, 63, 63)),
    Join("replicate", (1, 8, 25, 25)),
    Join("replicate", (2, 256, 13, 13)),
    Join("replicate", (2, 128, 1001)),
    Join("nearest", (1, 16, 31, 31)),
    Join("nearest", (2, 64, 63, 63)),
    Join("linear", (1, 32, 45, 45)),
]
_SHAPE_COUNT = 320  # More than any cache here holds, so that each call meets a new one.


def with_shapesafe(join: Join, adds: bool = False) -> Function:
    options = join.options()
    if adds:
        return lambda up, skip: add(up, skip, like=skip, **options)
    if len(join.scales) > 1:
        return lambda *tensors: cat(tensors, 1, like=tensors[-1], **options)
    if options:
        return lambda up, skip: cat([up, skip], 1, like=skip, **options)
    return lambda up, skip: cat([up, skip], 1, like=skip)


def by_hand(join: Join, adds: bool = False) -> Function:
    fix, corners = join.fix, join.align_corners

    def one_fix(up: Tensor, skip: Tensor) -> Tensor:
        sizes = skip.shape[2:]
        if fix == "crop":
            up = up[(slice(None), slice(None), *[slice(n) for n in sizes])]
        elif fix == "nearest":
            up = F.interpolate(up, size=sizes)
        else:
            up = F.pad(up, (0, 1) * len(sizes), "constant" if fix == "zeros" else fix)
        return up + skip if adds else torch.cat([up, skip], 1)

    def linear(*tensors: Tensor) -> Tensor:
        *others, skip = tensors
        mode, size = _LINEAR_MODES[skip.dim() - 2], skip.shape[2:]
        resized = [F.interpolate(x, size, mode=mode, align_corners=corners) for x in others]
        return torch.cat([*resized, skip], 1)

    return linear if fix == "linear" else one_fix


def contest(
    settings: Settings, join: Join, how: str, backward: bool = False, adds: bool = False
) -> Contest:
    """Build one contest. `how` is "eager", "static", "dynamic", "fallback" or "once"."""
    inputs = [join.make(s, settings.device).requires_grad_(backward) for s in join.input_shapes()]
    output = join.make(join.output_shape(), settings.device) if how != "once" else None

    def bind(function: Function) -> TimedCall:
        if backward:
            return lambda: torch.autograd.grad(function(*inputs), inputs, output)
        return lambda: function(*inputs)

    ours, theirs = with_shapesafe(join, adds), by_hand(join, adds)
    peers = {"eager": bind(theirs)}
    if how in ("static", "dynamic"):
        ours = compiled(ours, how == "dynamic")
        peers = {"compiled": bind(compiled(theirs, how == "dynamic"))}
    elif how == "eager" and not settings.quick:
        peers["compiled"] = bind(compiled(theirs))
    return Contest(
        bind(ours),
        peers,
        limit=output.clone
        if output is not None and how == "eager" and not (backward or adds)
        else None,
        check=join.check,
        backend={"eager": "every", "fallback": "torch"}.get(how, "best"),
        launches_kernel=how in ("eager", "fallback"),
        output_bytes=join.output_bytes() // (1 + adds),
    )


def _assert_near(results: Any, expected: Any) -> None:
    """Compare loosely, since torch's half-precision backward rounds after each addition."""
    if isinstance(results, Tensor):
        results, expected = [results], [expected]
    for result, wanted in zip(results, expected, strict=True):
        share = 1e-4 if wanted.itemsize > 2 else 0.1
        if (
            result.shape != wanted.shape
            or not (result - wanted).abs().max() <= share * wanted.abs().max()
        ):
            raise AssertionError("the resized values differ")


def cases(settings: Settings) -> Iterator[Case]:
    on_gpu = settings.device.type == "cuda"
    joins, linear = (_QUICK, [LINEAR[0], LINEAR[7]]) if settings.quick else (JOINS, LINEAR)
    if on_gpu:
        joins, linear = _GPU_JOINS + joins, _GPU_LINEAR + linear
    if settings.shapes:
        joins = [Join(fix, shape, settings.dtype) for shape in settings.shapes for fix in FIXES]
        linear = [Join("linear", shape, settings.dtype) for shape in settings.shapes]
    for prefix, chosen in {"": joins, "linear, ": linear}.items():
        yield from _group(settings, f"{prefix}forward", chosen, "eager")
        yield from _group(settings, f"{prefix}forward and backward", chosen, "eager", backward=True)
    if settings.shapes:
        return
    for join in _NEW_SHAPES[::3] if settings.quick else _NEW_SHAPES:
        measure = partial(race, settings, partial(_new_shapes, settings, join))
        yield Case(join.name(), "new shapes", 0, measure, headline=join is _NEW_SHAPES[0])
    yield from _call_cases(settings)
    if settings.quick:
        return
    yield from _group(settings, "linear, against clone", _NEAR_LIMIT, "eager")
    yield from _group(settings, "add", _SUMS, "eager", adds=True)
    for how in "static", "dynamic":
        yield from _group(settings, f"compiled, {how}", _COMPILED, how)
    yield from _group(settings, "compiled, with backward", _COMPILED[::2], "static", backward=True)
    if not on_gpu:
        yield from _group(settings, "torch backend", JOINS + LINEAR[::3], "fallback")
        yield from _group(settings, "torch backend, with backward", JOINS[::2], "fallback", True)
        for join in _FIRST:
            build = partial(contest, settings, join, "once")
            yield first_call_case(settings, join.name(), build, join.output_bytes())


def _group(
    settings: Settings,
    group: str,
    joins: Sequence[Join],
    how: str,
    backward: bool = False,
    adds: bool = False,
) -> Iterator[Case]:
    for join in joins:
        measure = partial(race, settings, partial(contest, settings, join, how, backward, adds))
        moved = 0 if backward or adds else join.moved_bytes()
        headline = join in _GPU_JOINS or join in _GPU_LINEAR
        yield Case(join.name(), group, moved, measure, 8 * join.output_bytes(), headline=headline)


def _new_shapes(settings: Settings, join: Join) -> Contest:
    """Time many shapes near the join's. They view one buffer, as a data loader's would."""
    batch, channels, *sizes = join.shape
    steps = range(-8, 9, 2) if len(sizes) > 1 else range(-80, 81, 2)
    varied = (
        join._replace(
            shape=(
                batch,
                channels + more,
                *(max(n + s, 3) for n, s in zip(sizes, step, strict=True)),
            )
        )
        for more in itertools.count(-1)
        for step in itertools.product(steps, repeat=len(sizes))
    )
    distinct: dict[Join, None] = {}
    while len(distinct) < _SHAPE_COUNT:
        distinct[next(varied)] = None
    most = max(math.prod(shape) for each in distinct for shape in each.input_shapes())
    memories = [join.make((most,), settings.device) for _ in range(2)]
    inputs = [
        [
            m[: math.prod(s)].view(s).detach()
            for m, s in zip(memories, each.input_shapes(), strict=True)
        ]
        for each in distinct
    ]

    def over_all(function: Function) -> TimedCall:
        def call() -> Tensor:
            for up, skip in inputs[:-1]:
                function(up, skip)
            return function(*inputs[-1])

        return call

    peers = {"eager": over_all(by_hand(join))}
    if not settings.quick:
        peers["compiled"] = over_all(compiled(by_hand(join), dynamic=True))
    ours = over_all(with_shapesafe(join))
    return Contest(ours, peers, check=join.check, backend="best", calls=_SHAPE_COUNT)


def _call_cases(settings: Settings) -> Iterator[Case]:
    """Yield calls so small that the host's time is all there is."""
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
            fixes = calls is mended
            build = partial(
                Contest,
                ours,
                {"eager": eager},
                backend="every" if fixes else "best",
                launches_kernel=fixes,
            )
            yield Case(name, group, 0, partial(race, settings, build), headline=name == "tiny crop")
    # Its time is what a new shape costs the host.
    build = partial(_new_shapes, settings, Join("crop", (1, 2, 9, 9)))
    yield Case("tiny crop, new shapes", "tiny calls", 0, partial(race, settings, build))
