"""A decoder's join, as the align suite times it: its inputs, our call, and the hand-written one."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._align import add, cat
from ..case import DTYPES, Call, Contest, Settings, assert_equal
from ..timing import compiled

FIXES: dict[str, dict[str, Any]] = {
    "crop": {},
    "zeros": {"fill": 0},
    "replicate": {},
    "nearest": {"resize": "nearest"},
}
_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}

Function = Callable[..., Tensor]


class Join(NamedTuple):
    """A skip of this shape, and other tensors with as many channels that need `fix`."""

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
        extras = " channels-last" * self.channels_last + " corners" * self.align_corners
        return f"{fix} {'x'.join(map(str, self.shape))} {self.dtype}{extras}"

    def options(self) -> dict[str, Any]:
        return FIXES.get(self.fix, {"resize": "linear", "align_corners": self.align_corners})

    def input_shapes(self) -> list[tuple[int, ...]]:
        """The skip's is last."""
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
    """`how` is "eager", "static" or "dynamic" compilation of both sides, "fallback" or "once"."""
    inputs = [join.make(s, settings.device).requires_grad_(backward) for s in join.input_shapes()]
    output = join.make(join.output_shape(), settings.device) if how != "once" else None

    def bind(function: Function) -> Call:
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
    """Torch's own half-precision backward rounds after each addition, so it is far from exact."""
    if isinstance(results, Tensor):
        results, expected = [results], [expected]
    for result, wanted in zip(results, expected, strict=True):
        share = 1e-4 if wanted.itemsize > 2 else 0.1
        if (
            result.shape != wanted.shape
            or not (result - wanted).abs().max() <= share * wanted.abs().max()
        ):
            raise AssertionError("the resized values differ")
