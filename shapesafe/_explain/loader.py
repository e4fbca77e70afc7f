"""Explains a `stack` that fails in a data loader, because the samples' sizes differ."""

import itertools
import linecache
import multiprocessing
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from .._align import collate
from .._runtime.errors import ShapeError
from .._runtime.text import printable, some
from .._runtime.trees import values_of
from .._runtime.trial import own_draws
from .crash import Crash

# In a worker, torch first tries to resize its shared output.
STACK_ERROR = re.compile(
    r"stack expects each tensor to be equal size|storage that is not resizable"
)

_MOST_CHANNELS = 4  # Of an image that has its channels last, or of a recording.
_MOST_BANDS = 16  # A first axis of three that is no longer than this holds channels, not depth.
_FEATURE_STEP = 64  # Widths of features are multiples of this, and lengths seldom are.
_MOST_FETCHED = 32
_CLASS_LOSS = re.compile(r"(?<!binary_)cross_entropy|CrossEntropyLoss|nll_loss|NLLLoss")
# These would count an ignored label as a value.
_OTHER_LOSS = re.compile(
    r"binary_cross|BCE|Dice|(?<![a-z])dice|one_hot|mse_loss|MSELoss|l1_loss|L1Loss"
)

Shape = tuple[int, ...]


class IntegerMember(NamedTuple):
    """Names a member of the samples that needs a fill of its own."""

    key: str | int
    dtype: torch.dtype
    role: str | None  # "input" and "mask" take 0, and "label" the index that the loss ignores.


class SampleFinding(NamedTuple):
    """Says how a batch's samples differ. It holds no sample, since a worker pickles it."""

    lines: list[str]
    can_pad: bool = False  # Whether `collate` took them.
    dims: Shape | None = None
    integers: Sequence[IntegerMember] = ()
    tuple_length: int | None = None


def explain_loader(crash: Crash, from_worker: SampleFinding | None) -> Iterator[str]:
    """Yield which samples differ, the cause, and the fix."""
    finding = from_worker or examine_batch(crash) or _examine_dataset(crash) or SampleFinding([])
    yield from finding.lines
    if not finding.can_pad:
        return
    fills = _fills_for(finding.integers, crash)
    if unknown := [key for key, fill in fills.items() if fill is None]:
        yield (
            "shapesafe.collate can pad them, but only you know the fill for member "
            f"{some(unknown)}. For labels it is the loss's ignore_index."
        )
        return
    options = "" if finding.dims is None else f", dims={finding.dims}"
    if fills and finding.tuple_length is not None:
        options += f", fill={tuple(map(fills.get, range(finding.tuple_length)))}"
    elif fills:
        options += f", fill={fills!r}"
    code = f"collate_fn=lambda samples: shapesafe.collate(samples{options})[0]"
    yield f"Fix: give the DataLoader `{code}`"
    if crash.frames("_process_data") and multiprocessing.get_start_method() != "fork":
        yield "Write it as a def at the top of the file, since these workers cannot take a lambda."
    yield "Without the [0] it gives (batch, padding), and padding.mask() marks the real positions."


def examine_batch(crash: Crash) -> SampleFinding | None:
    """Compare the samples that the failing fetch holds, if it ran in this process."""
    for frame in crash.frames("fetch")[-1:]:
        samples, fetcher = frame.f_locals.get("data"), frame.f_locals.get("self")
        if isinstance(samples, list) and fetcher is not None and hasattr(fetcher, "collate_fn"):
            if isinstance(fetcher.dataset, IterableDataset):
                return _examine(samples, None, fetcher.collate_fn, [])
            indices = frame.f_locals.get("possibly_batched_index")
            return _examine(samples, indices, fetcher.collate_fn, _first_samples(fetcher.dataset))
    return None


def _examine_dataset(crash: Crash) -> SampleFinding | None:
    """Compare the dataset's first samples, since the worker that had the batch is gone."""
    for frame in crash.frames("_process_data")[-1:]:
        fields = vars(frame.f_locals["self"])
        samples = _first_samples(fields["_dataset"])
        return _examine(samples, range(len(samples)), fields["_collate_fn"], [])
    return None


def _first_samples(dataset: Any) -> list[Any]:
    with own_draws(torch.Generator().manual_seed(0)):
        if isinstance(dataset, IterableDataset):
            return list(itertools.islice(dataset, _MOST_FETCHED))
        return [dataset[i] for i in range(min(len(dataset), _MOST_FETCHED))]


def _examine(
    samples: list[Any], indices: Sequence[Any] | None, collate_fn: Any, further: list[Any]
) -> SampleFinding | None:
    """Say how the samples differ. A fix must also suit the `further` ones, of other batches."""
    columns = _columns_of(samples)
    path = next((path for path, shapes in columns.items() if len(set(shapes)) > 1), None)
    if path is None:
        return None
    shapes = columns[path]
    faults = [_fault_between(shapes[0], shape) for shape in shapes]
    fault = next(filter(None, faults), None)
    other = (
        faults.index(fault) if fault else next(i for i, x in enumerate(shapes) if x != shapes[0])
    )
    names = [printable(indices[i]) if indices else f"{i} of the batch" for i in (0, other)]
    member = f" in member {printable(path)}" if path else ""
    seen = (
        f"The data loader cannot stack samples {names[0]} and {names[1]}, which have shapes "
        f"{shapes[0]} and {shapes[other]}{member}."
    )
    if fault:
        return SampleFinding([seen, f"They differ in {fault}, which the dataset must make alike."])
    axes = _differing_axes(shapes)
    where = f"axes {' and '.join(map(str, axes))}" if len(axes) > 1 else f"axis {axes[0]}"
    # If the inputs agree, this member may be wrong, or be boxes, whose pads would pass for data.
    if path != next(iter(columns)) or any(len(x[0]) > len(shapes[0]) > 1 for x in columns.values()):
        return SampleFinding([seen, f"They differ on {where}."])
    cause = f"Cause: the samples differ in size on {where}, and the loader does not pad them."
    finding = SampleFinding([seen, cause])
    return _with_padding(finding, samples + further) if collate_fn is default_collate else finding


def _columns_of(samples: list[Any]) -> dict[str, list[Shape]]:
    """Return the shapes that each array has in the samples, by its path."""
    rows = [
        {path: tuple(x.shape) for path, x in values_of(sample).items() if getattr(x, "ndim", 0)}
        for sample in samples
    ]
    return {path: [row.get(path, shape) for row in rows] for path, shape in rows[0].items()}


def _differing_axes(shapes: list[Shape]) -> Shape:
    return tuple(axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len({*sizes}) > 1)


def _fault_between(a: Shape, b: Shape) -> str | None:
    """Name a difference between two shapes that padding would only hide."""
    if len(a) != len(b):
        return "their number of axes"
    if a == b or len(a) == 1:
        return None
    if len(a) > 2:
        axis = -1 if min(a[-1], b[-1]) <= _MOST_CHANNELS < min(a[0], b[0]) else 0
        is_channels = a[axis] != b[axis] and min(a[axis], b[axis]) <= _MOST_BANDS
        return "their channels" if is_channels else None
    if a == b[::-1]:
        return "the order of their axes"
    if a[0] == b[0] and a[1] % _FEATURE_STEP == b[1] % _FEATURE_STEP == 0:
        return "what look like their features"
    is_channels = any(n != m and max(n, m) <= _MOST_CHANNELS for n, m in zip(a, b, strict=True))
    return "their channels" if is_channels else None


def _with_padding(finding: SampleFinding, samples: list[Any]) -> SampleFinding:
    """Add how `collate` takes these samples, if it does."""
    shapes = next(iter(_columns_of(samples).values()))
    if any(_fault_between(shapes[0], shape) for shape in shapes):
        return finding
    axes = _differing_axes(shapes)
    if len(shapes[0]) == 3 and shapes[0][-1] <= _MOST_CHANNELS < shapes[0][0]:
        axes = (0, 1)  # An image with its channels last.
    dims = axes if 0 in axes and len(shapes[0]) > 1 else None
    length = len(samples[0]) if isinstance(samples[0], (tuple, list)) else None
    integers = _integer_members(samples)
    fills = {member.key: 0 for member in integers}
    try:
        collate(samples, dims=dims, fill=fills or 0)
    except (ShapeError, TypeError, ValueError):
        return finding
    return SampleFinding(finding.lines, True, dims, integers, length)


def _integer_members(samples: list[Any]) -> list[IntegerMember]:
    """Return the integer members whose sizes differ, each with its role if that is evident."""
    sample, columns = samples[0], _columns_of(samples)
    if isinstance(sample, (Tensor, numpy.ndarray)):
        return []
    pairs = enumerate(sample) if isinstance(sample, (tuple, list)) else sample.items()
    arrays = {key: torch.as_tensor(x) for key, x in pairs if len({*columns.get(str(key), ())}) > 1}
    first, members = next(iter(arrays.values()), None), []
    for key, x in arrays.items():
        if first is None or x.is_floating_point() or x.is_complex():
            continue
        role = None
        is_class_map = first.is_floating_point() and x.ndim == first.ndim - 1 >= 2
        if re.search("label|target", str(key)) or is_class_map:
            role = "label"
        elif x.dtype == torch.bool or (x.ndim == 1 and bool((x == 1).all())):
            role = "mask"
        elif x is first or re.search("ids$|tokens", str(key)):
            role = "input"
        members.append(IntegerMember(key, x.dtype, role))
    return members


def _fills_for(members: Sequence[IntegerMember], crash: Crash) -> dict[str | int, int | None]:
    """Return each member's fill, or None where the script does not show it."""
    files = {site.file for _, site in crash.users_frames()}
    source = "".join(line for file in files for line in linecache.getlines(file))
    stated = {int(index) for index in re.findall(r"ignore_index\s*=\s*(-?\d{1,9})\b", source)}
    is_known = len(stated) == 1 or "ignore_index" not in source
    ignored = next(iter(stated), -100) if is_known and not _OTHER_LOSS.search(source) else None
    # A loss over classes needs labels, so they are the one member that could be them.
    candidates = [member for member in members if member.role in ("label", None)]
    has_labels = len(candidates) == 1 and _CLASS_LOSS.search(source)
    fills: dict[str | int, int | None] = {}
    for key, dtype, role in members:
        fills[key] = 0 if role in ("input", "mask") else None
        if fills[key] is None and (role or has_labels) and ignored is not None:
            limits = torch.iinfo(torch.uint8 if dtype == torch.bool else dtype)
            fills[key] = ignored if limits.min <= ignored <= limits.max else None
    return fills
