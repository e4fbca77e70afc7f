"""Times a contest: checks its results, and then samples the contenders in turn.

A clock times a batch of calls, and gives the seconds a call on the device and on the host.
"""

import functools
import gc
import itertools
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.autograd.profiler import profile

from ..._kernels import all_kernels
from ..._runtime.backends import available_backends, use_backend
from ..._runtime.kernel import launches
from ..._runtime.launch import backend_for
from ..._runtime.tensors import FRESH_BYTES
from .case import Contest, Settings, TimedCall, Timing, WrongResult
from .processes import Worker

Clock = Callable[[TimedCall, int], tuple[float, float]]

Sample = TypeVar("Sample")

# A sample is a batch of calls that lasts about this long: far above the clock's own cost, and
# short enough that a disturbance hits few samples.
_SAMPLE_SECONDS = 0.004
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 41


def cpu_clock(call: TimedCall, count: int) -> tuple[float, float]:
    start = time.perf_counter()
    for _ in range(count):
        call()
    each = (time.perf_counter() - start) / count
    return each, each


def time_once(call: TimedCall, device: torch.device) -> tuple[Any, float]:
    """Make one call, and return its result with the seconds until the device has finished."""
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait(device)
    start = time.perf_counter()
    result = call()
    wait(device)
    return result, time.perf_counter() - start


class GpuClock:
    """Times each call with events, after pushing its inputs out of the L2.

    The GPU is still busy with the eviction while the host prepares the call, so the events
    measure the device's time. The host's is taken from another call, on an idle GPU.
    """

    _MOST_CALLS, _MOST_EVICTIONS = 10, 200

    def __init__(self, device: torch.device) -> None:
        self._device = device
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self._evictor = torch.zeros(l2_bytes, dtype=torch.float32, device=device)  # Four L2s.
        self._eviction_seconds = math.inf
        self(self._evictor.sum, 1)
        self._eviction_seconds = self(self._evictor.sum, 3)[0]

    def __call__(self, call: TimedCall, count: int) -> tuple[float, float]:
        events, host = [], 0.0
        with torch.cuda.device(self._device):
            for _ in range(min(count, self._MOST_CALLS)):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                torch.cuda.synchronize()
                lead = cpu_clock(call, 1)[0]
                host += lead
                evictions = min(1 + int(2 * lead / self._eviction_seconds), self._MOST_EVICTIONS)
                for _ in range(evictions):
                    self._evictor.sum()  # Reading leaves no dirty lines to write back.
                start.record()
                call()
                end.record()
                events.append((start, end))
            torch.cuda.synchronize()
        on_device = sum(start.elapsed_time(end) for start, end in events) / 1e3
        # A call that launches nothing can fall within one tick of the events' clock.
        return max(on_device / len(events), 1e-7), host / len(events)


def interleave(samplers: Sequence[Callable[[], Sample]], rounds: int) -> list[list[Sample]]:
    """Sample every contender once a round, in a new order, so that drift hits all alike."""
    samples: list[list[Sample]] = [[] for _ in samplers]
    shuffler = random.Random(0)
    for _ in range(rounds):
        for i in shuffler.sample(range(len(samplers)), len(samplers)):
            samples[i].append(samplers[i]())
    return samples


def peak_bytes(call: Callable[[], Any], device: torch.device) -> int:
    """Return the most that one call holds in torch's allocator at once, with its result."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it prints a line at each start and stop.
    with profile(profile_memory=True) as profiler:
        call()
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def free_bytes(device: torch.device) -> int | None:
    """Return the device's free memory, or None where the system does not say."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    try:
        with open("/proc/meminfo") as lines:
            return next(int(x.split()[1]) << 10 for x in lines if x.startswith("MemAvailable:"))
    except (OSError, StopIteration):
        return None


@dataclass(frozen=True)
class _Contender:
    name: str
    role: str
    call: TimedCall

    def scope(self) -> AbstractContextManager[None]:
        return use_backend(self.name) if self.role == "ours" else nullcontext()

    def sample(self, clock: Clock, count: int) -> tuple[float, float]:
        collecting = gc.isenabled()
        gc.disable()
        try:
            with self.scope():
                self.call()  # The last contender left its state in the caches and the free memory.
                return clock(self.call, count)
        finally:
            if collecting:
                gc.enable()


def compiled(function: Callable[..., Any], dynamic: bool = False) -> Callable[..., Any]:
    return torch.compile(function, dynamic=dynamic, fullgraph=True)


def working_backends(device: torch.device) -> list[str]:
    """Return the backends that pass their self-checks, best first, but no interpreter."""
    if device.type == "cpu":
        return [name for name in available_backends(device) if name != "triton"]
    return [name for name in available_backends(device) if _serves_every_kernel(name, device)]


def _serves_every_kernel(backend: str, device: torch.device) -> bool:
    try:
        with use_backend(backend):
            return all(backend_for(kernel, device) == backend for kernel in all_kernels())
    except RuntimeError:
        return False


def race(settings: Settings, build: Callable[[], Contest]) -> list[Timing]:
    """Time the contest that `build` makes. It must pickle if the output is of 32 MB or more."""
    device = settings.device
    contest, contenders = _set_up(settings, build)
    _check_results(contenders, contest)
    clock = GpuClock(device) if device.type == "cuda" else cpu_clock
    samplers = {(c.name, c.role): functools.partial(c.sample, clock) for c in contenders}
    if _uses_huge_pages(settings, contest):
        worker = _worker_with_huge_pages()
        for name in worker.call(_hold_peers, settings, build):
            samplers[f"{name}, huge pages", "peer"] = functools.partial(
                worker.call, _sample_held_peer, name
            )
    once = [min(max(sampler(1)) for _ in range(2)) for sampler in samplers.values()]
    batches = [math.ceil(_SAMPLE_SECONDS / max(seconds, 1e-6)) for seconds in once]
    round_seconds = sum(seconds * (n + 1) for seconds, n in zip(once, batches, strict=True))
    budget, fewest = (
        (min(contest.seconds, 4) / 4, 3) if settings.quick else (contest.seconds, _FEWEST_ROUNDS)
    )
    samples = interleave(
        [functools.partial(f, n) for f, n in zip(samplers.values(), batches, strict=True)],
        min(max(int(budget / round_seconds), fewest), _MOST_ROUNDS),
    )
    peaks = {}
    for contender in contenders if contest.calls == 1 else ():
        with contender.scope():
            peaks[contender.name, contender.role] = peak_bytes(contender.call, device)
    timings = []
    for key, taken in zip(samplers, samples, strict=True):
        on_device, on_host = (
            [t / contest.calls for t in part] for part in zip(*taken, strict=True)
        )
        host = statistics.median(on_host) if device.type == "cuda" else None
        timings.append(Timing.of(*key, on_device, host, peaks.get(key)))
    return timings


def _set_up(settings: Settings, build: Callable[[], Contest]) -> tuple[Contest, list[_Contender]]:
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # Earlier cases would count as recompilations.
    contest = build()
    working = working_backends(settings.device)
    backends = {"every": working, "best": working[:1]}.get(contest.backend, [contest.backend])
    peers = [pair for i, pair in enumerate(contest.peers.items()) if not i or _runs(*pair)]
    return contest, [
        *(_Contender(backend, "ours", contest.ours) for backend in backends),
        *(_Contender(name, "peer", call) for name, call in peers),
        *(_Contender(name, "aside", call) for name, call in contest.asides.items()),
        *([_Contender("limit", "limit", contest.limit)] if contest.limit else []),
    ]


def _runs(name: str, peer: TimedCall) -> bool:
    """Return True if the peer runs. torch.compile needs a compiler, and fails on some cases."""
    try:
        peer()
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        print(f"Left out the {name} peer of one case: {error!r:.120}", file=sys.stderr)
        return False
    return True


def _check_results(contenders: list[_Contender], contest: Contest) -> None:
    peers = [contender for contender in contenders if contender.role == "peer"]
    expected = peers[0].call() if peers else None
    for contender in contenders:
        before = launches().get(contender.name)
        with contender.scope():
            result = contender.call()
        if (
            contender.role == "ours"
            and contest.launches_kernel
            and launches()[contender.name] == before
        ):
            raise WrongResult(f"the {contender.name} backend was forced, but did not run")
        if peers and contender.role in ("ours", "peer"):
            try:
                contest.check(result, expected)
            except AssertionError as error:
                raise WrongResult(f"{contender.name} gave a wrong result: {error}") from error


def _uses_huge_pages(settings: Settings, contest: Contest) -> bool:
    return (
        contest.output_bytes >= FRESH_BYTES
        and (settings.device.type, sys.platform) == ("cpu", "linux")
        and contest.backend != "torch"
        and os.environ.get("SHAPESAFE_HUGE_PAGES") != "0"
    )


@functools.cache
def _worker_with_huge_pages() -> Worker:
    """Return a process with huge pages on, since torch reads that setting only once."""
    return Worker([], {"THP_MEM_ALLOC_ENABLE": "1"})


_held_peers: dict[str, _Contender] = {}  # In that worker.


def _hold_peers(settings: Settings, build: Callable[[], Contest]) -> list[str]:
    _held_peers.clear()
    _held_peers.update({c.name: c for c in _set_up(settings, build)[1] if c.role == "peer"})
    return list(_held_peers)


def _sample_held_peer(name: str, count: int) -> tuple[float, float]:
    return _held_peers[name].sample(cpu_clock, count)
