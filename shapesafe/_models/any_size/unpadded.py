"""Decides which calls need no padding, although their sizes are not valid.

Such a call already runs, reads all of its input, and has the shapes that the crop would give. A
trial shows that. Sizes with the same remainders round alike, so few trials serve every size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..._runtime.symbolic import known
from .calls import Kind
from .growth import describes
from .probed import ProbedRule
from .probes import Prober, Sizes
from .value_checks import uses_all_input

_MOST_REMEMBERED = 4096


@dataclass(eq=False)
class Unpadded:
    """What a layer knows of the calls that it may leave alone. Pickles name it, and its fields."""

    kind: Kind  # The example's.
    never: tuple[int, ...]  # The places at which no sampled size was left alone.
    always: bool  # Whether every sampled size was.
    verdicts: dict[Any, bool] = field(default_factory=dict)

    @classmethod
    def sample(cls, prober: Prober, rule: ProbedRule) -> "Unpadded":
        """Try the remainders that a model which rounds up, rounds down or halves would take."""
        valid, always = rule.next(prober.sizes), not (rule._fixed or rule._tied)
        never: list[int] = []
        for group in rule._groups(len(valid)):
            multiple = rule._classes(len(valid))[group[0]][0]
            found = []
            for step in {1, multiple // 2, multiple - 1} - {0, multiple}:
                sizes = tuple(n + step * (place in group) for place, n in enumerate(valid))
                shapes = prober.shapes_at(sizes)
                fits = shapes is not None and describes(rule._outputs, shapes, sizes)
                found.append(fits and uses_all_input(prober, sizes, group))
            always = always and all(found)
            if found and not any(found) and not rule._others:  # Other arguments may be the cause.
                never += group
        return cls(prober.call.kind(prober.call.tensors()), tuple(never), always)

    def is_surely_needless(self, kind: Kind, rule: ProbedRule, sizes: Sequence[Any]) -> bool:
        """True if the samples show that padding is needless. A graph can run no trial."""
        if rule._fixed and rule._others:  # Their sizes, and not the model, may fix the input's.
            return True
        is_small = any(known(n < least) for n, least in zip(sizes, rule.minimum, strict=True))
        return self.always and kind == self.kind and not is_small

    def is_needless(
        self,
        kind: Kind,
        rule: Any,
        sizes: Sizes,
        others: Sequence[Tensor],
        trial: Callable[[], bool],
    ) -> bool:
        """True if padding is needless for this call. `trial` is asked when that is not known."""
        rests, is_plain = [], not (rule._fixed or rule._tied)
        for place, (multiple, remainder, least) in enumerate(rule._classes(len(sizes))):
            size = sizes[place]
            is_round = size >= least and place not in rule._fixed and place not in rule._tied
            if not is_round:
                rests.append((kind, place, size, None))
                is_plain = False
            elif size % multiple != remainder:
                if place in self.never and kind == self.kind:
                    return False
                rests.append((kind, place, size % multiple, multiple))
        # Axes round independently, so a remainder that was sound once is sound beside any other.
        if is_plain and all(self.verdicts.get(rest) for rest in rests):
            return True
        key = (*rests, *(x.shape for x in others))
        if (verdict := self.verdicts.get(key)) is None:
            verdict = trial()
            if len(self.verdicts) > _MOST_REMEMBERED:
                self.verdicts = {}
            self.verdicts.update(dict.fromkeys(rests if verdict and is_plain else [key], verdict))
        return verdict
