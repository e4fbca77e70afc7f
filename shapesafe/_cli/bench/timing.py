"""Times functions against each other: checked first, then interleaved."""

import gc
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ..._kernels import all_kernels
from ..._runtime.backends import available_backends, use_backend
from ..._runtime.kernel import launches
from ..._runtime.launch import backend_for
from .case import Settings, Timing, WrongResult
from .memory import peak_bytes

Call = Callable[[], Any]

# A sample is a batch of calls that lasts about this long: far above the clock's own cost, and
# short enough that a disturbance hits few samples.
_SAMPLE_SECONDS = 0.004
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 41


@dataclass(frozen=True)
class _Contender:
    name: str
    role: str
    call: Call

    def scope(self) -> AbstractContextManager[None]:
        return use_backend(self.name) if self.role == "ours" else nullcontext()


def assert_equal(result: Any, expected: Any) -> None:
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under torch.compile, for static shapes, clear of earlier cases' recompilations."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def working_backends(device: torch.device) -> list[str]:
    """Best first, without Triton's interpreter, or a GPU backend that fails its self-check."""
    if device.type == "cpu":
        return [name for name in available_backends(device) if name != "triton"]
    return [name for name in available_backends(device) if _serves_every_kernel(name, device)]


def _serves_every_kernel(backend: str, device: torch.device) -> bool:
    try:
        with use_backend(backend):
            return all(backend_for(kernel, device) == backend for kernel in all_kernels())
    except RuntimeError:
        return False


def race(
    settings: Settings,
    ours: Call,
    peers: Mapping[str, Call],
    *,
    limit: Call | None = None,
    asides: Mapping[str, Call] | None = None,
    check: Callable[[Any, Any], None] = assert_equal,
    launches_kernel: bool = True,
    seconds: float = 1.0,
) -> list[Timing]:
    """Time `ours` on every backend of the device, beside the others, for about `seconds`.

    `check(result, expected)` holds each backend and peer to the first peer's result. With
    `launches_kernel=False`, `ours` runs on the best backend alone, and need not reach it.
    """
    device = settings.device
    backends = working_backends(device)
    peers = {
        name: call for i, (name, call) in enumerate(peers.items()) if not i or _runs(name, call)
    }
    contenders = [
        *(_Contender(b, "ours", ours) for b in (backends if launches_kernel else backends[:1])),
        *(_Contender(name, "peer", call) for name, call in peers.items()),
        *(_Contender(name, "aside", call) for name, call in (asides or {}).items()),
        *([_Contender("limit", "limit", limit)] if limit else []),
    ]
    _check_results(contenders, check, launches_kernel)
    clock = _GpuClock(device) if device.type == "cuda" else _cpu_clock
    budget = (min(seconds, 4) / 4, 3) if settings.quick else (seconds, _FEWEST_ROUNDS)
    samples = _interleave(contenders, clock, *budget)
    timings = []
    for contender, taken in zip(contenders, samples, strict=True):
        with contender.scope():
            peak = peak_bytes(contender.call, device)
        host = statistics.median(host for _, host in taken) if device.type == "cuda" else None
        timings.append(Timing.of(contender.name, contender.role, [t for t, _ in taken], host, peak))
    return timings


def _runs(name: str, peer: Call) -> bool:
    """torch.compile needs a compiler, and fails on some cases. The other peers still count."""
    try:
        peer()
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        print(f"Left out the {name} peer of one case: {error!r:.120}", file=sys.stderr)
        return False
    return True


def _check_results(
    contenders: list[_Contender], check: Callable[[Any, Any], None], launches_kernel: bool
) -> None:
    peers = [contender for contender in contenders if contender.role == "peer"]
    expected = peers[0].call() if peers else None
    for contender in contenders:
        before = launches().get(contender.name)
        with contender.scope():
            result = contender.call()
        if contender.role == "ours" and launches_kernel and launches()[contender.name] == before:
            raise WrongResult(f"the {contender.name} backend was forced, but did not run")
        if peers and contender.role in ("ours", "peer"):
            try:
                check(result, expected)
            except AssertionError as error:
                raise WrongResult(f"{contender.name} gave a wrong result: {error}") from error


Clock = Callable[[Call, int], tuple[float, float]]


def _interleave(
    contenders: list[_Contender], clock: Clock, seconds: float, fewest_rounds: int
) -> list[list[tuple[float, float]]]:
    """Each round times every contender once, in a new order, so that drift hits all alike."""
    batches, round_seconds = [], 0.0
    for contender in contenders:
        with contender.scope():
            once = min(max(clock(contender.call, 1)) for _ in range(3))
        batches.append(math.ceil(_SAMPLE_SECONDS / max(once, 1e-6)))
        round_seconds += once * (batches[-1] + 1)
    rounds = min(max(int(seconds / round_seconds), fewest_rounds), _MOST_ROUNDS)
    samples: list[list[tuple[float, float]]] = [[] for _ in contenders]
    shuffler = random.Random(0)
    collecting = gc.isenabled()
    gc.disable()
    try:
        for _ in range(rounds):
            for i in shuffler.sample(range(len(contenders)), len(contenders)):
                with contenders[i].scope():
                    # The last contender left its own state in the caches, and in the free memory.
                    contenders[i].call()
                    samples[i].append(clock(contenders[i].call, batches[i]))
    finally:
        if collecting:
            gc.enable()
    return samples


def _cpu_clock(call: Call, count: int) -> tuple[float, float]:
    start = time.perf_counter()
    for _ in range(count):
        call()
    each = (time.perf_counter() - start) / count
    return each, each


class _GpuClock:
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

    def __call__(self, call: Call, count: int) -> tuple[float, float]:
        events, host = [], 0.0
        with torch.cuda.device(self._device):
            for _ in range(min(count, self._MOST_CALLS)):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                torch.cuda.synchronize()
                lead = _cpu_clock(call, 1)[0]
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
