"""Keeps the ranks that hold a model's shards in step, so that all succeed or all fail."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..errors import MaterializeError
from ..model.inventory import own_tensors
from ..model.slots import Modules, dtensor_class


class Ranks:
    """The ranks of a model's device meshes. With no sharded tensor there are none."""

    def __init__(self) -> None:
        self.groups: list[Any] = []
        # They meet after planning, after staging and after the commit, unless one fails.
        self.meetings_left = 3

    def join(self, modules: Modules) -> None:
        kind = dtensor_class()
        tensors: list[Any] = own_tensors(modules) if kind else []
        sharded = {each for each in set(map(type, tensors)) if issubclass(each, kind)}
        meshes = {id(x.device_mesh): x.device_mesh for x in tensors if type(x) in sharded}
        for mesh in meshes.values():
            if mesh.get_coordinate() is not None:
                self.groups += [g for g in mesh.get_all_groups() if g not in self.groups]

    def agree(self, seeds: dict[str, list[int]] | None = None) -> dict[int, int]:
        """Wait for the others, and raise if one has failed.

        Gives the first rank's seed for each of this rank's, so that the shards of an initialised
        tensor are slices of one tensor even if the ranks were seeded differently.
        """
        if not self.groups:
            return {}
        failures, agreed = self._exchange({}, seeds or {})
        if failures:
            rank, message = min(failures.items())
            raise MaterializeError(f"Rank {rank} failed, so no rank was filled: {message}")
        pairs = (zip(own, agreed[name], strict=False) for name, own in (seeds or {}).items())
        return {own: first for pair in pairs for own, first in pair}

    def announce(self, error: BaseException) -> None:
        """Meet the others at their next `agree`, with this rank's failure."""
        if self.groups and self.meetings_left:
            message = f"{type(error).__name__}: {error}"
            self._exchange({torch.distributed.get_rank(): message}, {})

    def _exchange(
        self, failures: dict[int, str], seeds: dict[str, list[int]]
    ) -> tuple[dict[int, str], dict[str, list[int]]]:
        with _interrupt_postponed():
            # If the exchange itself fails, there is no telling anyone.
            left, self.meetings_left = self.meetings_left - 1, 0
            for group in self.groups:
                gathered: list[Any] = [None] * group.size()
                torch.distributed.all_gather_object(gathered, (failures, seeds), group=group)
                failures, seeds = {}, {}
                for their_failures, their_seeds in gathered:
                    failures.update(their_failures)
                    for name, values in their_seeds.items():
                        seeds[name] = seeds.get(name) or values  # An empty shard has none.
            self.meetings_left = 0 if failures else left
        return failures, seeds


@contextmanager
def _interrupt_postponed() -> Iterator[None]:
    """An exchange is several collectives, and Ctrl-C between two would strand the other ranks."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
