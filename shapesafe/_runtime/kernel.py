"""The one launch path: choose a kernel's backend, enter the device, and run."""

import importlib
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from . import backends
from .backends import forced_backend
from .errors import FallbackWarning
from .torch_private import current_gpu, empty_on_cpu, empty_on_current_gpu, raw_stream

Run = Callable[..., Any]
SelfCheck = Callable[[Run, Run, torch.device], bool]

_CPU = torch.device("cpu")

_ENTRY_POINTS = {
    "cpu": ("native", "run_cpu"),
    "cuda": ("native", "run_cuda"),
    "triton": ("triton", "run"),
    "torch": ("reference", "run"),
}

# How often each backend has run, so that tests and benchmarks can assert which one did.
launches = dict.fromkeys(backends.BACKENDS, 0)

_lock = threading.RLock()
_warned: set[torch.device] = set()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def current_stream(x: torch.Tensor) -> int:
    """The handle that a native launch on `x`'s device takes."""
    gpu = x.get_device()
    return raw_stream(gpu) if gpu >= 0 else 0


def new_output(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Uninitialised memory for a kernel to fill. No tracer sees it."""
    if device == _CPU:
        return empty_on_cpu(shape, strides, dtype)
    if device.type == "cuda" and device.index == current_gpu():
        return empty_on_current_gpu(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


class Kernel:
    """A kernel's four backends, found in `package` as reference.py, native.py and triton.py.

    `self_check(run, reference, device)` runs one small plan through both functions and says
    whether they agree. It must not use the global random generator.
    """

    def __init__(self, name: str, package: str, self_check: SelfCheck) -> None:
        self.name = name
        self._package = package
        self._self_check = self_check
        self._chosen: dict[tuple[torch.device, str | None], tuple[str, Run, int | None]] = {}

    def run(self, device: torch.device, *args: Any) -> Any:
        """Run on the best backend for `device`, which is a tensor's own, or on the forced one."""
        key = device, forced_backend.get()
        backend, run, gpu = self._chosen.get(key) or self._choose(*key)
        launches[backend] += 1
        if gpu is None or gpu == current_gpu():
            return run(*args)
        with torch.cuda.device(gpu):
            return run(*args)

    def backend(self, device: torch.device) -> str:
        """The name of the backend that `run` would take."""
        key = device, forced_backend.get()
        return (self._chosen.get(key) or self._choose(*key))[0]

    def passes_self_check(self, backend: str, device: torch.device) -> bool:
        with torch.no_grad(), torch.cuda.device(device.index if device.type == "cuda" else -1):
            return self._self_check(self._load(backend), self._load("torch"), device)

    def _load(self, backend: str) -> Run:
        module, function = _ENTRY_POINTS[backend]
        return getattr(importlib.import_module(f"{self._package}.{module}"), function)

    def _choose(self, device: torch.device, forced: str | None) -> tuple[str, Run, int | None]:
        gpu = device.index if device.type == "cuda" else None
        if gpu is not None and forced != "torch" and _is_capturing(gpu):
            # A self-check waits for the GPU, which a capture forbids. Nothing is remembered.
            checked = {entry[0] for key, entry in self._chosen.copy().items() if key[0] == device}
            allowed = [forced] if forced else backends.BACKENDS
            backend = next((name for name in allowed if name in checked), "torch")
            return backend, self._load(backend), gpu
        with _lock:
            if (device, forced) not in self._chosen:
                backend = self._require(forced, device) if forced else self._find_best(device)
                self._chosen[device, forced] = backend, self._load(backend), gpu
            return self._chosen[device, forced]

    def _require(self, backend: str, device: torch.device) -> str:
        if device.type == "meta":
            return "torch"
        if reason := self._why_unusable(backend, device):
            raise RuntimeError(f"The {backend} backend was forced, but on {device} {reason}.")
        return backend

    def _find_best(self, device: torch.device) -> str:
        reasons = {}
        for backend in {"cpu": ["cpu"], "cuda": ["cuda", "triton"]}.get(device.type, []):
            reason = self._why_unusable(backend, device)
            if reason is None:
                break
            reasons[backend] = reason
        else:
            backend = "torch"
        # Triton in place of CUDA is no news where the install simply had no nvcc.
        failed = any((name, device) in backends.failures for name in reasons)
        if reasons and (failed or backend == "torch") and device not in _warned:
            _warned.add(device)
            why = " ".join(f"Not {name}: {reason}." for name, reason in reasons.items())
            message = f"shapesafe runs on its {backend} backend on {device}. {why}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
        return backend

    def _why_unusable(self, backend: str, device: torch.device) -> str | None:
        reason = backends.why_unavailable(backend, device)
        if reason is not None or backend in ("cpu", "torch"):
            return reason
        try:
            if self.passes_self_check(backend, device):
                return None
            reason = f"its {self.name} kernel gave a wrong result in the self-check"
        except Exception as error:
            if isinstance(error, MemoryError) or "out of memory" in str(error):
                raise
            reason = f"its {self.name} kernel failed to load or launch ({error!r})"
        backends.failures[backend, device] = reason
        return reason


def _is_capturing(gpu: int) -> bool:
    with torch.cuda.device(gpu):
        return torch.cuda.is_current_stream_capturing()
