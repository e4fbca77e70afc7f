"""Finds the first module that makes a sample's result depend on the rest of its batch.

A few samples run alone, and are compared with the padded batch. If a result differs, the two runs
are compared module by module. A difference inside may be harmless, as that of rotary positions is.
So it is copied into the run alone, and counts only if the result then changes.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from .._runtime.errors import ShapeError
from .._runtime.model_copy import has_storage
from .._runtime.trees import map_nested, map_values, nested, tensors_of, values_of
from .._runtime.trial import is_out_of_memory
from .batch_invariant import (
    Args,
    AxisMemory,
    Kwargs,
    MaskFunction,
    NamedArguments,
    PaddedBatch,
    SteadyTrial,
    call_without_cutting,
    find_batch,
    find_masks,
    gap,
    ids_in_caches,
    read_masks,
    settle_matches,
    training_batch_norm,
)
from .wrap import parameter_names

# Shares of the largest value. In float32, rounding reaches 2e-5 in a pretrained model's result.
_TOLERANCE = 1e-4
_INSIDE = 0.2  # Of that. A leak may start small, and grow from layer to layer.
_MOST_HARMLESS = 64  # Each difference that proves harmless costs one more run.
_LARGEST_PATCH = 64
_ITEM = "[sample]"  # In a path: a sample's own item in a list.


class Leak(NamedTuple):
    """Names the place where a sample's result starts to depend on its batch."""

    name: str  # Of the module. The model's own is empty.
    kind: str  # The name of its class.
    # The submodule that gets the first wrong input. It is empty if the module's output is the first
    # wrong value, and None if the leak may lie anywhere inside the module.
    before: str | None
    row: int
    output: str  # The path of the output that differs most.
    gap: float | None  # As a share of its largest value. None if it could not be measured.

    @property
    def where(self) -> str:
        """Return the module as a message names it."""
        return f"`{self.name}` ({self.kind})" if self.name else self.kind


class Comparison(NamedTuple):
    """Holds what running some samples alone has shown."""

    batch: PaddedBatch
    rows: list[int]  # The samples that ran alone.
    leak: Leak | None
    skipped: list[str]  # The outputs that have no batch axis, and were not compared.


def leaking_module(
    model: nn.Module, args: Args, kwargs: Kwargs, mask: MaskFunction | None = None
) -> str | None:
    """Name the first module that reads its padding, as in "`encoder.conv` (Conv1d)".

    It returns None if there is none, or if the samples cannot run alone.
    """
    with suppress(ShapeError):
        comparison = compare_with_rows_alone(model, args, kwargs, mask)
        if comparison is not None and comparison.leak is not None:
            return comparison.leak.where
    return None


def compare_with_rows_alone(
    fn: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
    mask: MaskFunction | None = None,
    dims: tuple[int, ...] | None = None,
    change: Callable[[nn.Module], object] | None = None,
) -> Comparison | None:
    """Compare a call of a model, or of its method, with some of its samples run alone.

    It returns None if the call has no mask, and raises a `ShapeError` if it cannot compare.
    `change` is first applied to the copy of the model that runs.
    """
    model = module_of(fn)
    arguments = NamedArguments.of(
        parameter_names(model.forward if fn is model else fn), args, kwargs
    )
    sources = find_masks(arguments, mask)
    if not sources:
        return None
    if any(x.is_meta for x in tensors_of(arguments.named).values()):
        raise ShapeError("The call's tensors are on the meta device, so they have no values.")
    masks = read_masks(sources)
    runner, padded = _first_that_runs(fn, arguments, change)
    batch = find_batch(model, arguments, masks, dims, AxisMemory(), runner.run_cut)
    batch = settle_matches(batch, AxisMemory(), model.training, runner.run_cut, {})
    if _largest_gap(padded, runner.run(arguments)) > runner.tolerance:
        padded = runner.without_randomness(arguments)
    try:
        return _compare(runner, batch, padded)
    except ShapeError:
        # In training, a batch norm raises if one sample leaves it a single value for a channel.
        if (norm := training_batch_norm(runner.model)) is None:
            raise
        runner.model.eval()
        found = _compare(runner, batch, runner.run(arguments))
        kind = type(model.get_submodule(norm)).__name__
        return found._replace(leak=found.leak or Leak(norm, kind, None, found.rows[0], "", None))


def module_of(fn: Callable[..., Any]) -> nn.Module:
    """Return `fn` if it is a module, or the module whose method it is."""
    model = fn if isinstance(fn, nn.Module) else getattr(fn, "__self__", None)
    if not isinstance(model, nn.Module):
        raise TypeError(f"Pass a torch.nn.Module or one of its methods, not {type(fn).__name__}.")
    return model


class _Runner:
    """Runs a copy of the model: in float32 on the CPU, or else as it is."""

    def __init__(
        self,
        fn: Callable[..., Any],
        is_precise: bool,
        change: Callable[[nn.Module], object] | None,
    ) -> None:
        self._trial = SteadyTrial(module_of(fn), "cpu" if is_precise else None)
        self.model, self._is_precise, self._fn = self._trial.model, is_precise, fn
        weights = [*self.model.parameters(), *self.model.buffers()]
        coarse = [x for x in weights if _is_coarse(x)]
        self.tolerance = _TOLERANCE
        if is_precise:
            for x in coarse:
                x.data = x.data.float()
        else:  # It may use TF32, which has float16's precision.
            dtypes = {torch.float16, *(x.dtype for x in coarse)}
            self.tolerance = 8 * max(torch.finfo(dtype).eps for dtype in dtypes)
        if change is not None:
            change(self.model)

    def run(self, arguments: NamedArguments) -> Any:
        """Return the copy's result."""
        function = self._trial.method(self._fn)
        if not self._is_precise:
            return self._trial.run(function, arguments)
        named = map_values(lambda _, x: x.float() if _is_coarse(x) else x, arguments.named)
        no_autocast = torch.autocast("cpu", enabled=False)
        return self._trial.run(function, arguments._replace(named=named), no_autocast)

    def run_cut(self, arguments: NamedArguments) -> Any:
        """Run samples that are already cut. A `mask=` may describe only the whole batch."""
        return call_without_cutting(self.model, self.run, arguments)

    def attempt(self, arguments: NamedArguments, is_cut: bool = False) -> Any:
        """Return the copy's result, or the error that it raises."""
        try:
            return self.run_cut(arguments) if is_cut else self.run(arguments)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return error

    def without_randomness(self, arguments: NamedArguments) -> Any:
        """Put a model that draws from NumPy or Python in eval mode, and return its result."""
        for module in self.model.modules():
            module.training = module.training and hasattr(module, "running_mean")
        first, second = self.run(arguments), self.run(arguments)
        if _largest_gap(first, second) > self.tolerance:
            raise ShapeError("The model gives another result each time, even in eval mode.")
        return first


def _first_that_runs(
    fn: Callable[..., Any], arguments: NamedArguments, change: Callable[[nn.Module], object] | None
) -> tuple[_Runner, Any]:
    """Return the most precise runner that the model accepts, and its result for the batch."""
    for is_precise in True, False:
        runner = _Runner(fn, is_precise, change)
        if not isinstance(result := runner.attempt(arguments), Exception):
            return runner, result
    if isinstance(result, ShapeError):
        raise result
    raise ShapeError(f"A copy of the model raises {type(result).__name__}: {result}") from result


def _compare(runner: _Runner, batch: PaddedBatch, padded: Any) -> Comparison:
    """Compare the results, and look inside the model only if they differ."""
    gaps: dict[tuple[int, str], float] = {}
    skipped: dict[str, None] = {}
    rows, failure = [], None
    for row in _rows_to_try(batch):
        if isinstance(alone := runner.attempt(batch.select([row]), is_cut=True), Exception):
            failure = f"Sample {row} alone raises {type(alone).__name__}: {alone}"
            continue
        rows.append(row)
        for path, found in _output_gaps(batch, row, alone, padded).items():
            if found is None:
                skipped[path] = None
            else:
                gaps[row, path] = found
    if not rows or (failure and all(batch.boxes[row] == batch.whole for row in rows)):
        raise ShapeError(failure or "Every sample is empty.")
    if not gaps and batch.count > 1:  # A loss can be compared for one sample with its padding.
        single = batch.with_only(rows[0])
        if not isinstance(result := runner.attempt(single.arguments), Exception):
            leak = _compare(runner, single, result).leak
            return Comparison(batch, rows[:1], leak and leak._replace(row=rows[0]), [])
    if not gaps:
        raise ShapeError("The model returns no tensor with a batch axis.")
    (row, path), largest = max(gaps.items(), key=lambda item: item[1])
    if largest <= runner.tolerance:
        return Comparison(batch, rows, None, list(skipped))
    # A stride may read the padding of an odd length only, so each row may show another module.
    leaky = dict.fromkeys(row for (row, _), found in gaps.items() if found > runner.tolerance)
    places = [_first_harmful_difference(runner, batch, row) for row in leaky]
    _, name, before = min(places, key=lambda place: place[0])
    kind = type(runner.model.get_submodule(name)).__name__
    return Comparison(batch, rows, Leak(name, kind, before, row, path, largest), [*skipped])


def _rows_to_try(batch: PaddedBatch) -> list[int]:
    """Return the smallest samples of odd and even length, each axis's shortest, and the largest."""
    rows = [row for row in batch.by_size() if min(batch.lengths(row))]
    by_parity: dict[tuple[int, ...], int] = {}
    for row in rows:
        by_parity.setdefault(tuple(n % 2 for n in batch.lengths(row)), row)
    largest = sorted(rows, key=lambda row: sum(batch.lengths(row)))[-1:]
    axes = zip(*map(batch.lengths, rows), strict=True)
    shortest = [rows[lengths.index(min(lengths))] for lengths in axes]
    return list(dict.fromkeys([*list(by_parity.values())[:4], *shortest, *largest]))


def _output_gaps(batch: PaddedBatch, row: int, alone: Any, padded: Any) -> dict[str, float | None]:
    """Return how far each output is from the sample's own, or None if it has no batch axis."""
    lists = zip(nested(list, alone), nested(list, padded), strict=False)
    are_samples = [(len(ours), len(theirs)) == (1, batch.count) for ours, theirs in lists]

    def outputs(result: Any, index: int) -> dict[str, Tensor]:
        flags = iter(are_samples)

        def own(items: list[Any]) -> Any:
            return {_ITEM: _as_array(items[index])} if next(flags, False) else items

        return _tensors(map_nested(own, list, result))

    gaps: dict[str, float | None] = {}
    theirs = outputs(padded, row)
    for path, x in outputs(alone, 0).items():
        if path in theirs:
            find = _crops if _ITEM in path else _parts
            parts = [*find(batch, row, x, theirs[path], True)]
            found = min((float(gap(x, part)) for part in parts), default=None)
            if found is not None or x.ndim or x.is_floating_point():  # Else it is a setting.
                gaps[path.replace(_ITEM, "").strip(".")] = found
    return gaps


class _Event(NamedTuple):
    """Marks the start or the end of one call of a module."""

    name: str
    count_before: int  # Of that module's earlier calls.
    is_end: bool


class _FirstDifference(BaseException):
    """Stops the padded run. It is no `Exception`, so that the model cannot catch it."""

    def __init__(self, event: _Event, caller: str, values: dict[str, Tensor]) -> None:
        self.event, self.caller, self.values = event, caller, values


def _first_harmful_difference(
    runner: _Runner, batch: PaddedBatch, row: int
) -> tuple[int, str, str | None]:
    """Return the step at which a sample's leak starts, the module, and `Leak.before`."""
    arguments, tolerance = batch.select([row]), _INSIDE * runner.tolerance
    log: dict[_Event, dict[str, Tensor]] = {}
    copied: dict[_Event, dict[str, Tensor]] = {}  # From the padded run into the run alone.

    def record(event: _Event, caller: str, tree: Any) -> Any:
        if event in copied:
            tree = map_values(lambda p, x: copied[event].get(p, x), tree)
        log[event] = {path: x.clone() for path, x in _activations(tree).items()}
        return tree

    def compare(event: _Event, caller: str, tree: Any) -> Any:
        theirs, values = _activations(tree), {}
        for path, x in log.get(event, {}).items() if event not in copied else ():
            parts = _parts(batch, row, x, theirs[path], False) if path in theirs else ()
            if (nearest := _nearest_if_all_differ(x, parts, tolerance)) is not None:
                values[path] = nearest.clone()
        if values:
            raise _FirstDifference(event, caller, values)
        return tree

    expected = _run_watched(runner, arguments, record)
    for _ in range(0 if isinstance(expected, Exception) else _MOST_HARMLESS):
        try:
            has_failed = isinstance(_run_watched(runner, batch.arguments, compare), Exception)
            return len(log), "", None if has_failed else ""
        except _FirstDifference as stop:
            event, caller, copied[stop.event] = stop.event, stop.caller, stop.values
        step = list(log).index(event)
        result = _run_watched(runner, arguments, record)
        if isinstance(result, Exception) or _largest_gap(expected, result) > tolerance:
            return (step, event.name, "") if event.is_end else (step, caller, event.name)
    return len(log), "", None


def _run_watched(
    runner: _Runner, arguments: NamedArguments, watch: Callable[[_Event, str, Any], Any]
) -> Any:
    """Run the copy. `watch` gets what enters and leaves each submodule, and may replace it."""
    counts: collections.Counter[str] = collections.Counter()
    stack: list[_Event] = [_Event("", 0, False)]

    def start(name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        stack.append(_Event(name, counts[name], False))
        counts[name] += 1
        return watch(stack[-1], stack[-2].name, (args, kwargs))

    def end(module: nn.Module, args: Any, result: Any) -> Any:
        return watch(stack.pop()._replace(is_end=True), stack[-1].name, result)

    with ExitStack() as hooks:
        for name, module in runner.model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                hook = functools.partial(start, name)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(end))
        return runner.attempt(arguments)


def _nearest_if_all_differ(x: Tensor, parts: Iterable[Tensor], tolerance: float) -> Tensor | None:
    nearest, least = None, math.inf
    for part in parts:
        if (found := float(gap(x, part))) <= tolerance:
            return None
        if found < least:
            nearest, least = part, found
    return nearest


def _parts(batch: PaddedBatch, row: int, x: Tensor, y: Tensor, is_result: bool) -> Iterator[Tensor]:
    """Yield each part of the batch's `y` that may stand for the sample's own `x`."""
    # Inside a model, the samples may be sorted by length.
    rows = [row] if is_result else list(dict.fromkeys([row, *range(batch.count)]))
    views = []  # Each has the batch first.
    for axis, size in enumerate(y.shape):
        if x.ndim == y.ndim - 1 and size == batch.count:
            views.append(y.movedim(axis, 0))
        elif x.ndim == y.ndim and size and size % batch.count == 0:
            # The batch may share its axis with the heads, or with the time.
            each, own = size // batch.count, x.shape[axis]
            if each == own or (each, own) in zip(batch.widths, batch.lengths(row), strict=True):
                views.append(y.unflatten(axis, (batch.count, each)).movedim(axis, 0))
                if each > 1:
                    views.append(y.unflatten(axis, (each, batch.count)).movedim(axis + 1, 0))
    for index, view in itertools.product(rows, views):
        yield from _crops(batch, row, x, view[index], is_result)
    # A table of positions has no batch axis. Nor need anything have one in a batch of one.
    sizes = [*zip(batch.widths, batch.lengths(row), strict=True)]
    is_table = all(a == b or (a, b) in sizes for a, b in zip(y.shape, x.shape, strict=False))
    if batch.count == 1 or (is_table and not is_result):
        yield from _crops(batch, row, x, y, is_result)


def _crops(batch: PaddedBatch, row: int, x: Tensor, y: Tensor, is_result: bool) -> Iterator[Tensor]:
    """Yield each crop of one padded sample `y` that may hold the real positions, as `x` does."""
    if x.ndim != y.ndim or any(own > size for own, size in zip(x.shape, y.shape, strict=True)):
        return
    choices = [
        _positions(batch, row, own, size, is_result)
        for own, size in zip(x.shape, y.shape, strict=True)
    ]
    for chosen in itertools.product(*choices):
        crop = y
        for axis, positions in enumerate(chosen):
            crop = crop[(*[slice(None)] * axis, positions)]
        yield crop


def _positions(
    batch: PaddedBatch, row: int, own: int, size: int, is_result: bool
) -> list[slice | list[int]]:
    """Return where `own` real positions may lie on an axis of `size`."""
    spare, spans = size - own, [*zip(batch.widths, batch.boxes[row], strict=True)]
    starts = {span.start for width, span in spans if (width, span.length) == (size, own)}
    if starts or not spare:
        return [slice(start, start + own) for start in starts or {0}]
    starts = {spare if span.start else 0 for _, span in spans}
    if not is_result:  # Relative positions lie around the middle.
        starts |= {0, spare // 2, spare}
    with_prefix = [  # A class token stays in front of the padding.
        [*range(own - span.length), *range(size - span.length, size)]
        for width, span in spans
        if span.start and spare == width - span.length and own > span.length
    ]
    return [
        *(slice(start, start + own) for start in sorted(starts)),
        *with_prefix,
        *_flat_grids(batch, row, own, size),
    ]


def _flat_grids(batch: PaddedBatch, row: int, own: int, size: int) -> Iterator[list[int]]:
    """Yield where an image's real patches lie in a flattened grid, after any class tokens."""
    strides = range(1, _LARGEST_PATCH + 1) if len(batch.widths) > 1 else ()
    for stride, rounded in itertools.product(strides, (math.floor, math.ceil)):
        whole, real = ([rounded(n / stride) for n in x] for x in (batch.widths, batch.lengths(row)))
        prefix = size - math.prod(whole)
        if 0 <= prefix == own - math.prod(real):
            grid = numpy.arange(prefix, size).reshape(whole)
            yield [*range(prefix), *grid[tuple(map(slice, real))].flatten().tolist()]


def _activations(tree: Any) -> dict[str, Tensor]:
    """Return the floating tensors. Masks and indices may differ without harm."""
    return {path: x for path, x in _tensors(tree).items() if x.is_floating_point() and x.ndim}


def _tensors(tree: Any) -> dict[str, Tensor]:
    """Return the tensors, arrays and numbers of a tree, as tensors, apart from those in caches."""
    cached = ids_in_caches(tree)  # Rotary keys hold positions that no result shows.
    return {
        path: torch.as_tensor(x).detach()
        for path, x in values_of(tree).items()
        if has_storage(x) or (not isinstance(x, Tensor) and numpy.asarray(x).dtype.kind in "biuf")
        if id(x) not in cached
    }


def _as_array(item: Any) -> Any:
    """Return a list of numbers, such as a CRF's tags, as one array."""
    is_flat = isinstance(item, list) and all(isinstance(x, (int, float)) for x in item)
    return numpy.array(item) if is_flat else item


def _largest_gap(first: Any, second: Any) -> float:
    """Return how far two results of one call are apart."""
    expected, found = _tensors(first), _tensors(second)
    gaps = (float(gap(x, found[path])) if path in found else 1.0 for path, x in expected.items())
    return max(gaps, default=0.0)


def _is_coarse(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16)
