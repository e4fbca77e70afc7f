"""Defines what a suite hands the harness, and what it gets back."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

# What a timing is to the comparison. The speed-up is the fastest "peer" over the first "ours".
# The "limit" moves the same bytes and does nothing else. An "aside" is shown, but not compared.
ROLES = ("ours", "peer", "limit", "aside")

# How `Result.skipped` opens for a case that should have run.
FAILED = "failed:"

# A case whose spread is past this is measured again, and marked if it stays so.
MOST_SPREAD = 0.25

TimedCall = Callable[[], Any]

DTYPES = {"bool": torch.bool, "fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Settings:
    device: torch.device
    quick: bool = False  # Few cases, few rounds, and no torch.compile.
    shapes: tuple[tuple[int, ...], ...] = ()  # The user's own, in place of the suite's.
    dtype: str = "fp32"  # Of those shapes.


@dataclass(frozen=True)
class Timing:
    """Holds one contender's seconds for a call. `low` and `high` are the quartiles."""

    name: str
    role: str
    median: float
    low: float
    high: float
    samples: int
    host: float | None = None  # On a GPU, the seconds until the call returns.
    peak_bytes: int | None = None

    @property
    def pace(self) -> float:
        """Return a call's seconds in a loop: on a GPU, the slower of the device and the host."""
        return max(self.median, self.host or 0)

    @property
    def spread(self) -> float:
        """Return half of the distance between the quartiles, as a share of the median."""
        return (self.high - self.low) / 2 / self.median

    @classmethod
    def of(
        cls,
        name: str,
        role: str,
        seconds: Sequence[float],
        host: float | None = None,
        peak_bytes: int | None = None,
    ) -> "Timing":
        quartiles = [seconds[0]] * 3
        if len(seconds) > 1:
            quartiles = statistics.quantiles(seconds, n=4, method="inclusive")
        low, median, high = quartiles
        return cls(name, role, median, low, high, len(seconds), host, peak_bytes)


def assert_equal(result: Any, expected: Any) -> None:
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


@dataclass(frozen=True)
class Contest:
    """Holds the functions to time against each other, with their inputs bound."""

    ours: TimedCall
    peers: Mapping[str, TimedCall]
    limit: TimedCall | None = None
    asides: Mapping[str, TimedCall] = field(default_factory=dict)
    # Holds each backend and peer to the first peer's result.
    check: Callable[[Any, Any], None] = assert_equal
    backend: str = "every"  # Or "best", or one by name.
    launches_kernel: bool = True  # Whether `ours` must be seen to reach each backend.
    calls: int = 1  # How many calls each of these functions makes.
    output_bytes: int = 0  # Decides whether we use huge pages, which the peers then may too.
    seconds: float = 1.0


@dataclass(frozen=True)
class Case:
    """Describes one row of a table. `measure` builds its inputs, checks results, and times."""

    name: str
    group: str  # The cases of a group share a geometric mean.
    moved_bytes: int  # Read and written by one call; 0 where a rate means nothing.
    measure: Callable[[], list[Timing]]
    needed_bytes: int = 0  # The case is skipped where less memory than this is free.
    skipped: str | None = None  # Why it cannot run on this machine.
    headline: bool = False  # These are measured first.


@dataclass(frozen=True)
class Result:
    suite: str
    group: str
    name: str
    moved_bytes: int
    timings: list[Timing] = field(default_factory=list)
    skipped: str | None = None
    earlier: str | None = None  # The set-up that measured it, if that is not its file's.

    @property
    def key(self) -> tuple[str, str, str]:
        return self.suite, self.group, self.name

    @property
    def fastest_peer(self) -> Timing | None:
        return min(self.with_role("peer"), key=lambda timing: timing.pace, default=None)

    @property
    def spread(self) -> float:
        """Return the larger spread of the two timings that make the speed-up."""
        compared = [*self.with_role("ours")[:1], self.fastest_peer]
        return max((timing.spread for timing in compared if timing), default=0)

    @property
    def failed(self) -> bool:
        return (self.skipped or "").startswith(FAILED)

    def with_role(self, role: str) -> list[Timing]:
        return [timing for timing in self.timings if timing.role == role]

    def speedup(self, ours: Timing) -> float | None:
        return self.fastest_peer.pace / ours.pace if self.fastest_peer else None

    def share_of_limit(self, ours: Timing) -> float | None:
        limits = self.with_role("limit")
        return limits[0].median / ours.median if limits else None


class WrongResult(RuntimeError):
    """A contender's result differs from the expected one, so its time would mean nothing."""
