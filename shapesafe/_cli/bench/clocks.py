"""Times a batch of calls. Each clock gives the seconds a call on the device, and on the host."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch

from .case import Call

Clock = Callable[[Call, int], tuple[float, float]]


def cpu_clock(call: Call, count: int) -> tuple[float, float]:
    start = time.perf_counter()
    for _ in range(count):
        call()
    each = (time.perf_counter() - start) / count
    return each, each


def time_once(call: Call, device: torch.device) -> tuple[Any, float]:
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

    def __call__(self, call: Call, count: int) -> tuple[float, float]:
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
