"""Explains a `stack` that fails in a data loader, because the samples' sizes differ."""

import ast
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from .._align import collate
from .._runtime.errors import ShapeError
from .._runtime.text import printable
from .._runtime.trees import values_of
from .._runtime.trial import own_draws
from .crash import Crash

# In a worker, torch first tries to resize its shared output.
STACK_ERROR = re.compile(
    r"stack expects each tensor to be equal size|storage that is not resizable"
)

_MOST_CHANNELS = 4  # An axis that is no longer than this, at either end, holds channels.
_MOST_FETCHED = 64
_LABELS = re.compile(r"label|target|tag|^y$")

# The lines, and the `collate_fn` that fixes the loader. It is plain, since a worker pickles it.
Finding = tuple[list[str], str | None]


def explain_loader(crash: Crash, from_worker: Finding | None) -> Iterator[str]:
    """Yield which samples differ, the cause, and the fix."""
    lines, collate_fn = from_worker or examine_batch(crash) or _examine_dataset(crash) or ([], None)
    yield from lines
    if collate_fn:
        yield f"Fix: give the DataLoader `collate_fn={collate_fn}`, and {_new_loop(crash)}"
        yield (
            "The pads hold 0, or the fill that is given. padding.mask() marks the real positions, "
            "and padding.crop(outputs) removes the rest."
        )


def examine_batch(crash: Crash) -> Finding | None:
    """Compare the samples that the failing fetch holds, if it ran in this process."""
    for frame in crash.frames("fetch")[-1:]:
        samples, fetcher = frame.f_locals.get("data"), frame.f_locals.get("self")
        if isinstance(samples, list) and hasattr(fetcher, "collate_fn"):
            is_indexed = not hasattr(fetcher, "dataset_iter")
            indices = frame.f_locals.get("possibly_batched_index") if is_indexed else None
            return _examine(samples, indices, getattr(fetcher, "collate_fn", None))
    return None


def _examine_dataset(crash: Crash) -> Finding | None:
    """Compare the dataset's first samples, since the worker that had the batch is gone."""
    for frame in crash.frames("_process_data")[-1:]:
        fields = vars(frame.f_locals["self"])
        dataset = fields["_dataset"]
        with own_draws(torch.Generator().manual_seed(0)):
            if isinstance(dataset, IterableDataset):
                samples = list(itertools.islice(dataset, _MOST_FETCHED))
            else:
                samples = [dataset[i] for i in range(min(len(dataset), _MOST_FETCHED))]
        return _examine(samples, range(len(samples)), fields["_collate_fn"])
    return None


def _examine(samples: list[Any], indices: Sequence[Any] | None, collate_fn: Any) -> Finding | None:
    shapes = [_shapes_in(sample) for sample in samples]
    differing = {
        path: [each.get(path, shape) for each in shapes]
        for path, shape in shapes[0].items()
        if any(each.get(path, shape) != shape for each in shapes)
    }
    if not differing:
        return None
    path, column = next(iter(differing.items()))
    odd = [shape for shape in column if _differs_in_kind(column[0], shape)]
    other = column.index(odd[0] if odd else next(x for x in column if x != column[0]))
    names = [printable(indices[i]) if indices else f"{i} of the batch" for i in (0, other)]
    member = f" in member {printable(path)}" if path else ""
    lines = [
        f"The data loader cannot stack samples {names[0]} and {names[1]}, which have shapes "
        f"{column[0]} and {column[other]}{member}."
    ]
    if odd:
        kind = "channels" if len(column[0]) == len(odd[0]) else "number of axes"
        return [*lines, f"They differ in their {kind}, which the dataset must make alike."], None
    axes = [a for a in range(len(column[0])) if len({shape[a] for shape in column}) > 1]
    where = f"axes {' and '.join(map(str, axes))}" if len(axes) > 1 else f"axis {axes[0]}"
    options = _options_for(samples, axes) if collate_fn is default_collate else None
    if options is None:
        return [*lines, f"They differ on {where}."], None
    lines.append(f"Cause: the samples differ in size on {where}, and the loader does not pad them.")
    spelt = "".join(f", {name}={value!r}" for name, value in options.items())
    return lines, f"functools.partial(shapesafe.collate{spelt})" if spelt else "shapesafe.collate"


def _shapes_in(sample: Any) -> dict[str, tuple[int, ...]]:
    values = values_of(sample).items()
    return {path: tuple(x.shape) for path, x in values if isinstance(x, (Tensor, numpy.ndarray))}


def _differs_in_kind(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Return True if two shapes differ in rank, or on an axis that may hold channels."""
    if len(a) != len(b):
        return True
    if len(a) == 2:
        return any(n != m and max(n, m) <= _MOST_CHANNELS for n, m in zip(a, b, strict=True))
    if len(a) < 3:
        return False
    channels = -1 if min(a[-1], b[-1]) <= _MOST_CHANNELS < min(a[0], b[0]) else 0
    return a[channels] != b[channels] and min(a[channels], b[channels]) <= 4 * _MOST_CHANNELS


def _options_for(samples: list[Any], axes: list[int]) -> dict[str, Any] | None:
    """Return the options with which `collate` takes these samples, or None if it does not."""
    first = next(shape for shape in _shapes_in(samples[0]).values() if shape)
    dims = tuple(axes)
    if len(first) == 3 and first[-1] <= _MOST_CHANNELS < first[0]:
        dims = (0, 1)  # Another batch may differ on the other side of the image.
    elif len(first) == 2 and axes == [1]:
        dims = (1,)
    is_default = len(first) == 1 or 0 not in dims
    fills = _fills_for(samples[0], is_first=True)
    options = ({} if is_default else {"dims": dims}) | ({"fill": fills} if fills else {})
    try:
        collate(samples, **options)
    except (ShapeError, TypeError, ValueError):
        return None
    return options


def _fills_for(sample: Any, is_first: bool) -> Any:
    """Return a fill for each integer member of a tuple or a dict, or None if it has none."""
    if not isinstance(sample, (tuple, list, Mapping)):
        return None
    members = list(sample.items() if isinstance(sample, Mapping) else enumerate(sample))
    fills = {}
    for place, (key, x) in enumerate(members):
        if isinstance(x, (tuple, list, Mapping)):
            fills[key] = _fills_for(x, is_first and not place)
        elif isinstance(x, (Tensor, numpy.ndarray)) and x.ndim:
            is_last = not isinstance(key, str) and place == len(members) - 1
            may_be_label = x.ndim > 1 or is_last or bool(_LABELS.search(str(key)))
            fills[key] = _fill_for(torch.as_tensor(x), may_be_label and bool(place or not is_first))
    if all(fill is None for fill in fills.values()):
        return None
    if isinstance(sample, Mapping):
        return {key: fill for key, fill in fills.items() if fill is not None}
    return tuple(fills.get(place) for place in range(len(members)))


def _fill_for(x: Tensor, may_be_label: bool) -> int | None:
    """Return the index that losses ignore for labels, 0 for other integers, and None for floats."""
    if x.is_floating_point() or x.is_complex():
        return None
    if not may_be_label or x.dtype == torch.bool or (x.ndim == 1 and bool((x == 1).all())):
        return 0
    return -100 if x.dtype.is_signed else 255


def _new_loop(crash: Crash) -> str:
    """Return the edit that makes the user's loop take the padding too."""
    for _, site in crash.users_frames():
        for loop in site.nodes()[:1]:
            if isinstance(loop, ast.For) and loop.lineno == site.line:
                target, source = loop.target, loop.iter
                if isinstance(source, ast.Call) and ast.unparse(source.func) == "enumerate":
                    target = target.elts[-1] if isinstance(target, ast.Tuple) else target
                old, inner = site.source_of(loop.target), site.source_of(target)
                if isinstance(target, ast.Tuple) and not inner.startswith("("):
                    new = f"({inner}), padding"
                else:
                    new = f"{inner}, padding"
                if target is not loop.target:
                    head, _, tail = old.rpartition(inner)
                    new = f"{head}({new}){tail}"
                return f"at {site}, replace `for {old} in` with `for {new} in`"
    return "take each of its items as a pair, as in `for batch, padding in loader`"
