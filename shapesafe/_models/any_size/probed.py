"""The rule that probing gives. It knows each output, and the arguments that follow the input."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from ..._align.size_rule import SizeRule, in_words
from .calls import Kind, has_sizes_of
from .growth import Output
from .probes import Prober
from .search import search
from .trace import Trace
from .value_checks import Fault, find_faults


class ProbedRule(SizeRule):
    """Pickles name it, and its fields. `scale` and `offset` are those of the first whole output."""

    # Older pickles lack these.
    _methods: tuple[str, ...] = ()  # The other methods that got the input.
    _runs_on_meta = True
    _is_dense = True  # Whether an output may be a map. A classifier has none.
    _faults: Mapping[tuple[Kind, bool], tuple[Fault, ...]] = {}

    def __init__(self, prober: Prober, sizes: tuple[int, ...], trace: Trace) -> None:
        found = search(prober, sizes, prober.shapes_at(sizes) or {}, trace.stride)
        places, sizes = range(len(sizes)), found.growth.sizes
        free = {place: step for group, step in found.multiples.items() for place in group}
        self._fixed = tuple(place for place in places if place not in free)
        self._tied = next((group for group in found.multiples if len(group) > 1), ())
        self._outputs, self._axis_count = found.growth.outputs(), len(sizes)
        self._followers = prober.followers
        (_, first), *others = prober.call.tensors().items()
        self._rank = first.dim()
        self._minimum_alone = found.minimum_alone
        # The shape, after the batch, of each argument that does not follow. If it is unlike the
        # input's, that argument is not to be padded while it keeps this shape.
        self._others = {
            path: None if has_sizes_of(x, first, prober.axes) else tuple(x.shape[1:])
            for path, x in others
            if path not in prober.followers
        }
        self._mixing, self._only_rounds = tuple(trace.mixing), found.only_rounds
        main = next((x for x in self._outputs.values() if self._is_whole(x)), Output(0, (), False))
        scales = {each.place: each.scale for each in main.axes}
        super().__init__(
            [free.get(place, 1) for place in places],
            [sizes[place] % free.get(place, 1) for place in places],
            minimum=found.minimum,
            scale=[Fraction(scales[p].times, scales[p].over) if p in scales else 1 for p in places],
            offset=[Fraction(scales[p].plus, scales[p].over) if p in scales else 0 for p in places],
            dims=prober.axes,
        )
        self._methods, self._runs_on_meta = tuple(sorted(trace.methods)), prober.is_cheap
        shapes = filter(None, found.growth.shapes.values())
        self._is_dense = any(len(x) >= self._rank or x[-len(sizes) :] == sizes for x in shapes)

    def _check_values(self, prober: Prober) -> None:
        """Note what padding would spoil in the example, so that a graph knows that too."""
        if (faults := find_faults(prober, self, self.next(prober.sizes))) is not None:
            kind = prober.call.kind(prober.call.tensors())
            self._faults = {(kind, prober.module.training): faults}

    def _is_whole(self, output: Output) -> bool:
        """Whether it has every axis that may be padded."""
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


def follow_hint(others: Any) -> str:
    return f" If {' or '.join(others)} must grow with the input, name it in follow=." * bool(others)
