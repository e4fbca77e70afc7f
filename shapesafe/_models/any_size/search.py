"""Finds the valid sizes round an example, in few probes."""

import bisect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .growth import Group, Growth, Slopes
from .probes import Prober, Shapes, Sizes
from .value_checks import dropped_frames


class Found(NamedTuple):
    growth: Growth
    multiples: dict[Group, int]  # An axis that is in no group has a fixed size.
    minimum: Sizes
    minimum_alone: Sizes  # Of each axis, while another is larger.
    only_rounds: bool


def search(prober: Prober, sizes: Sizes, shapes: Shapes, stride: int) -> Found:
    """`stride` is a guess at the multiple."""
    growth, multiples = _steps(prober, sizes, shapes, stride)
    exact = _exact_sizes(growth, multiples)
    if exact is not None:
        growth, multiples = _steps(prober, *exact, stride)
    whole = _sizes_that_drop_nothing(growth, multiples)
    if whole is not None:
        growth, multiples = _steps(prober, *whole, stride)
    coarse = {group: 1 for group, multiple in multiples.items() if multiple > 1}
    only_rounds = bool(coarse) and prober.shapes_at(growth.moved(coarse)) is not None
    return Found(growth, multiples, *_minimum(growth, multiples), only_rounds)


def _steps(
    prober: Prober, sizes: Sizes, shapes: Shapes, stride: int
) -> tuple[Growth, dict[Group, int]]:
    """Finds a long step that works on each axis, and then shortens it."""
    growth, long = Growth(prober, sizes, shapes), {}
    while stride > 2 * max(sizes):
        stride //= next(_primes(stride))

    def explore(group: Group) -> None:
        if found := _long_step(growth, group, stride):
            long[group], growth.slopes[group] = found

    for place in range(len(sizes)):
        explore((place,))
    stuck = [place for place in range(len(sizes)) if (place,) not in long]
    tied = tuple(place for place in stuck if sizes[place] == sizes[stuck[-1]])
    if len(tied) > 1:
        explore(tied)
    steps = _shortened(growth, long, stride)
    # Each axis a different distance out, so that no probe above is repeated.
    far = {
        g: long[g] + step if i % 2 else 2 * long[g] - step
        for i, (g, step) in enumerate(steps.items())
    }
    if not growth.holds(far):
        steps = {g: step if growth.holds({g: far[g]}) else long[g] for g, step in steps.items()}
    return growth, {group: abs(step) for group, step in steps.items()}


def _long_step(growth: Growth, group: Group, stride: int) -> tuple[int, Slopes] | None:
    """Only a long step shows the scale of an output that is rounded."""
    size = growth.sizes[group[0]]
    power = min(max(1 << size.bit_length() >> 2, 32), 256)
    found: dict[int, Slopes] = {}

    def guesses() -> Iterator[int]:
        # The size itself is a multiple of any window that the strides do not show.
        yield from (math.lcm(stride, power), size, max(size - 1, 1))
        # A scale of 77/12345 suggests a hop of 160. A model that pads itself has a rounder window.
        hops = [1 / x for slopes in found.values() for x in slopes.values() if x and x < 1 / 2]
        yield from (math.lcm(stride, round(hop) + d) for hop in hops[-1:] for d in (0, -1, 1))
        yield from (math.lcm(stride, power * n) for n in (2, 4) if found and growth.prober.is_cheap)

    tried = set()
    for step in guesses():
        if step not in tried and (slopes := growth.measure(group, step)) is not None:
            if (
                _oddness(slopes) == (0, 0)
                and _confirmed(growth, group, stride, step, slopes) == slopes
            ):
                return step, slopes
            found[step] = slopes
        tried.add(step)
    if found:
        confirmed = [
            (step, _confirmed(growth, group, stride, step, x)) for step, x in found.items()
        ]
        return min(confirmed, key=lambda each: _oddness(each[1]))
    # A table of positions may end near the example.
    smaller = [-size // parts for parts in (3, 4, 5, 7) if size % parts == 0]
    for step in dict.fromkeys([3 * stride, 2 * stride, stride, -stride, *smaller]):
        if (slopes := growth.measure(group, step)) is not None:
            return step, slopes
    return None


def _confirmed(growth: Growth, group: Group, stride: int, step: int, slopes: Slopes) -> Slopes:
    """A scale like 32/25, or one that no stride explains, may hold for two steps by chance."""
    odd = [
        key
        for key, x in slopes.items()
        if x and (min(x.numerator, x.denominator) > 4 or x.denominator > 4 * stride)
    ]
    far = growth.measure(group, step * (37 if growth.prober.is_cheap else 3)) if odd else None
    return slopes | {key: None for key in odd if far is not None and far[key] != slopes[key]}


def _oddness(slopes: Slopes) -> tuple[int, int]:
    """A step that is no multiple of the true one gives crooked growth, or a scale like 21/64."""
    straight = [slope for slope in slopes.values() if slope is not None]
    return len(slopes) - len(straight), sum(min(s.numerator, s.denominator) > 1 for s in straight)


def _shortened(growth: Growth, long: dict[Group, int], stride: int) -> dict[Group, int]:
    steps = dict(long)

    def shorten(shorter: dict[Group, int]) -> None:
        """All at once if that works, which it mostly does."""
        shorter = {g: step for g, step in shorter.items() if _followers_allow(growth, g, step)}
        for trial in [shorter] + [{g: step} for g, step in shorter.items()] * (len(shorter) > 1):
            if (
                trial
                and growth.holds(trial)
                and growth.holds({g: long[g] - s for g, s in trial.items()})
            ):
                steps.update(trial)
                if trial is shorter:
                    return

    shorten({g: stride for g, step in steps.items() if step > stride and step % stride == 0})
    for prime in sorted({prime for step in steps.values() for prime in _primes(abs(step))}):
        groups = list(steps)
        while groups := [group for group in groups if steps[group] % prime == 0]:
            before = dict(steps)
            shorten({group: steps[group] // prime for group in groups})
            groups = [group for group in groups if steps[group] != before[group]]
    return steps


def _followers_allow(growth: Growth, group: Group, step: int) -> bool:
    scales = [each.scales[place] for each in growth.prober.followers.values() for place in group]
    return all(step * scale.times % scale.over == 0 for scale in scales)


def _primes(number: int) -> Iterator[int]:
    prime = 2
    while number > 1:
        if prime * prime > number:
            prime = number
        if number % prime:
            prime += 1
        else:
            yield prime
            number //= prime


def _exact_sizes(growth: Growth, multiples: dict[Group, int]) -> tuple[Sizes, Shapes] | None:
    """Sizes at which the outputs have no offset, if they are only rounded at the example."""
    axes = {g: _axes_of(growth, g) for g, multiple in multiples.items() if multiple > 1}

    def is_exact(group: Group, step: int, slopes: Slopes) -> bool:
        sizes = growth.moved({group: step})
        shapes = growth.prober.shapes_at(sizes) or {}
        return all(
            (shapes.get(path) or ())[axis : axis + 1] == ((slope or 0) * sizes[group[0]],)
            for (path, axis), slope in slopes.items()
        )

    off = [group for group in axes if not is_exact(group, 0, axes[group])]
    # A causal video encoder means 4k+1 frames, though by its shapes it might be rounding.
    if len(growth.sizes) == 3 and off == [(0,)] and growth.sizes[0] % multiples[0,] == 1:
        return None
    steps = {}
    for group in off:
        nearest = [(rest - growth.sizes[group[0]]) % multiples[group] for rest in (0, 1)]
        largest = dict([max(axes[group].items(), key=lambda pair: pair[1])])
        # An output may have a true offset, so the largest one alone is the second choice.
        trials = [(step, axes[group]) for step in nearest] + [(s, largest) for s in (0, *nearest)]
        if step := next((step for step, slopes in trials if is_exact(group, step, slopes)), 0):
            steps[group] = step
    shapes = growth.prober.shapes_at(growth.moved(steps)) if steps else None
    return None if shapes is None else (growth.moved(steps), shapes)


def _sizes_that_drop_nothing(
    growth: Growth, multiples: dict[Group, int]
) -> tuple[Sizes, Shapes] | None:
    """Return the true sizes of a causal encoder, which takes 8 frames by dropping the last 3."""
    steps: dict[Group, int] = {}
    for group, multiple in multiples.items():
        is_reduced = 0 < max(_axes_of(growth, group).values(), default=0) < 1
        if len(group) == 1 and is_reduced:
            dropped = dropped_frames(growth.prober, growth.sizes, group[0], multiple)
            if dropped:
                steps[group] = multiple - dropped
    shapes = growth.prober.shapes_at(growth.moved(steps)) if steps else None
    return None if shapes is None else (growth.moved(steps), shapes)


def _axes_of(growth: Growth, group: Group) -> dict[tuple[str, int], Any]:
    """The slopes of the outputs' axes that grow with this group: with it alone, if any do."""
    straight = {key: slope for key, slope in growth.slopes[group].items() if slope}
    others = [slopes for other, slopes in growth.slopes.items() if other != group]
    return {k: v for k, v in straight.items() if all(s[k] == 0 for s in others)} or straight


def _minimum(growth: Growth, multiples: dict[Group, int]) -> tuple[Sizes, Sizes]:
    steps = {g: -((growth.sizes[g[0]] - 1) // m * m) for g, m in multiples.items()}
    alone = steps
    if not growth.holds(steps):
        for group, multiple in multiples.items():
            below = range(steps[group], 0, multiple)
            first = bisect.bisect_left(below, True, key=lambda n, g=group: growth.holds({g: n}))  # type: ignore[misc]
            steps[group] += first * multiple
        # Instance norm takes one row or one column, but not one pixel.
        while any(steps.values()) and not growth.holds(steps):
            steps = {group: min(step + multiples[group], 0) for group, step in steps.items()}
    return growth.moved(steps), growth.moved(alone)
