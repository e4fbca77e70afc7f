"""Confirms with values what `flow.py` suspects: that a pad and a crop would give a wrong result.

The trials get noise in the input's range, since a smooth or a constant input hides a fault.
"""

import bisect
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._align.size_rule import SizeRule, matching_axes
from .arguments import Arguments, Sizes
from .flow import Cause, Suspicion, ValueFlow
from .outputs import scales_of
from .probe import Prober

# A check runs at four multiples or more, so that most of an output lies far from its edge.
_LEAST_STEPS, _LEAST_SIZE = 4, 32
# Changes are shares of an output's spread. One that is moved by a slice changes by about 1.4.
_ROUNDING, _HALF_PRECISION_ROUNDING, _SURELY_MOVED = 1e-3, 0.1, 0.3
# Norms and attention move all values with the padding, so a change must be this much larger.
_MARGIN = 4


class Fault(NamedTuple):
    """Records one confirmed reason why padding would give a wrong result."""

    cause: Cause
    path: str  # Of the output, or the name of the state.
    places: tuple[int, ...]  # Of the input's axes whose padding does the harm.
    argument: str | None = None


class _NoVerdict(Exception):
    """Values cannot tell yet: the model is on meta, or its last layer is still zero."""


def find_faults(prober: Prober, rule: SizeRule, valid: Sizes) -> tuple[Fault, ...] | None:
    """Return what padding would spoil in this call, which runs at `valid`, or None if unclear."""
    groups = rule._groups(len(valid))
    try:
        for small, large in _size_pairs(rule, valid):
            if (flow := prober.flow_at(small, large)) is None:
                continue
            faults = [*_state(prober, flow, small), *_transposed(prober, rule, flow, small)]
            faults += [*_permuted(prober, rule, flow, small), *_dropped(prober, rule, flow, small)]
            if any(_moved(prober, flow, small, large, ())):
                for group in groups:  # A flip of the columns does not mind padded rows.
                    wider = tuple(large[i] if i in group else n for i, n in enumerate(small))
                    if own := prober.flow_at(small, wider):
                        faults += _moved(prober, own, small, wider, group)
            return tuple(faults)
        # A state that is left from an earlier call holds the model to that call's size.
        flow = prober.flow_at(valid)
        return () if flow is None else tuple(_state(prober, flow, valid))
    except _NoVerdict:
        return None


def uses_all_input(prober: Prober, sizes: Sizes, places: Collection[int]) -> bool:
    """Return True if the model runs at these sizes, and reads the last slice at each place."""
    flow = prober.flow_at(sizes)
    if flow is None or not flow.may_drop_end:
        return flow is not None
    reader = _SliceProbe(prober, sizes)
    return all(reader.reads(place, sizes[place] - 1, sizes[place]) for place in places)


def dropped_frames(prober: Prober, sizes: Sizes, place: int, multiple: int) -> int:
    """Return how many frames a causal encoder ignores at the end of an axis of this size."""
    size = sizes[place]
    if multiple == 1 or size % multiple == 1 or not prober.has_values:
        return 0
    if (flow := prober.flow_at(sizes)) is None or not flow.may_drop_end:
        return 0
    if size <= multiple:
        size += multiple
    reader = _SliceProbe(prober, (*sizes[:place], size, *sizes[place + 1 :]))
    if reader.reads(place, size - 1, size):
        return 0
    if not reader.reads(place, size - multiple - 1, size - multiple):  # It only subsamples.
        return 0
    counts = range(1, multiple + 1)
    unread = bisect.bisect_left(counts, True, key=lambda n: reader.reads(place, size - n, size))
    # Any window without padding leaves a rest of an image or a sound unread, and means to.
    is_causal = unread > 1 and (size - unread) % multiple == 1
    is_video = len(sizes) == 3 and place == 0
    return unread if unread < multiple and (is_causal or is_video) else 0


class _SliceProbe:
    """Tells which slices of its input a model reads."""

    def __init__(self, prober: Prober, sizes: Sizes) -> None:
        self._prober = prober
        self._call = _noisy(prober, sizes, seed=0) if prober.has_values else prober.call
        self._outputs = prober.values_after([self._call])

    def changed(self, place: int, start: int, stop: int, by: float = 0) -> dict[str, Tensor]:
        """Return each output's change with other noise in these slices, raised `by` its range."""
        if self._outputs is None:
            return {}
        x = self._call.input()
        new, axis = x.clone(), self._prober.axes[place]
        part = new.narrow(axis, start, stop - start)
        part.copy_(_noise(x, part.shape, seed=1))
        if x.is_floating_point():
            part += by * (x.max() - x.min())
        outputs = self._prober.values_after([self._call.with_input(new)]) or {}
        return {
            path: (_numbers(y) - _numbers(self._outputs[path])).abs()
            if path in self._outputs and y.shape == self._outputs[path].shape
            else torch.ones(())
            for path, y in outputs.items()
        }

    def reads(self, place: int, start: int, stop: int) -> bool:
        # A maximum notices only a larger value.
        return any(change.any() for change in self.changed(place, start, stop, by=4).values())


def _size_pairs(rule: SizeRule, valid: Sizes) -> Iterator[tuple[Sizes, Sizes]]:
    """Yield valid sizes and larger ones. A table of positions may rule out the first pairs."""
    steps = [0 if i in rule._fixed else each[0] for i, each in enumerate(rule._classes(len(valid)))]

    def next_valid(sizes: Sequence[int]) -> Sizes:
        return rule.next([n if step else v for n, step, v in zip(sizes, steps, valid, strict=True)])

    if any(steps):
        side = _LEAST_SIZE if len(steps) < 3 else _LEAST_SIZE // 2
        least = next_valid([max(_LEAST_STEPS * step, side) for step in steps])
        small = next_valid([n + i * steps[i] for i, n in enumerate(least)])  # Not a square.
        yield small, next_valid([n + n // 2 for n in small])
        yield valid, next_valid([n + 1 for n in valid])
        below = next_valid([max(n - step, 1) for n, step in zip(valid, steps, strict=True)])
        if below != valid:
            yield below, valid


def _moved(
    prober: Prober, flow: ValueFlow, small: Sizes, large: Sizes, places: tuple[int, ...]
) -> Iterator[Fault]:
    """Yield a fault for each suspect output whose values move when the input goes on for longer."""
    grown = prober.shapes_at(large) or {}
    suspects = {p: marks for p, marks in flow.suspects.items() if grown.get(p) != flow.shapes[p]}
    if not suspects:
        return
    named = {mark.detail for marks in suspects.values() for mark in marks if _is_argument(mark)}
    long = _noisy(prober, large, seed=0, others=named)
    short = prober.call_at(small, long)
    for in_eval in False, True:
        first, again = (prober.values_after([short], in_eval=in_eval, draws=n) for n in (0, 99))
        if not prober.module.training or _is_same(first, again):
            break
    spliced = _noisy(prober, large, seed=1).input().clone()
    spliced[tuple(map(slice, short.input().shape))] = short.input()
    other_end = long.with_input(spliced)  # It starts as `long` does.
    longer, control = (prober.values_after([x], in_eval=in_eval) for x in (long, other_end))
    if first is None or again is None or longer is None or control is None:
        return

    def is_confirmed(path: str, mark: Suspicion, runs: Sequence[Tensor]) -> bool:
        if mark.cause is not Cause.RESIZED:
            return _has_moved(mark.cause, *runs)
        # That it is stretched is sure, so it only has to matter.
        x = short.tensors()[mark.detail]
        call = short.with_tensors({mark.detail: _noise(x, x.shape, seed=1)})
        other = prober.values_after([call], in_eval=in_eval) or {}
        return path in other and not _is_same({path: runs[0]}, {path: other[path]})

    for path, marks in suspects.items():
        runs = [each[path] for each in (first, again, longer, control) if path in each]
        if len(runs) < 4 or len({y.dim() for y in runs}) > 1:
            continue
        if mark := next((x for x in marks if is_confirmed(path, x, runs)), None):
            yield Fault(mark.cause, path, places, mark.detail if _is_argument(mark) else None)


def _has_moved(cause: Cause, *runs: Tensor) -> bool:
    """Compare an output with its runs on other draws, on a longer input, and on another end."""
    grown = [axis for axis in range(runs[0].dim()) if runs[0].shape[axis] != runs[2].shape[axis]]
    # Two faults show only past the middle. The others are judged far from the edge.
    parts = 1 if cause in (Cause.CONCAT, Cause.FRACTIONS) else 2
    kept = [min(lengths) for lengths in zip(*(y.shape for y in runs), strict=True)]
    start = tuple(slice(-(-n // parts) if axis in grown else n) for axis, n in enumerate(kept))
    first, again, longer, _ = values = [_numbers(y[start]) for y in runs]
    if not grown or not first.numel():
        return False
    if cause is Cause.INDICES:
        changed, by_chance = ((first != y).double().mean() for y in (longer, again))
        return bool(changed > _SURELY_MOVED + by_chance)
    if all((y == y.amax(grown, keepdim=True)).all() for y in values):
        raise _NoVerdict
    is_half = runs[0].is_floating_point() and runs[0].element_size() < 4
    rounding = _HALF_PRECISION_ROUNDING if is_half else _ROUNDING

    def differs(first: Tensor, again: Tensor, longer: Tensor, control: Tensor) -> bool:
        spread = max((y - y.mean(grown, keepdim=True)).norm() for y in (first, longer))
        least = max(rounding * spread, _ROUNDING**2 * first.norm(), 2 * (first - again).norm())
        mixing = min(_MARGIN * (longer - control).norm(), _SURELY_MOVED * spread)
        return bool((first - longer).norm() > max(least, mixing))

    # A norm mostly shifts and scales each channel, and that can hide a faint grid.
    centred = [y - y.mean(grown, keepdim=True) for y in values]
    scaled = [
        y / y.square().sum(grown, keepdim=True).sqrt().clamp(min=_ROUNDING**2) for y in centred
    ]
    return differs(*values) or (cause is Cause.GRID and differs(*scaled))


def _state(prober: Prober, flow: ValueFlow, sizes: Sizes) -> Iterator[Fault]:
    """Yield a fault if the model keeps values of a call, and its next call reads them."""
    if flow.state is None:
        return
    if flow.shapes:  # With no output, what it stores is its result.
        before, call = _noisy(prober, sizes, seed=1), _noisy(prober, sizes, seed=0)
        alone = prober.values_after([call])
        if alone is None or not _is_same(alone, prober.values_after([call])):
            return
        if _is_same(alone, prober.values_after([before, call])):
            return
    yield Fault(Cause.STATE, flow.state, tuple(range(len(sizes))))


def _dropped(prober: Prober, rule: SizeRule, flow: ValueFlow, sizes: Sizes) -> Iterator[Fault]:
    """Yield a fault for each axis on which the rule's own sizes lose their last frames."""
    scales = scales_of(rule, len(sizes))
    for place, (multiple, _, _) in enumerate(rule._classes(len(sizes))):
        is_reduced = scales[place].times < scales[place].over
        if flow.may_drop_end and is_reduced and dropped_frames(prober, sizes, place, multiple):
            yield Fault(Cause.DROPPED, "", (place,))


def _transposed(prober: Prober, rule: SizeRule, flow: ValueFlow, sizes: Sizes) -> Iterator[Fault]:
    """Yield a fault for each square output whose columns follow the input's rows."""
    if len(rule._tied) != 2 or not prober.has_values:
        return
    size = sizes[rule._tied[0]]
    other = prober.shapes_at(rule.next([n + (i in rule._tied) for i, n in enumerate(sizes)])) or {}
    grown = {
        path: [axis for axis, n in enumerate(other.get(path) or ()) if shape[axis:][:1] != (n,)]
        for path, shape in flow.shapes.items()
    }
    if not any(len(axes) == 2 for axes in grown.values()):
        return
    changes = _SliceProbe(prober, sizes).changed(rule._tied[0], size - size // 4, size)
    for path, change in changes.items():
        if len(axes := grown.get(path, [])) == 2 and change.shape == flow.shapes[path]:
            rows, columns = (
                change.chunk(2, a)[-1].chunk(2, b)[0].mean() for a, b in (axes, axes[::-1])
            )
            if columns > _MARGIN * rows:
                yield Fault(Cause.TRANSPOSED, path, rule._tied)


def _permuted(prober: Prober, rule: SizeRule, flow: ValueFlow, sizes: Sizes) -> Iterator[Fault]:
    """Yield a fault for each output with a written rule's sizes in another order.

    An input that is padded to a square would hide that. A probed rule knows each output's axes.
    """
    if type(rule) is not SizeRule:
        return
    scales = scales_of(rule, len(sizes))
    stated = [scale.at(size) for scale, size in zip(scales, sizes, strict=True)]
    for path, shape in flow.shapes.items():
        axes = matching_axes(prober.axes, prober.call.input().dim(), len(shape)) or ()
        found = [shape[axis] for axis in axes]
        if found != stated and sorted(found) == sorted(stated):
            yield Fault(Cause.TRANSPOSED, path, tuple(range(len(sizes))))


def _is_argument(mark: Suspicion) -> bool:
    return mark.cause in (Cause.RESIZED, Cause.FRACTIONS)


def _is_same(a: dict[str, Tensor] | None, b: dict[str, Tensor] | None) -> bool:
    if a is None or b is None or a.keys() != b.keys():
        return False
    pairs = [(_numbers(a[path]), _numbers(b[path])) for path in a]
    return all(x.shape == y.shape and (x - y).norm() <= 1e-5 * x.norm() for x, y in pairs)


def _numbers(y: Tensor) -> Tensor:
    """Return finite real numbers that stand for `y`."""
    y = y.to_dense()
    return (y.real + y.imag if y.is_complex() else y).double().nan_to_num(0, 0, 0)


def _noise(x: Tensor, shape: Sequence[int], seed: int) -> Tensor:
    """Return noise of this shape, with values that `x` might have."""
    generator = torch.Generator().manual_seed(seed)
    if not x.is_floating_point():
        places = torch.randint(x.numel(), tuple(shape), generator=generator, device="cpu")
        return x.detach().flatten()[places.to(x.device)]
    low, high = (float(n) for n in x.detach().float().nan_to_num(0, 0, 0).aminmax())
    low = low / 2 if low > 0 else low
    high = low + 1 if math.isclose(low, high) else high
    noise = torch.rand(tuple(shape), generator=generator, device="cpu")
    return (low + (high - low) * noise).to(x.device, x.dtype)


def _noisy(prober: Prober, sizes: Sizes, seed: int, others: Collection[str] = ()) -> Arguments:
    """Return the call at these sizes, with noise as its input and in these other arguments."""
    if not prober.has_values:
        raise _NoVerdict
    call = prober.call_at(sizes, prober.call)
    tensors = call.tensors()
    paths = [next(iter(tensors)), *(path for path in others if tensors[path].numel())]
    return call.with_tensors({p: _noise(tensors[p], tensors[p].shape, seed) for p in paths})
