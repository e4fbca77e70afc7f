"""Chooses a backend, falls back from it, and counts what ran."""

import os
import threading
import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from . import backends, extension
from .backends import forced_backend
from .errors import FallbackWarning
from .kernel import Backend, Kernel
from .tensors import is_capturing
from .torch_private.shortcuts import current_gpu

_BEST_FIRST = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}

# A backend that raises in its self-check may do so for a passing reason, so it gets more tries.
_MOST_TRIES = 3

FIXES = {
    "cuda": "The build serves cards from sm_75 up, with a driver as new as its nvcc. Update the "
    "driver, or install shapesafe from its source with an older nvcc in CUDACXX and this card in "
    "CUDAARCHS",
    "triton": "Triton needs a card from sm_80 up, a C compiler and Python's headers",
}


@dataclass
class _SelfCheck:
    """Holds what one kernel's self-checks have shown of one backend on one device."""

    passed: bool = False
    failure: str | None = None
    tries_left: int = _MOST_TRIES


_verdicts: dict[tuple[Kernel, str, torch.device], _SelfCheck] = defaultdict(_SelfCheck)
# By kernel, device and forced backend: the backend, and the index of the GPU to enter.
_chosen: dict[tuple[Kernel, torch.device, str | None], tuple[Backend, int | None]] = {}
_warned: set[str] = set()
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def launch(kernel: Kernel, device: torch.device, plan: Any, *arguments: Any) -> Any:
    """Run a plan on the best backend for `device`, or the forced one; else on the reference."""
    key = kernel, device, forced_backend.get()
    backend, gpu = _chosen.get(key) or _choose(*key)
    if not backend.takes(plan):
        backend = kernel.load("torch")
    backend.launches += 1
    if gpu is None or gpu == current_gpu():
        return backend.run(plan, *arguments)
    with torch.cuda.device(gpu):
        return backend.run(plan, *arguments)


def cpu_backend(kernel: Kernel) -> Backend | None:
    """Return the C++ backend, or None if it may not run. The caller counts the launch."""
    if forced_backend.get() in (None, "cpu") and extension.module is not None:
        return kernel.loaded.get("cpu") or kernel.load("cpu")
    return None


def backend_for(kernel: Kernel, device: torch.device) -> str:
    """Return the name of the backend to which `launch` would offer a plan."""
    key = kernel, device, forced_backend.get()
    return (_chosen.get(key) or _choose(*key))[0].name


def _choose(kernel: Kernel, device: torch.device, forced: str | None) -> tuple[Backend, int | None]:
    """Return the best backend that works, and the index of the GPU to enter.

    The choice is remembered once no better backend is waiting for another self-check.
    """
    names = (forced,) if forced and device.type != "meta" else _BEST_FIRST.get(device.type, ())
    reasons: dict[str, str] = {}
    best, is_final, has_failed = "torch", True, False
    with _lock:
        for name in names:
            if name in backends.BACKENDS and name not in kernel.backends:
                continue
            if reason := backends.why_unavailable(name, device):
                reasons[name] = reason
                continue
            verdict = _examine(kernel, name, device)
            if verdict.passed:
                best = name
                break
            is_final &= not verdict.tries_left
            if verdict.failure:
                reasons[name], has_failed = verdict.failure, True
        if forced in reasons:
            raise RuntimeError(
                f"The {forced} backend was forced, but on {device} {reasons[forced]}."
            )
        # Triton in place of CUDA is no news where the install simply had no nvcc.
        if has_failed or (reasons and best == "torch" and is_final):
            _warn(best, device, reasons)
        choice = kernel.load(best), device.index if device.type == "cuda" else None
        if is_final:
            _chosen[kernel, device, forced] = choice
        return choice


def _examine(kernel: Kernel, backend: str, device: torch.device) -> _SelfCheck:
    """Run a GPU backend's self-check against the reference, unless its verdict is settled."""
    if backend in ("cpu", "torch"):
        return _SelfCheck(passed=True)
    verdict = _verdicts[kernel, backend, device]
    # A self-check waits for the GPU, which would spoil a graph that is being captured.
    if verdict.passed or not verdict.tries_left or is_capturing(device):
        return verdict
    expected = None
    try:
        expected = kernel.sample_on("torch", device)
        verdict.passed = kernel.agree(kernel.sample_on(backend, device), expected)
        verdict.failure = f"its {kernel.name} kernel gave a wrong result in the self-check"
        verdict.tries_left = 0
    except Exception as error:
        if isinstance(error, MemoryError) or "out of memory" in str(error):
            raise
        # Where even the reference cannot run, as when waiting for the GPU is forbidden, the
        # backend is not at fault.
        if expected is not None:
            verdict.failure = f"its {kernel.name} kernel did not run ({error!r}). {FIXES[backend]}"
            verdict.tries_left -= 1
    return verdict


def _warn(backend: str, device: torch.device, reasons: dict[str, str]) -> None:
    """Warn once that a slower backend runs, and say why each faster one does not."""
    why = " ".join(f"Not {name}: {reason}." for name, reason in reasons.items())
    message = f"shapesafe runs on its {backend} backend on {device}. {why}"
    if message not in _warned:
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _warned.add(message)  # Where the warning is an error, every call raises it.
