"""Records where each size of each tensor was made, and tells the history of those that clash."""

import ast
import math
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._models.any_size import Arguments
from .._runtime.text import printable
from .._runtime.trees import Args, Function, Kwargs, nested, values_of
from .crash import Crash, Site, is_users, value_of
from .replay import ReplayableCall

_MOST_STEPS = 8  # That are told of one size.
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "view_as", "reshape_as")
_MOVES_AXES = re.compile(r"permute|transpose|t$|movedim|moveaxis|swap|einsum|__get__")
_STRIDED = re.compile(r"conv\dd|pool|interpolate|__getitem__|unshuffle|unfold|stft")
_HAS_WEIGHTS = re.compile(r"conv|linear|embedding|norm|matmul|mm$|einsum|attention")


@dataclass(frozen=True, eq=False)
class SizeOrigin:
    """Records how one size came about. Axes that merely keep a size share its origin."""

    size: int
    story: str
    parent: "SizeOrigin | None" = None
    stride: int = 1
    argument: tuple[str, int] | None = None  # The path and the axis, for a size that was passed in.
    parts: tuple["SizeOrigin", ...] = ()  # The axes that a reshape merged into this one.
    is_cut: bool = False  # Whether a slice took a piece off.

    def chain(self) -> list["SizeOrigin"]:
        """Return this origin and all that led to it."""
        chain = [self]
        while chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        return chain


class Clash(NamedTuple):
    """Describes the operation that failed, and the sizes in it that do not fit."""

    operation: str
    site: Site
    shapes: list[tuple[int, ...]]
    axes: list[int]  # Those that differ, counted from the end.
    origins: list[SizeOrigin]


class SizeHistory(TorchFunctionMode):
    """Watches one replay of a call, and records where each size is made."""

    def __init__(self, call: ReplayableCall, outer_site: Site) -> None:
        """Replay the call. `outer_site` stands for a line that has no frame of the user's."""
        super().__init__()
        self._outer_site = outer_site
        self._origins = WeakIdKeyDictionary()
        self._layers: dict[int, str] = {}
        self._failed: tuple[Exception, str, list[Tensor], Any] | None = None
        self.result, self.error = call.replay(self._begin)

    def _begin(self, model: nn.Module, arguments: Arguments) -> "SizeHistory":
        self._layers = {id(module): name for name, module in model.named_modules()}
        for name, x in (*model.named_parameters(), *model.named_buffers()):
            shape = () if nn.parameter.is_lazy(x) else x.shape
            self._origins[x] = [SizeOrigin(n, f"is a size of {printable(name)}") for n in shape]
        for path, x in arguments.tensors().items():
            title = "the input" if path == "input" else f"the input {printable(path)}"
            self._origins[x] = [
                SizeOrigin(n, f"is axis {axis} of {title}", argument=(path, axis))
                for axis, n in enumerate(x.shape)
            ]
        return self

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        operands = [x for x in nested(Tensor, (args, kwargs)) if _has_shape(x)]
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
            self._failed = error, name, operands, dim
            raise
        for out in filter(_has_shape, nested(Tensor, result)):
            if not any(out is x for x in operands):
                self._origins[out] = [
                    self._origin(name, operands, out, axis, (args, kwargs))
                    for axis in range(out.ndim)
                ]
        return result

    def origins_of(self, x: Tensor) -> list[SizeOrigin]:
        """Return the origin of each of a tensor's sizes."""
        known = self._origins.get(x, ())
        if [origin.size for origin in known] == [*x.shape]:
            return known
        return [
            SizeOrigin(n, "is the size of a tensor that was made before this call") for n in x.shape
        ]

    def clash(self) -> Clash:
        """Return what failed. For a check in Python, that is the tensors that its line names."""
        assert self.error is not None
        crash = Crash(self.error)
        name, operands, dim = "", [*tensors_on_line(crash).values()], None
        if self._failed and self._failed[0] in (self.error, self.error.__context__):
            _, name, operands, dim = self._failed
        if not operands:
            name, operands = "", _tensors_with_sizes(crash)[:1]
        if "attention" in name:
            operands = [x for x in operands if not isinstance(x, nn.Parameter)]
        axes = [] if _HAS_WEIGHTS.search(name) else _differing_axes(name, operands, dim)
        if axes:
            origins = [self.origins_of(x)[a] for a in axes for x in operands if x.ndim >= -a]
        elif operands and (features := _feature_axis(name, operands[0])) is not None:
            origins = self.origins_of(operands[0])[features : features + 1]
        else:
            every = (origin for x in operands for origin in self.origins_of(x))
            origins = [origin for origin in every if origin.size in crash.numbers() - {0, 1}]
        inside = {frame for frame, _ in traceback.walk_tb(self.error.__traceback__)}
        sites = (site for frame, site in crash.users_frames() if frame in inside)
        site = next(sites, self._outer_site)
        shapes = list(dict.fromkeys(tuple(x.shape) for x in operands))
        return Clash(_title(name), site, shapes, axes, list(dict.fromkeys(origins)))

    def _origin(
        self, name: str, operands: list[Tensor], out: Tensor, axis: int, given: Any
    ) -> SizeOrigin:
        """Return the origin of one axis of an operation's output."""
        size, from_end = out.shape[axis], axis - out.ndim
        parts: tuple[SizeOrigin, ...] = ()
        if "conv" in name or "norm" in name:  # A size may match their weights' by chance.
            operands = operands[:1]
        if name in _RESHAPES:
            parts = _parts_in(self.origins_of(operands[0]), math.prod(out.shape[:axis]), size)
            if len(parts) == 1:
                return parts[0]
        elif operands and (_MOVES_AXES.match(name) or operands[0].ndim > out.ndim):
            alike = [(x, a) for x in operands for a in range(x.ndim) if x.shape[a] == size]
            # Sizes match by chance too. A view's axis also keeps its stride.
            alike.sort(key=lambda pair: pair[0].stride(pair[1]) != out.stride(axis))
            if alike:
                return self.origins_of(alike[0][0])[alike[0][1]]
        elif axis != _feature_axis(name, out):
            for x in operands:
                if x.ndim >= -from_end and x.shape[from_end] == size:
                    return self.origins_of(x)[from_end]
            if operands and operands[0].ndim == out.ndim:
                return self._changed(self.origins_of(operands[0])[axis], size, name, given)
            if operands and out.shape[: axis + 1] == operands[0].shape[: axis + 1]:
                return self.origins_of(operands[0])[axis]
        return SizeOrigin(size, f"was made by {_title(name)} {self._place()}", parts=parts)

    def _changed(self, parent: SizeOrigin, size: int, name: str, given: Any) -> SizeOrigin:
        """Return the origin of a size that an operation with `given` arguments changed."""
        old, stride = parent.size, 1
        if _STRIDED.search(name) and 0 < size < old:
            strides = [2, *(n for n in values_of(given).values() if type(n) is int and n > 2)]
            fitting = (n for n in strides if size in (old // n, -(-old // n)))
            stride = next(fitting, round(old / size))
        how = f"was made from {old} by {_title(name)}"
        if size == 2 * old:
            how = f"was doubled from {old}"
        elif stride > 1 and size * stride == old:
            how = f"was {'halved' if stride == 2 else f'divided by {stride}'} from {old}"
        elif stride > 1 and size in (old // stride, -(-old // stride)):
            how = f"was rounded {'up' if size * stride > old else 'down'} from {old}"
        is_slice = name in ("__getitem__", "narrow") and stride == 1 and size < old
        undoes_padding = parent.parent is not None and parent.parent.size == size
        story = f"{how} {self._place()}"
        return SizeOrigin(size, story, parent, stride, is_cut=is_slice and not undoes_padding)

    def _place(self) -> str:
        """Return the user's line and the layer that are running."""
        site, layer = None, None
        for frame in frames_of_replay():
            if site is None and is_users(frame):
                site = Site(frame.f_code.co_filename, frame.f_lineno)
            if layer is None:
                layer = self._layers.get(id(frame.f_locals.get("self")))
        place = f"at {site or self._outer_site}"
        return f"{place}, in the layer {printable(layer)}" if layer else place


def frames_of_replay() -> Iterator[FrameType]:
    """Yield the running frames that belong to the current replay, innermost first."""
    frame = sys._getframe().f_back
    while frame is not None and frame.f_code is not ReplayableCall.replay.__code__:
        yield frame
        frame = frame.f_back


def tell(clash: Clash) -> Iterator[str]:
    """Yield the lines that say what failed, and how each of its sizes came about."""
    if clash.shapes:
        yield f"{clash.operation} at {clash.site} got {_listed(clash.shapes[:4])}."
    yield from tell_origins(clash.origins)


def tell_origins(origins: Sequence[SizeOrigin]) -> Iterator[str]:
    """Yield a line for each step that made these sizes, back to where two of them part."""
    chains = [origin.chain() for origin in origins[:4]]
    lines = []
    for chain in chains:
        others = {step for other in chains if other is not chain for step in other}
        own = [step for step in chain if step not in others]
        lines += [f"  {step.size} {step.story}." for step in own[:_MOST_STEPS]]
    yield from dict.fromkeys(lines)  # The two sides of a square have one history.


def tensors_on_line(crash: Crash) -> dict[str, Tensor]:
    """Return the tensors that the failing line names, by their expressions."""
    for frame, site in crash.users_frames()[:1]:
        targets = {node for each in site.nodes() for node in getattr(each, "targets", ())}
        named = {
            ast.unparse(node): value_of(node, frame)
            for node in site.nodes()
            if node not in targets
            if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript))
        }
        return {name: x for name, x in named.items() if isinstance(x, Tensor) and _has_shape(x)}
    return {}


def _tensors_with_sizes(crash: Crash) -> list[Tensor]:
    """Return the failing function's tensors that have a size which the message names."""
    values = [x for frame, _ in crash.users_frames()[:1] for x in frame.f_locals.values()]
    tensors = [x for x in values if isinstance(x, Tensor) and _has_shape(x)]
    return [x for x in tensors if crash.numbers().intersection(x.shape) - {1}]


def _differing_axes(name: str, operands: list[Tensor], dim: Any) -> list[int]:
    """Return the axes, counted from the end, on which the operands must agree but do not."""
    concatenates = name.startswith(("cat", "concat"))
    axes = []
    for axis in range(-max((x.ndim for x in operands), default=0), 0):
        sizes = {x.shape[axis] for x in operands if x.ndim >= -axis}
        if not (concatenates or name == "stack"):
            sizes.discard(1)
        if len(sizes) > 1 and not (concatenates and dim in (axis, axis + operands[0].ndim)):
            axes.append(axis)
    return axes


def _parts_in(origins: list[SizeOrigin], before: int, size: int) -> tuple[SizeOrigin, ...]:
    """Return the axes that make up one axis of a reshape, which has `before` positions outside."""
    parts, outside = [], 1
    for origin in origins:
        for part in origin.parts or (origin,):
            if before <= outside < outside * part.size <= before * size:
                parts.append(part)
            outside *= part.size
    return tuple(parts) if math.prod(part.size for part in parts) == size else ()


def _feature_axis(name: str, x: Tensor) -> int | None:
    """Return the axis that a layer's weights set, if the operation has one."""
    if name.startswith("conv"):
        return 1
    return x.ndim - 1 if name in ("linear", "embedding") else None


def _has_shape(x: Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_nested or nn.parameter.is_lazy(x))


def _title(name: str) -> str:
    if name == "__getitem__":
        return "indexing"
    name = name.strip("_")
    if hasattr(torch, name):
        return f"torch.{name}"
    return f"`{name}`" if name else "The check"


def _listed(shapes: Sequence[tuple[int, ...]]) -> str:
    return " and ".join(map(str, shapes))
