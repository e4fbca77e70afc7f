"""Defines what a kernel registers: its backends, the plans that each takes, and its self-check."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Run = Callable[..., Any]

# A backend's module in its kernel's package, and the function there.
_ENTRY_POINTS = {
    "cpu": ("native", "run_cpu"),
    "cuda": ("native", "run_cuda"),
    "triton": ("triton", "run"),
    "torch": ("reference", "run"),
}

registry: dict[str, "Kernel"] = {}


@dataclass(slots=True, eq=False)
class Backend:
    """Holds one way to run one kernel."""

    name: str
    run: Run  # run(plan, ...)
    takes: Callable[[Any], Any]  # Whether `run` can do this plan.
    launches: int = 0


@dataclass(eq=False)
class Kernel:
    """Holds a kernel's backends and its self-checks. Making one registers it.

    `package` holds reference.py, and native.py and triton.py for the other `backends`. Each of
    those two has `takes(plan)`; the reference takes every plan.

    `sample(run, device)` gives what `run` makes of a few small plans that every backend takes. It
    must not use the global random generator. A backend's sample may differ from the reference's
    by `tolerance`, relative and absolute, which is zero for a kernel that only moves data.

    `known(run, device)` gives what `run` makes of one tiny plan, and the right values, written out.
    """

    name: str
    package: str
    backends: Sequence[str]
    sample: Callable[[Run, torch.device], Sequence[Tensor]]
    known: Callable[[Run, torch.device], tuple[Tensor, list[Any]]]
    tolerance: float
    loaded: dict[str, Backend] = field(default_factory=dict)

    def __post_init__(self) -> None:
        registry[self.name] = self

    def load(self, backend: str) -> Backend:
        """Return a backend, and import it on first use."""
        if backend not in self.loaded:
            file, function = _ENTRY_POINTS[backend]
            module = importlib.import_module(f"{self.package}.{file}")
            takes = (lambda plan: True) if backend == "torch" else module.takes
            self.loaded.setdefault(backend, Backend(backend, getattr(module, function), takes))
        return self.loaded[backend]

    def sample_on(self, backend: str, device: torch.device) -> list[Tensor]:
        """Return one backend's sample, on the host."""
        with torch.no_grad(), torch.cuda.device(device.index if device.type == "cuda" else -1):
            return [x.cpu() for x in self.sample(self.load(backend).run, device)]

    def agree(self, results: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
        return all(
            torch.allclose(x, y, self.tolerance, self.tolerance)
            for x, y in zip(results, expected, strict=True)
        )

    def passes_self_check(self, backend: str, device: torch.device) -> bool:
        """Return True if a backend gives the known values, and the reference's sample."""
        with torch.no_grad(), torch.cuda.device(device.index if device.type == "cuda" else -1):
            found, right = self.known(self.load(backend).run, device)
        return found.tolist() == right and self.agree(
            self.sample_on(backend, device), self.sample_on("torch", device)
        )


def launches(kernel: str | None = None) -> dict[str, int]:
    """Return how often each backend has really run, for one kernel or for all."""
    counts = dict.fromkeys(_ENTRY_POINTS, 0)
    for each in list(registry.values()):
        if kernel in (None, each.name):
            for backend in list(each.loaded.values()):
                counts[backend.name] += backend.launches
    return counts
