"""How the axes of a model's outputs grow with those of its input."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from ..._align.size_rule import Scale, SizeRule
from ..._runtime.symbolic import known
from .probes import Prober, Shapes, Sizes

Group = tuple[int, ...]  # Places among the input's axes, which change together.
# By an output's path and axis. None where it does not grow in proportion.
Slopes = dict[tuple[str, int], Fraction | None]


class OutputAxis(NamedTuple):
    axis: int
    place: int  # Of the input's axis that it follows.
    scale: Scale


class Output(NamedTuple):
    """Pickles name it."""

    rank: int | None  # None if it is no tensor.
    axes: tuple[OutputAxis, ...]
    is_tangled: bool  # Whether an axis changes, but not with one axis of the input.

    def fits(self, shape: Sequence[Any] | None, sizes: Sequence[Any]) -> bool:
        """True if an input of `sizes` gives this shape. What is no tensor has the shape None."""
        if shape is None:
            return self.rank is None
        return self.rank == len(shape) and not any(
            known(shape[each.axis] != each.scale.at(sizes[each.place])) for each in self.axes
        )


Outputs = dict[str, Output]  # By path.


def describes(outputs: Outputs, shapes: Mapping[str, Any], sizes: Sequence[Any]) -> bool:
    """True if each of these shapes is the one that an input of `sizes` gives."""
    return all(path in outputs and outputs[path].fits(x, sizes) for path, x in shapes.items())


class Growth:
    """What is known of the outputs round one set of sizes that works."""

    def __init__(self, prober: Prober, sizes: Sizes, shapes: Shapes) -> None:
        self.prober, self.sizes, self.shapes = prober, sizes, shapes
        self.slopes: dict[Group, Slopes] = {}
        self._base = _by_axis(shapes)

    def moved(self, steps: Mapping[Group, int]) -> Sizes:
        by_place = {place: step for group, step in steps.items() for place in group}
        return tuple(size + by_place.get(place, 0) for place, size in enumerate(self.sizes))

    def measure(self, group: Group, step: int) -> Slopes | None:
        """From one step and two. None if the model fails at either."""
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

    def holds(self, steps: Mapping[Group, int]) -> bool:
        """Whether the model runs there, and every output has exactly its scale."""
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
    """Describe the outputs of a call at a valid size. None if the model fails."""
    shapes = prober.trace_at(prober.sizes).shapes
    if shapes is None:
        return None
    growth = Growth(prober, prober.sizes, shapes)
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
