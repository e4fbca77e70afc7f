"""Follows the input's values through one pass, and notes what may not survive a pad and a crop.

It needs no values, so it only raises suspicions. `value_checks.py` confirms them.
"""

import collections
import enum
import math
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._runtime.frames import LIBRARY_FOLDERS
from ..._runtime.torch_private import dispatch
from ..._runtime.torch_private.modules import MODULE_FIELDS, RNN_CACHES
from ..._runtime.trees import Args, Kwargs, nested, tensors_of
from ..._runtime.trial import written_by
from .arguments import Arguments


class Cause(enum.Enum):
    """Names a reason why a padded call would be wrong."""

    FLIP = "flip"
    SPECTRUM = "spectrum"
    INDICES = "indices"
    GRID = "grid"
    RESIZED = "resized"  # Another argument is resized to the input.
    FRACTIONS = "fractions"  # Another argument is multiplied by the input's size.
    CONCAT = "concat"
    SHIFT = "shift"  # A roll, a slice, a tile or a pad starts at a place that depends on the size.
    TRANSPOSED = "transposed"
    STATE = "state"
    DROPPED = "dropped"  # The model ignores its last frames, at a size that the rule calls valid.


class Suspicion(NamedTuple):
    """Records one step that may not survive a pad and a crop."""

    cause: Cause
    detail: Any = None  # An argument's path, a concat's or slice's length, or a grid's operator.
    inner: int | None = None  # A concat's own length, while it is part of a longer axis.


Turns = frozenset[tuple[Cause, int]]  # The flips, rolls and FFTs, by axis, that are not undone.


class _Origin(NamedTuple):
    """Records where a tensor's values come from."""

    turns: frozenset[Turns] = frozenset()  # One for each way from the input. Empty if none leads.
    has_end: bool = False  # Whether the input's last slices may still be in it.
    arguments: frozenset[str] = frozenset()  # Those that are not padded.
    marks: frozenset[Suspicion] = frozenset()


class _AxisSpan(NamedTuple):
    """Locates an axis that grows with the input, by the product of the sizes up to each end."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop // self.start


_CONSTANT = _Origin()
_INPUT = _Origin(frozenset([frozenset()]), has_end=True)
_AFFINE_GRID = Suspicion(Cause.GRID, "affine_grid_generator")
_BY_LENGTH = (Cause.CONCAT, Cause.SHIFT)  # These last while some axis has the suspect length.

_READS_ONLY_SIZES = re.compile(r"\w+_like|new_\w+")
_RESIZES = re.compile(r"_?upsample_\w+|_?adaptive_\w+")
_USES_INDICES = re.compile(r"max_unpool\dd|gather|index\w*|scatter\w*|embedding|take")
_SPANS_AXIS = re.compile(r"linspace|logspace|affine_grid_generator|\w+_window")
_PADS = re.compile(r"constant_pad_nd|(reflection|replication)_pad\dd")
_SPLITS = re.compile(r"(unsafe_)?split\w*")
_POOLS = re.compile(r"(?:max|avg)_pool(\d)d\w*")


class ValueFlow(dispatch.QuietMode):
    """Watches one pass. An `earlier` pass, at other sizes, shows which lengths follow the input."""

    def __init__(
        self,
        call: Arguments,
        axes: tuple[int, ...],
        followers: Collection[str],
        earlier: "ValueFlow | None",
    ) -> None:
        super().__init__()
        self.suspects: dict[str, list[Suspicion]] = {}  # By an output's path.
        self.shapes: dict[str, torch.Size] = {}
        self.may_drop_end = False  # Whether no output seems to depend on the input's last slices.
        self.state: str | None = None  # The name of something that keeps values of this call.
        self._origins, self._bases = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._inputs = WeakIdKeyDictionary()
        self._first_spans = WeakIdKeyDictionary()  # Of a reshape's result, before any reshape.
        self._regrouped: set[tuple[Cause, int, int]] = set()  # With the pieces, and their total.
        for place, (path, x) in enumerate(call.tensors().items()):
            if place == 0 or path in followers:
                self._origins[x] = self._inputs[x] = _INPUT._replace(has_end=place == 0)
            elif x not in self._origins:
                self._origins[x] = _Origin(arguments=frozenset([path]))
        self._first_axis, self._sizes = min(axes), [call.input().shape[axis] for axis in axes]
        self._seen: dict[object, list[object]] = collections.defaultdict(list)
        self._earlier = {} if earlier is None else earlier._seen

    def note_outputs(self, result: object) -> None:
        """Note the shape of each output, and what is suspect in it."""
        outputs = tensors_of(result)
        origins = {path: self._origins.get(y, _CONSTANT) for path, y in outputs.items()}
        self.shapes = {path: y.shape for path, y in outputs.items()}
        self.may_drop_end = bool(origins) and not any(x.has_end for x in origins.values())
        for path, origin in origins.items():
            turned = {Suspicion(cause) for turns in origin.turns for cause, _ in turns}
            if marks := origin.marks | turned:
                self.suspects[path] = sorted(marks, key=lambda x: list(Cause).index(x.cause))

    def note_state(self, model: nn.Module) -> None:
        """Note a tensor that the model stored: one that is alive once the outputs are freed."""
        names = (name for name, x in held_tensors(model) if self._origins.get(x, _CONSTANT).turns)
        is_alive = any(y.turns and x not in self._inputs for x, y in list(self._origins.items()))
        self.state = next(names, "a tensor" if is_alive else None)

    def __torch_dispatch__(self, func: Any, types: object, args: Args, kwargs: Kwargs) -> object:
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__.rstrip("_")
        outputs = nested(Tensor, result)
        if not outputs or _READS_ONLY_SIZES.fullmatch(name):
            return result
        operands = nested(Tensor, (args, kwargs))
        if func.is_view:
            for y in outputs:
                if y is not operands[0]:
                    self._bases[y] = self._bases.get(operands[0], operands[0])
        merged = _merged(self._origins.get(x, _CONSTANT) for x in operands)
        if name in ("view", "_unsafe_view", "_reshape_alias") and outputs[0].numel():
            merged = self._reshaped(merged, args[0], outputs[0])
        merged = _unmarked(name, merged, outputs[0])
        mark = self._marked_input if merged.turns else self._marked_other
        merged = mark(name, merged, args, outputs[0])
        if name.startswith("grid_sampler"):
            merged = self._sampled(merged, args[1])
        if name in ("index", "index_select", "gather") and not merged.turns:
            merged = merged._replace(marks=self._marks_of_lookup(args[0], merged))
        if merged.has_end and self._drops_end(name, args, outputs[0]):
            merged = merged._replace(has_end=False)
        if merged == _CONSTANT:
            return result
        for y in outputs:
            self._origins[y] = merged
        for x in written_by(func, args, kwargs):
            if (base := self._bases.get(x)) is not None:
                self._origins[base] = _merged([self._origins.get(base, _CONSTANT), merged])
        if name.endswith("_with_indices") or name.startswith("adaptive_max_pool"):
            self._origins[outputs[1]] = _with(merged, Suspicion(Cause.INDICES))
        elif _SPLITS.fullmatch(name) and self._may_be_padded(args[0], axis := _at(args, 2, 0)):
            start = 0
            for y in outputs:
                piece = self._sliced(merged, start, y.shape[axis])
                self._origins[y] = piece._replace(has_end=merged.has_end and y is outputs[-1])
                start += y.shape[axis]
        return result

    def _sliced(self, origin: _Origin, start: int, length: int) -> _Origin:
        """Suspect a piece whose start and length both follow the size, as a second half's do."""
        earlier_start, earlier_length = self._earlier_value("slice", (start, length))
        if origin.turns and start != earlier_start and length != earlier_length:
            return _with(origin, Suspicion(Cause.SHIFT, length))
        return origin

    def _reshaped(self, origin: _Origin, x: Tensor, y: Tensor) -> _Origin:
        """Suspect a reshape that concatenates maps or cuts tiles, unless it undoes the opposite."""
        earlier_x, earlier_y = self._earlier_value("view", (x.shape, y.shape))
        old, new = _spans(x.shape, earlier_x), _spans(y.shape, earlier_y)
        marks = {each for mark in origin.marks for each in _after_reshape(mark, old, new)}
        for _, cause, _, total in _regroupings(old, new):
            if cause is Cause.SHIFT:  # The cut ends a concat, even if another axis is as long.
                marks = {x for x in marks if (x.cause, x.detail) != (Cause.CONCAT, total)}
        self._first_spans[y] = first = self._first_spans.get(x, old)
        for span, cause, pieces, total in _regroupings(first, new):
            opposite = Cause.SHIFT if cause is Cause.CONCAT else Cause.CONCAT
            if (opposite, pieces, total) not in self._regrouped:
                self._regrouped.add((cause, pieces, total))
                if origin.turns:
                    marks.add(Suspicion(cause, span.length))
        return origin._replace(marks=frozenset(marks))

    def _marks_of_lookup(self, table: Tensor, origin: _Origin) -> frozenset[Suspicion]:
        """Return the suspicions that survive a lookup. Positions that only select are sound."""
        own = self._origins.get(table, _CONSTANT).marks
        return own | {x for x in origin.marks if x.cause not in (Cause.GRID, Cause.FLIP)}

    def _varies(self, name: str, value: object) -> bool:
        """Return True if the same operator had another value in the earlier pass."""
        return self._earlier_value(name, value) != value

    def _earlier_value(self, name: str, value: Any) -> Any:
        """Note `value` for this line of the model, and return the earlier pass's."""
        site = name, *_lines_in_model()  # A loop over chunks has more turns at another size.
        seen, earlier = self._seen[site], self._earlier.get(site, ())
        seen.append(value)
        return earlier[len(seen) - 1] if len(seen) <= len(earlier) else value

    def _marked_input(self, name: str, origin: _Origin, args: Args, y: Tensor) -> _Origin:
        """Add what this operator makes suspect in values that come from the input."""
        if name == "flip" or name.startswith("_fft_"):
            axes = [axis % max(y.dim(), 1) - y.dim() for axis in args[1]]
            moved = [axis for axis in axes if self._varies(name, y.shape[axis:][:1])]
            return _turned(origin, Cause.FLIP if name == "flip" else Cause.SPECTRUM, moved)
        if name == "roll":
            shifts = zip(args[1], _at(args, 2, ()), strict=False)
            moved = [axis % y.dim() - y.dim() for n, axis in shifts if self._varies(name, n)]
            return _turned(origin, Cause.SHIFT, moved)
        if name == "slice" and self._may_be_padded(args[0], axis := _at(args, 1, 0)):
            start = range(args[0].shape[axis])[_at(args, 2) :].start
            return self._sliced(origin, start, y.shape[axis])
        if name in ("transpose", "permute") and any(origin.turns):
            order = _order_of_axes(name, args)
            return origin._replace(turns=frozenset(_reordered(x, order) for x in origin.turns))
        if _PADS.fullmatch(name):
            moved = [-1 - at for at, front in enumerate(args[1][::2]) if self._varies(name, front)]
            return _with(origin, *(Suspicion(Cause.SHIFT, y.shape[axis]) for axis in moved))
        if name == "rot90" and self._varies(name, [y.shape[a] for a in _at(args, 2, (0, 1))]):
            quarters = _at(args, 1, 1)
            return origin._replace(turns=frozenset(_rotated(x, quarters) for x in origin.turns))
        if name in ("cat", "repeat"):
            axis, lengths = _pieces(name, args, y)
            earlier = self._earlier_value(name, lengths)
            if len(earlier) == len(lengths) and sum(map(int.__ne__, earlier, lengths)) > 1:
                return _with(origin, Suspicion(Cause.CONCAT, y.shape[axis]))
        if name == "sort" and self._varies(name, y.shape[_at(args, 1, -1) :][:1]):
            return _with(origin, Suspicion(Cause.INDICES))
        if name == _AFFINE_GRID.detail and self._varies(name, y.shape):
            return _with(origin, _AFFINE_GRID)
        return origin

    def _marked_other(self, name: str, origin: _Origin, args: Args, y: Tensor) -> _Origin:
        """Add what this operator makes suspect in constants and in unpadded arguments."""
        if _counts_down(name, args, y):  # Indexing with it flips.
            if not origin.arguments and self._varies(name, y.shape):
                return _with(origin, Suspicion(Cause.FLIP))
        elif name in ("mul", "div") and isinstance(args[1], (int, float)):
            if self._varies(name, args[1]):
                marks = [Suspicion(Cause.FRACTIONS, path) for path in origin.arguments]
                return _with(origin, *marks or [Suspicion(Cause.GRID, name)])
        elif _RESIZES.fullmatch(name):
            sizes = zip(args[0].shape, y.shape, self._earlier_value(name, y.shape), strict=False)
            if any(before > 1 and after != earlier for before, after, earlier in sizes):
                return _with(origin, *(Suspicion(Cause.RESIZED, path) for path in origin.arguments))
        elif self._makes_grid(name, origin, args, y):
            return _with(origin, Suspicion(Cause.GRID, name))
        return origin

    def _sampled(self, origin: _Origin, grid: Tensor) -> _Origin:
        """Trust a grid to which a flow is added. It stands for no movement, at any size."""
        moves = self._origins.get(grid, _CONSTANT)
        identities = {x for x in origin.marks if x.cause is Cause.GRID} - {_AFFINE_GRID}
        is_flow = moves.turns or moves.arguments
        return origin._replace(marks=origin.marks - identities) if is_flow else origin

    def _makes_grid(self, name: str, origin: _Origin, args: Args, y: Tensor) -> bool:
        """Return True if this operator may give each position a value that depends on the size."""
        if _SPANS_AXIS.fullmatch(name):
            return self._varies(name, y.shape)
        if name == "arange":
            return len(args) > 1 and self._varies(name, (args[0], _at(args, 2)))
        if origin.arguments or name not in ("add", "sub", "rsub", "div"):
            return False
        if not isinstance(args[1], Tensor):
            return self._varies(name, args[1])
        # The divisor may hold the size, as `torch.tensor([width, height])` and `grid.max()` do.
        return name == "div" and self._varies(name, y.shape) > self._varies(name, args[1].shape)

    def _may_be_padded(self, x: Tensor, axis: int) -> bool:
        return axis % x.dim() >= self._first_axis or x.shape[axis] in self._sizes

    def _drops_end(self, name: str, args: Args, y: Tensor) -> bool:
        """Return True if this operator may leave the last entries of its operand unread."""
        x = args[0]
        if name == "slice":
            axis, start, stop, step = _at(args, 1, 0), _at(args, 2), _at(args, 3), _at(args, 4, 1)
            kept = range(x.shape[axis])[start:stop:step]
            return self._may_be_padded(x, axis) and x.shape[axis] - 1 not in kept
        if name == "select":
            return self._may_be_padded(x, args[1]) and (args[2] + 1) % x.shape[args[1]] != 0
        if name == "unfold":
            return (x.shape[args[1]] - args[2]) % args[3] != 0
        if name == "convolution" and not args[6]:
            return _leaves_tail(x, y, args[1].shape[2:], args[3], args[4], args[5])
        if found := _POOLS.fullmatch(name):
            kernel = list(args[1]) * (int(found[1]) // len(args[1]))
            return _leaves_tail(x, y, kernel, _at(args, 2) or kernel, _at(args, 3, [0]), [1])
        if name == "constant_pad_nd":
            return min(args[1][1::2], default=0) < 0
        if name.startswith("upsample_"):
            return y.numel() < x.numel()
        return name in ("im2col", "index", "index_select", "gather")


def held_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield each buffer, and each tensor in an attribute, with its name."""
    yield from model.named_buffers()
    for prefix, module in model.named_modules():
        for name in vars(module).keys() - MODULE_FIELDS - RNN_CACHES:
            for x in nested(Tensor, vars(module)[name]):
                yield f"{prefix}.{name}".lstrip("."), x


def _lines_in_model() -> Iterator[int]:
    """Yield the line that each running function is at, other than torch's and ours."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if not frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
            yield frame.f_lineno


def _at(args: Args, place: int, default: Any = None) -> Any:
    return args[place] if place < len(args) else default


def _merged(origins: Iterable[_Origin]) -> _Origin:
    merged = _CONSTANT
    for each in origins:
        if merged is _CONSTANT:
            merged = each
        elif each is not _CONSTANT and each != merged:
            merged = _Origin(*(a | b for a, b in zip(merged, each, strict=True)))  # type: ignore[operator]
    return merged


def _with(origin: _Origin, *marks: Suspicion) -> _Origin:
    return origin._replace(marks=origin.marks.union(marks))


def _turned(origin: _Origin, cause: Cause, axes: list[int]) -> _Origin:
    """Add a turn on each axis. The same turn again undoes it."""
    turned = {(cause, axis) for axis in axes}
    return origin._replace(turns=frozenset(turns ^ turned for turns in origin.turns))


def _unmarked(name: str, origin: _Origin, y: Tensor) -> _Origin:
    """Remove the suspicions that this operator ends."""

    def ends(mark: Suspicion) -> bool:
        if mark.cause in _BY_LENGTH:
            return mark.detail not in y.shape
        if mark.cause in (Cause.GRID, Cause.FLIP):
            # An encoding of positions is as sound as a resized table.
            return name in ("sin", "cos", "polar", "embedding")
        if mark.cause is Cause.RESIZED:  # Only its statistics are used, as for a style.
            return not origin.turns and name in ("mean", "var", "std", "var_mean", "std_mean")
        return mark.cause is Cause.INDICES and bool(_USES_INDICES.fullmatch(name))

    return origin._replace(marks=frozenset(x for x in origin.marks if not ends(x)))


def _spans(shape: torch.Size, earlier: torch.Size) -> list[_AxisSpan]:
    """Return a span for each axis that had another size in the earlier pass."""
    if len(shape) != len(earlier):
        return []
    grown = [axis for axis, size in enumerate(shape) if 1 < size != earlier[axis]]
    return [_AxisSpan(math.prod(shape[:axis]), math.prod(shape[: axis + 1])) for axis in grown]


def _after_reshape(
    mark: Suspicion, old: list[_AxisSpan], new: list[_AxisSpan]
) -> Iterator[Suspicion]:
    """Yield the suspicion if it lasts. A concat outlasts the flattening inside `nn.Linear`."""
    lengths = [span.length for span in new]
    source = next((span for span in old if span.length == mark.detail), None)
    if mark.cause not in _BY_LENGTH or source is None or mark.detail in lengths:
        yield mark
    elif mark.inner in lengths:
        yield Suspicion(mark.cause, mark.inner)
    elif mark.cause is Cause.CONCAT:
        for span in new:
            if span.start <= source.start and source.stop <= span.stop:
                yield Suspicion(mark.cause, span.length, mark.inner or mark.detail)


def _regroupings(
    old: list[_AxisSpan], new: list[_AxisSpan]
) -> Iterator[tuple[_AxisSpan, Cause, int, int]]:
    """Yield each new axis that does not start where an old one did, with its pieces and total.

    `(w, 2)` to `2w` interleaves, as a pixel shuffle does, and keeps the padding at the end. But
    `(2, w)` to `2w` concatenates two maps, and the reverse cuts one map into two tiles.
    """
    for span in new:
        source = next((x for x in old if x.stop > span.start and x.start < span.stop), None)
        if source is None:
            continue
        if source.start > span.start:
            yield span, Cause.CONCAT, source.start // span.start, span.length
        # Where tokens become rows and columns, the columns come after a growing axis.
        is_inner = any(source.start < x.stop <= span.start for x in new)
        if source.start < span.start and not is_inner:
            yield span, Cause.SHIFT, span.start // source.start, source.length


def _counts_down(name: str, args: Args, y: Tensor) -> bool:
    """Return True if this operator may make indices that run backwards."""
    if name == "arange":
        return _at(args, 2, 1) < 0
    return name == "flip" and y.dtype == torch.int64


def _order_of_axes(name: str, args: Args) -> list[int]:
    """Return the operand's axis, counted from the end, that each axis of a permutation holds."""
    rank = args[0].dim()
    order = list(args[1] if name == "permute" else range(rank))
    if name == "transpose" and rank:
        order[args[1]], order[args[2]] = order[args[2]], order[args[1]]
    return [axis % rank - rank for axis in order]


def _reordered(turns: Turns, order: list[int]) -> Turns:
    """Return `turns` after a permutation. A flip stays with its axis when that moves."""
    places = {axis: place - len(order) for place, axis in enumerate(order)}
    return frozenset((x, places.get(axis, axis) if x is Cause.FLIP else axis) for x, axis in turns)


def _rotated(turns: Turns, quarters: int) -> Turns:
    """Return `turns` after a rotation. Axes are negative there, so a count of quarters is not."""
    total = (quarters + sum(n for _, n in turns if n > 0)) % 4
    others = frozenset(turn for turn in turns if turn[1] < 0)
    return others | {(Cause.FLIP, total)} if total else others


def _pieces(name: str, args: Args, y: Tensor) -> tuple[int, list[int]]:
    """Return the axis of a `cat` or a `repeat`, and the length of each piece along it."""
    if name == "cat":
        axis = _at(args, 1, 0)
        return axis, [x.shape[axis] for x in args[0] if x.dim() == y.dim()]
    axis = max((axis for axis, times in enumerate(args[1]) if times > 1), default=None)
    return (0, []) if axis is None else (axis, [y.shape[axis] // args[1][axis]] * args[1][axis])


def _leaves_tail(x: Tensor, y: Tensor, kernel: Sequence[int], *options: Sequence[int]) -> bool:
    """Return True if the last window ends early. `options` are stride, padding and dilation."""
    count = len(kernel)
    stride, padding, dilation = (list(each) * (count // len(each)) for each in options)
    return any(
        (y.shape[i] - 1) * stride[i] - padding[i] + (kernel[i] - 1) * dilation[i] < x.shape[i] - 1
        for i in range(-count, 0)
    )
