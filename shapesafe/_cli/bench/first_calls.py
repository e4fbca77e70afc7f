"""Times a contest as a script meets it: one call, in a new process that has been idle."""

import functools
import sys
import time
from collections.abc import Callable

import torch

from ..._runtime.kernel import launches
from . import processes
from .case import Case, Contest, Settings, Timing, WrongResult
from .harness import interleave, working_backends

_ROUNDS = 5


def first_call_case(settings: Settings, name: str, build: Callable[[], Contest], size: int) -> Case:
    """Return a case that times one call. `build` must pickle, and give the one peer "eager"."""
    skipped = None if sys.platform == "linux" else "it needs Linux, to start processes quickly"
    measure = functools.partial(_measure, settings, build)
    return Case(name, "first call", 0, measure, 6 * size, skipped, headline=True)


def _measure(settings: Settings, build: Callable[[], Contest]) -> list[Timing]:
    best = working_backends(settings.device)[0]
    ask = functools.partial(_worker().call_in_new_process, _call_once, build)
    ours, eager = interleave([lambda: ask(best), lambda: ask(None)], _ROUNDS)
    return [Timing.of(best, "ours", ours), Timing.of("eager", "peer", eager)]


@functools.cache
def _worker() -> processes.Worker:
    return processes.Worker([__name__])


def _call_once(build: Callable[[], Contest], backend: str | None) -> float:
    """Time one call: ours, which must run on `backend`, or with None the peer's."""
    torch.manual_seed(0)
    contest = build()
    call = contest.ours if backend else contest.peers["eager"]
    time.sleep(processes.IDLE_SECONDS)
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    if backend:
        if not launches()[backend]:
            raise WrongResult(f"the {backend} backend did not run")
        contest.check(result, contest.peers["eager"]())
    return seconds
