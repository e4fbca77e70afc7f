"""Finds a call's masks, and reads from them where each sample lies in the padded batch."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ..._align import Padding
from ..._runtime.errors import ShapeError
from ..find_mask import is_mask_name
from .arguments import NamedArguments
from .memory import Pending, fetch

MaskFunction = Callable[..., Any]

GIVEN = "mask="  # The name of the mask that the user's function returns.
_MORE_NAMES = ("pixel_mask", "decoder_attention_mask", "encoder_attention_mask")
_LEAST_ADDITIVE = -1000  # An additive mask is below this on padding.


class Span(NamedTuple):
    """Gives the real positions of one sample on one padded axis."""

    start: int
    length: int


Box = tuple[Span, ...]  # One span for each padded axis.


class Mask(NamedTuple):
    """Holds what one mask says of the batch."""

    name: str
    source: Any  # The value that the call, or the user's function, gave.
    boxes: list[Box]  # By sample.
    widths: tuple[int, ...] | None  # None for lengths and sizes, which do not say.

    @property
    def label(self) -> str:
        """Return the mask's name as an error shows it."""
        return _label(self.name)


def is_inverted(name: str) -> bool:
    """Return True if a mask of this name is True on padding."""
    return name.endswith("padding_mask")


def find_masks(arguments: NamedArguments, function: MaskFunction | None) -> dict[str, Any]:
    """Return the call's masks by name, without reading their values."""
    if function is not None:
        given = arguments.pass_to(function)
        return {} if given is None else {GIVEN: given}
    # A model may take its whole batch as one dict.
    inner = [x for x in arguments.named.values() if hasattr(x, "keys") and hasattr(x, "items")]
    return {
        name: value
        for named in (*inner, arguments.named)
        for name, value in named.items()
        if isinstance(name, str) and (is_mask_name(name) or name in _MORE_NAMES)
        if isinstance(value, (Tensor, list, tuple, numpy.ndarray))
    }


def read_masks(sources: dict[str, Any], others: Iterable[Pending] = ()) -> list[Mask]:
    """Read the masks, and bring `others` to the host too. It waits for a device only once."""
    pending = {name: Pending(_as_tensor(name, x)) for name, x in sources.items()}
    fetch([*pending.values(), *others])
    return [_parse(name, sources[name], each.value) for name, each in pending.items()]


def guess_masks(sources: dict[str, Any], sizes: Sequence[int]) -> Iterator[list[Mask]]:
    """Yield stand-ins for masks that are still on a device, in which half of an axis is real.

    Lengths do not say how wide their axis is, so each of `sizes` has its turn.
    """

    def guess(name: str, x: Tensor, size: int, on_left: bool) -> Tensor:
        if x.is_cpu:
            return x
        may_be_sizes = name == GIVEN and x.ndim == 2 and x.shape[1] < 4 and x.dtype != torch.bool
        if name == "lengths" or x.ndim < 2 or may_be_sizes:
            return torch.full(x.shape, (size + 1) // 2, device="cpu")
        real = torch.zeros(x.shape, dtype=torch.bool, device="cpu")
        halves = [slice(n // 2, n) if on_left else slice((n + 1) // 2) for n in x.shape[1:]]
        real[(slice(None), *halves)] = True
        return ~real if is_inverted(name) else real

    tensors, seen = {name: _as_tensor(name, x) for name, x in sources.items()}, []
    for case in itertools.product(sizes, (False, True)):
        masks = [_parse(name, sources[name], guess(name, x, *case)) for name, x in tensors.items()]
        if (boxes := [mask.boxes for mask in masks]) not in seen:
            seen.append(boxes)
            yield masks


def _as_tensor(name: str, source: Any) -> Tensor:
    if isinstance(source, Tensor):
        return source.detach()
    try:
        if isinstance(source, Padding):
            sizes = source.sizes
            source = sizes if isinstance(sizes, list) else [sizes] * source._shape[0]
        if len(source) and isinstance(source[0], Tensor):
            return torch.stack(list(source))
        return torch.as_tensor(source, device="cpu")
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise TypeError(
            f"{_label(name)} must be lengths, each sample's sizes, a Padding or a mask, "
            f"not {source!r}."
        ) from error


def _parse(name: str, source: object, on_host: Tensor) -> Mask:
    values = (on_host.float() if on_host.is_floating_point() else on_host).numpy()
    if not values.ndim or not len(values):
        raise ShapeError(
            f"{_label(name)} has shape {values.shape}, so it describes no sample. Give it one "
            "row, or one length, for each sample."
        )
    may_be_sizes = name == GIVEN and values.ndim == 2 and values.dtype.kind in "iu"
    is_sizes = name == "lengths" or isinstance(source, Padding) or values.ndim == 1
    if is_sizes or (may_be_sizes and values.max(initial=0) > 1):
        return Mask(name, source, _boxes_of_sizes(name, values), None)
    real = _real_positions(name, values)
    if real.ndim > 2:  # As in `(batch, 1, height, width)`.
        real = real.reshape(len(real), *([n for n in real.shape[1:] if n != 1] or [1]))
    return Mask(name, source, _boxes_of_mask(name, real), real.shape[1:])


def _boxes_of_sizes(name: str, sizes: numpy.ndarray) -> list[Box]:
    if sizes.ndim > 2 or sizes.dtype.kind not in "iu" or sizes.min() < 0:
        raise ShapeError(
            f"{_label(name)} must hold whole sizes of 0 or more, but has {sizes.dtype} values from "
            f"{sizes.min()} to {sizes.max()}, in shape {sizes.shape}. If they are shares of the "
            "width, pass mask= a function that multiplies and rounds them."
        )
    return [tuple([Span(0, n) for n in row]) for row in sizes.reshape(len(sizes), -1).tolist()]


def _real_positions(name: str, values: numpy.ndarray) -> numpy.ndarray:
    is_set = values != 0
    is_valid = ~is_set | (values == 1)
    if is_inverted(name) and values.dtype.kind == "f":
        is_valid |= values < _LEAST_ADDITIVE
    if not is_valid.all():
        raise ShapeError(
            f"{_label(name)} has values from {values.min()} to {values.max()}, so it does not mark "
            "padding. Pass mask= a function that returns True on real positions."
        )
    return ~is_set if is_inverted(name) else is_set


def _boxes_of_mask(name: str, real: numpy.ndarray) -> list[Box]:
    axes = range(1, real.ndim)
    columns, volumes = [], numpy.ones(len(real), int)
    for axis in axes:
        used: Any = real.any(tuple(other for other in axes if other != axis))
        starts = used.argmax(1) if used.size else numpy.zeros(len(real), int)
        lengths = used.sum(1)
        ends = used.shape[1] - used[:, ::-1].argmax(1) if used.size else starts
        volumes *= numpy.where(lengths, ends - starts, 0)
        columns.append(map(Span, starts.tolist(), lengths.tolist()))
    counts = real.sum(tuple(axes))
    if (counts != volumes).any():
        raise ShapeError(
            f"{_label(name)} has a hole in row {(counts != volumes).argmax()}: padding lies "
            "between real positions, so that sample cannot be trimmed.\nMove the padding to one "
            "side. If the holes belong to the sample, pass mask= a function that returns lengths."
        )
    if is_inverted(name) and not counts.all() and counts.max() < real[0].size:
        raise ShapeError(
            f"{_label(name)} marks all of row {counts.argmin()} as padding, and some of every "
            "other row. A mask of this name is taken to be True on padding.\nIf it is True on "
            "real positions, pass mask= a function that returns it. Otherwise drop the empty row."
        )
    return list(zip(*columns, strict=True))


def _label(name: str) -> str:
    return "The result of mask=" if name == GIVEN else f"`{name}`"
