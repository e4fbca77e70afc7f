"""Keeps what trials and earlier calls have shown, and brings verdicts from a device in one copy."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

MOST_REMEMBERED = 1024


@dataclass(eq=False)
class Pending:
    """Holds a tensor that the host will need, and that may still be on a device."""

    value: Tensor

    def read(self) -> Tensor:
        """Return it on the host. That waits for the device, unless `fetch` has brought it."""
        fetch([self])
        return self.value


def fetch(pending: Iterable[Pending]) -> None:
    """Bring the tensors to the host as one run of bytes, which is one wait for the device."""
    if not (away := [(each, x) for each in pending if not (x := each.value).is_cpu]):
        return
    parts = [x.clone(memory_format=torch.contiguous_format).flatten() for _, x in away]
    parts = [part.view(torch.uint8).to(parts[0].device) for part in parts]
    copies = torch.cat(parts).cpu().split([len(part) for part in parts])
    for (each, x), copy in zip(away, copies, strict=True):
        each.value = copy.clone().view(x.dtype).view(x.shape)


class Match(NamedTuple):
    """Names an argument that no mask describes, but that has the batch's size or its width."""

    path: str
    is_width: bool


Choice = tuple[Match, ...]  # Matches to read the other way: left whole, or for a tuple, split.


class Findings(NamedTuple):
    """Holds what trials have shown about the matches of one kind of call."""

    tried: frozenset[Match]
    needed: Choice  # The model runs only if these are read the other way.
    doubts: dict[Choice, Pending]  # It runs both ways. Each has `_CopiesTrial.verdict`.


@dataclass
class AxisMemory:
    """Remembers what earlier calls have shown, to settle sizes that are equal only by chance."""

    not_batch: set[Hashable] = field(default_factory=set)  # Each is a path, a rank and an axis.
    not_padded: set[Hashable] = field(default_factory=set)
    runnable: dict[Hashable, list[int]] = field(default_factory=dict)  # Of readings in doubt.
    readings_differ: dict[Hashable, Pending] = field(default_factory=dict)
    findings: dict[Hashable, Findings] = field(default_factory=dict)
    rehearsed: set[Hashable] = field(default_factory=set)
    unread: list[Pending] = field(default_factory=list)  # They come with the next masks.

    def later(self, verdict: Tensor) -> Pending:
        """Return a verdict that will reach the host with the next masks."""
        self.unread.append(pending := Pending(verdict))
        return pending

    def take_unread(self) -> list[Pending]:
        """Return the verdicts to read now, and forget tables that have grown too large."""
        for table in self.runnable, self.readings_differ, self.findings, self.rehearsed:
            if len(table) > MOST_REMEMBERED:
                table.clear()
        unread, self.unread = self.unread, []
        return unread
