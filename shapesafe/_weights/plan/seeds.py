"""The seeds of the random steps behind the values that a plan initialises."""

import torch

from ..deferred.history import now
from ..deferred.recorder import draw_seed
from ..deferred.replay import steps_of
from .plan import Plan


class HookSeeds:
    """Follows `torch.manual_seed`, without moving the global generator for values never used."""

    def __init__(self) -> None:
        self.generator = torch.Generator(device="cpu")
        self.generator.set_state(torch.default_generator.get_state())
        self.generator.manual_seed(draw_seed(self.generator))
        self._began = now()

    def move_on_if_used(self, plan: Plan) -> None:
        """Or the next load's hooks would draw the same values."""
        steps = (step for choice in plan.choices if choice.ref for step in steps_of(choice.ref))
        if any(step.seed is not None and step.time > self._began for step in steps):
            draw_seed()


def shard_seeds(plan: Plan) -> dict[str, list[int]]:
    """Those of each sharded tensor, on which the ranks must agree."""
    return {
        choice.slot.name: [s.seed for s in steps_of(choice.ref) if isinstance(s.seed, int)]
        for choice in plan.choices
        if choice.ref and choice.slot.is_sharded
    }
