"""Finds a model's valid sizes and the scale of each output, in few probes round an example."""

import bisect
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from ..._align.size_rule import Scale, SizeRule, in_words
from .arguments import CallKind, Sizes, follow_hint, has_sizes_of
from .outputs import Output, OutputAxis, Outputs, Shapes
from .probe import Prober
from .trace import StrideTrace
from .value_checks import Fault, dropped_frames

Group = tuple[int, ...]  # Places among the input's axes, which change together.
Steps = dict[Group, int]  # A distance for each group. An axis in no group has a fixed size.
# By an output's path and axis. None where it does not grow in proportion.
Slopes = dict[tuple[str, int], Fraction | None]


class ProbedRule(SizeRule):
    """Extends a rule with what probing found: each output, and the arguments that follow.

    `scale` and `offset` are those of the first output that has every axis.
    """

    # Older pickles lack these.
    _methods: tuple[str, ...] = ()  # The other methods that got the input.
    _runs_on_meta = True
    _is_dense = True  # Whether an output may be a map. A classifier has none.
    _faults: Mapping[tuple[CallKind, bool], tuple[Fault, ...]] = {}

    def __init__(self, prober: Prober, sizes: Sizes, trace: StrideTrace) -> None:
        growth, multiples = _search(prober, sizes, trace.stride)
        coarse = {group: 1 for group, multiple in multiples.items() if multiple > 1}
        self._only_rounds = bool(coarse) and prober.shapes_at(growth.moved(coarse)) is not None
        minimum, self._minimum_alone = _minimum(growth, multiples)
        places, sizes = range(len(sizes)), growth.sizes
        free = {place: step for group, step in multiples.items() for place in group}
        self._fixed = tuple(place for place in places if place not in free)
        self._tied = next((group for group in multiples if len(group) > 1), ())
        self._outputs, self._axis_count = growth.outputs(), len(sizes)
        self._followers = prober.followers
        (_, first), *others = prober.call.tensors().items()
        self._rank = first.dim()
        # The shape, after the batch, of each argument that does not follow. If it is unlike the
        # input's, that argument is not to be padded while it keeps this shape.
        self._others = {
            path: None if has_sizes_of(x, first, prober.axes) else tuple(x.shape[1:])
            for path, x in others
            if path not in prober.followers
        }
        self._mixing = tuple(trace.mixing)
        main = next((x for x in self._outputs.values() if self._is_whole(x)), Output(0, (), False))
        scales = {each.place: each.scale for each in main.axes}
        super().__init__(
            [free.get(place, 1) for place in places],
            [sizes[place] % free.get(place, 1) for place in places],
            minimum=minimum,
            scale=[Fraction(scales[p].times, scales[p].over) if p in scales else 1 for p in places],
            offset=[Fraction(scales[p].plus, scales[p].over) if p in scales else 0 for p in places],
            dims=prober.axes,
        )
        self._methods, self._runs_on_meta = tuple(sorted(trace.methods)), prober.is_cheap
        shapes = filter(None, growth.shapes.values())
        self._is_dense = any(len(x) >= self._rank or x[-len(sizes) :] == sizes for x in shapes)

    def _is_whole(self, output: Output) -> bool:
        """Return True if the output has every axis that may be padded."""
        places = {each.place for each in output.axes}
        return bool(places) and len(places) + len(self._fixed) == self._axis_count

    def __str__(self) -> str:
        lines = [self._sizes_in_words()]
        if self._fixed:
            lines.append(f"The model's size is fixed.{follow_hint(self._others)}")
        if len(self._fixed) < self._axis_count:
            lines += [self._output_in_words(*each) for each in self._outputs.items()]
        for path, follower in self._followers.items():
            scales = in_words([str(scale) for scale in follower.scales])
            lines.append(f"The argument {path} follows the input, with size {scales}.")
        if self._only_rounds:
            lines.append("The model already runs at some other sizes, and only rounds there.")
        if self._mixing:
            lines.append(
                f"Padding changes values everywhere, through {' and '.join(self._mixing)}."
            )
        return "\n".join(lines)

    def _output_in_words(self, path: str, output: Output) -> str:
        name = f"The output {path}".strip()
        if not self._is_whole(output):
            return f"{name} cannot be cropped."
        axes = ", ".join(str(each.axis) for each in output.axes)
        scales = in_words([str(each.scale) for each in output.axes])
        return f"{name} has size {scales} on {'axes' if len(output.axes) > 1 else 'axis'} {axes}."


class OutputGrowth:
    """Measures how the outputs grow, round one set of sizes at which the model runs."""

    def __init__(self, prober: Prober, sizes: Sizes) -> None:
        self.prober, self.sizes, self.shapes = prober, sizes, prober.shapes_at(sizes) or {}
        self.slopes: dict[Group, Slopes] = {}
        self._base = _by_axis(self.shapes)

    def moved(self, steps: Steps) -> Sizes:
        """Return the sizes that these steps lead to."""
        by_place = {place: step for group, step in steps.items() for place in group}
        return tuple(size + by_place.get(place, 0) for place, size in enumerate(self.sizes))

    def measure(self, group: Group, step: int) -> Slopes | None:
        """Return the slopes that one step and two show, or None if the model fails at either."""
        seen = []
        for distance in step, 2 * step:
            shapes = self.prober.shapes_at(self.moved({group: distance}))
            if shapes is None:
                return None
            seen.append(_by_axis(shapes))
        slopes: Slopes = {}
        for key, size in self._base.items():
            near, far = (each.get(key, -1) for each in seen)
            is_straight = far - near == near - size and (near - size) * step >= 0
            slopes[key] = Fraction(near - size, step) if is_straight else None
        return slopes

    def holds(self, steps: Steps) -> bool:
        """Return True if the model runs after these steps, with each output at its scale."""
        expected = {}
        for key, size in self._base.items():
            slopes = [(self.slopes[group][key], step) for group, step in steps.items() if step]
            gains = [slope * step for slope, step in slopes if slope]
            if len(gains) <= 1 and all(slope is not None for slope, _ in slopes):
                expected[key] = size + sum(gains)
        if any(size % 1 for size in expected.values()):
            return False
        shapes = self.prober.shapes_at(self.moved(steps))
        return shapes is not None and expected.items() <= _by_axis(shapes).items()

    def outputs(self) -> Outputs:
        """Describe each output by the slopes that were measured."""
        return {
            path: Output(None, (), False) if shape is None else self._output(path, shape)
            for path, shape in self.shapes.items()
        }

    def _output(self, path: str, shape: Sizes) -> Output:
        axes, is_tangled = [], False
        for group, slopes in self.slopes.items():
            own = [(a, slopes[path, a]) for a in range(len(shape)) if slopes[path, a] != 0]
            places: Sequence[int] = group * len(own) if len(group) == 1 else group
            is_tangled |= bool(own) and len(own) != len(places)
            for (axis, slope), place in zip(own, places, strict=False):
                is_tangled |= slope is None
                if slope is not None:
                    scale = Scale.of(slope, shape[axis] - slope * self.sizes[place])
                    axes.append(OutputAxis(axis, place, scale))
        is_tangled |= len({each.axis for each in axes}) < len(axes)
        return Output(len(shape), () if is_tangled else tuple(axes), is_tangled)


def probe_outputs(prober: Prober, rule: SizeRule) -> Outputs | None:
    """Describe the outputs of a call at a valid size, or return None if the model fails."""
    if prober.trace_at(prober.sizes).shapes is None:
        return None
    growth = OutputGrowth(prober, prober.sizes)
    for group in rule._groups(len(prober.sizes)):
        multiple = rule._classes(len(prober.sizes))[group[0]][0]
        # A new output may be coarser than those that the rule was found from.
        slopes = growth.measure(group, 32 * multiple if multiple < 32 else 2 * multiple)
        if (slopes := slopes or growth.measure(group, multiple)) is None:
            return None
        growth.slopes[group] = slopes
    return growth.outputs()


def _by_axis(shapes: Shapes) -> dict[tuple[str, int], int]:
    return {(path, a): n for path, shape in shapes.items() for a, n in enumerate(shape or ())}


def _search(prober: Prober, sizes: Sizes, stride: int) -> tuple[OutputGrowth, Steps]:
    """Return the growth round valid sizes near `sizes`, and the multiples. `stride` is a guess."""
    growth, multiples = _steps(prober, sizes, stride)
    for correction in _steps_to_exact_sizes, _steps_that_drop_nothing:
        steps = correction(growth, multiples)
        if steps and prober.shapes_at(growth.moved(steps)) is not None:
            growth, multiples = _steps(prober, growth.moved(steps), stride)
    return growth, multiples


def _steps(prober: Prober, sizes: Sizes, stride: int) -> tuple[OutputGrowth, Steps]:
    """Find a long step that works on each axis, and shorten it to the multiple."""
    growth, long = OutputGrowth(prober, sizes), {}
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


def _long_step(growth: OutputGrowth, group: Group, stride: int) -> tuple[int, Slopes] | None:
    """Return a step that works, and its slopes. Only a long one shows a rounded output's scale."""
    size = growth.sizes[group[0]]
    power = min(max(1 << size.bit_length() >> 2, 32), 256)
    found: dict[int, Slopes] = {}
    confirmed = functools.partial(_confirmed, growth, group, stride)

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
            if _oddness(slopes) == (0, 0) and confirmed(step, slopes) == slopes:
                return step, slopes
            found[step] = slopes
        tried.add(step)
    if found:
        choices = [(step, confirmed(step, slopes)) for step, slopes in found.items()]
        return min(choices, key=lambda each: _oddness(each[1]))
    # A table of positions may end near the example.
    smaller = [-size // parts for parts in (3, 4, 5, 7) if size % parts == 0]
    for step in dict.fromkeys([3 * stride, 2 * stride, stride, -stride, *smaller]):
        if (slopes := growth.measure(group, step)) is not None:
            return step, slopes
    return None


def _confirmed(
    growth: OutputGrowth, group: Group, stride: int, step: int, slopes: Slopes
) -> Slopes:
    """Return `slopes`, without the odd ones that fail further out.

    A scale like 32/25, or one that no stride explains, may hold for two steps by chance.
    """
    odd = [
        key
        for key, x in slopes.items()
        if x and (min(x.numerator, x.denominator) > 4 or x.denominator > 4 * stride)
    ]
    far = growth.measure(group, step * (37 if growth.prober.is_cheap else 3)) if odd else None
    return slopes | {key: None for key in odd if far is not None and far[key] != slopes[key]}


def _oddness(slopes: Slopes) -> tuple[int, int]:
    """Count the signs of a wrong step: growth that is not straight, and scales like 21/64."""
    straight = [slope for slope in slopes.values() if slope is not None]
    return len(slopes) - len(straight), sum(min(s.numerator, s.denominator) > 1 for s in straight)


def _shortened(growth: OutputGrowth, long: Steps, stride: int) -> Steps:
    """Divide each long step by each prime, for as long as the outputs keep their scale."""
    steps = dict(long)

    def shorten(shorter: Steps) -> None:
        """Take the shorter steps that work. Try them all at once first."""
        shorter = {g: step for g, step in shorter.items() if _followers_allow(growth, g, step)}
        if not shorter:
            return
        if growth.holds(shorter) and growth.holds({g: long[g] - s for g, s in shorter.items()}):
            steps.update(shorter)
        elif len(shorter) > 1:
            for group, step in shorter.items():
                shorten({group: step})

    shorten({g: stride for g, step in steps.items() if step > stride and step % stride == 0})
    for prime in sorted({prime for step in steps.values() for prime in _primes(abs(step))}):
        groups = list(steps)
        while groups := [group for group in groups if steps[group] % prime == 0]:
            before = dict(steps)
            shorten({group: steps[group] // prime for group in groups})
            groups = [group for group in groups if steps[group] != before[group]]
    return steps


def _followers_allow(growth: OutputGrowth, group: Group, step: int) -> bool:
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


def _steps_to_exact_sizes(growth: OutputGrowth, multiples: Steps) -> Steps:
    """Return the steps to sizes where the outputs have no offset, if they were only rounded."""
    axes = {g: _axes_of(growth, g) for g, multiple in multiples.items() if multiple > 1}

    def is_exact(group: Group, step: int, slopes: dict[tuple[str, int], Fraction]) -> bool:
        sizes = growth.moved({group: step})
        shapes = growth.prober.shapes_at(sizes) or {}
        return all(
            (shapes.get(path) or ())[axis : axis + 1] == (slope * sizes[group[0]],)
            for (path, axis), slope in slopes.items()
        )

    off = [group for group in axes if not is_exact(group, 0, axes[group])]
    # A causal video encoder means 4k+1 frames, though by its shapes it might be rounding.
    if len(growth.sizes) == 3 and off == [(0,)] and growth.sizes[0] % multiples[0,] == 1:
        return {}
    steps = {}
    for group in off:
        nearest = [(rest - growth.sizes[group[0]]) % multiples[group] for rest in (0, 1)]
        largest = dict([max(axes[group].items(), key=lambda pair: pair[1])])
        # An output may have a true offset, so the largest one alone is the second choice.
        trials = [(step, axes[group]) for step in nearest] + [(s, largest) for s in (0, *nearest)]
        if step := next((step for step, slopes in trials if is_exact(group, step, slopes)), 0):
            steps[group] = step
    return steps


def _steps_that_drop_nothing(growth: OutputGrowth, multiples: Steps) -> Steps:
    """Return the steps to a causal encoder's true sizes. It takes 8 frames by dropping 3."""
    steps: Steps = {}
    for group, multiple in multiples.items():
        is_reduced = 0 < max(_axes_of(growth, group).values(), default=0) < 1
        if len(group) == 1 and is_reduced:
            dropped = dropped_frames(growth.prober, growth.sizes, group[0], multiple)
            if dropped:
                steps[group] = multiple - dropped
    return steps


def _axes_of(growth: OutputGrowth, group: Group) -> dict[tuple[str, int], Fraction]:
    """Return the slopes of the axes that grow with this group: with it alone, if any do."""
    straight = {key: slope for key, slope in growth.slopes[group].items() if slope}
    others = [slopes for other, slopes in growth.slopes.items() if other != group]
    return {k: v for k, v in straight.items() if all(s[k] == 0 for s in others)} or straight


def _minimum(growth: OutputGrowth, multiples: Steps) -> tuple[Sizes, Sizes]:
    """Return the least valid sizes, and the least of each axis while another is larger."""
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
