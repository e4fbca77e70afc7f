"""The one loop that takes samples."""

import random
from collections.abc import Callable, Sequence
from typing import TypeVar

Sample = TypeVar("Sample")


def interleave(samplers: Sequence[Callable[[], Sample]], rounds: int) -> list[list[Sample]]:
    """Each round samples every contender once, in a new order, so that drift hits all alike."""
    samples: list[list[Sample]] = [[] for _ in samplers]
    shuffler = random.Random(0)
    for _ in range(rounds):
        for i in shuffler.sample(range(len(samplers)), len(samplers)):
            samples[i].append(samplers[i]())
    return samples
