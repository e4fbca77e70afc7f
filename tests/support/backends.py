"""Forces a backend for a test, including the stand-ins for a GPU."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import shapesafe
from shapesafe._runtime import backends, extension
from shapesafe._runtime.kernel import launches
from tests.support import host_build

QUICK = False  # Set by --quick.

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda-gpu", "triton-gpu")]
ALL = [
    "cpu",
    "cpu-portable",
    "torch",
    pytest.param("cuda-host", marks=pytest.mark.slow),
    pytest.param("triton-interpreted", marks=pytest.mark.slow),
    *ON_GPU,
    pytest.param("torch-gpu", marks=pytest.mark.gpu),
]


@dataclass
class Forced:
    name: str  # As `use_backend` takes it.
    variant: str  # As the test's id shows it.
    device: torch.device
    expected: int = 0  # Launches of the reference that the test has said it expects.

    @contextmanager
    def must_run(self, kernel=None):
        before = launches(kernel)[self.name]
        yield
        assert launches(kernel)[self.name] > before, f"the {self.name} backend did not run"

    @contextmanager
    def falls_back(self, allowed=True):
        """In this block the launcher may hand a plan to the reference."""
        before, known = launches()["torch"], self.expected
        try:
            yield
        finally:
            if allowed:
                self.expected = known + launches()["torch"] - before

    def draws(self, count):
        """How many random cases to try, of `count` on a quick backend in a full run."""
        return max(count // (6 if self.variant == "triton-interpreted" or QUICK else 1), 1)


def install_sanitized_build_if_asked():
    if os.environ.get("SHAPESAFE_TEST_SANITIZED") == "1":
        extension.module = host_build.load(sanitized=True)


@contextmanager
def cuda_on_host():
    """Lets the cuda backend take CPU tensors, in a build that runs its threads on the host."""
    real = backends.why_unavailable

    def why_unavailable(backend, device):
        return None if backend == "cuda" else real(backend, device)

    module = host_build.load(sanitized=os.environ.get("SHAPESAFE_TEST_SANITIZED") == "1")
    with (
        mock.patch.object(extension, "module", module),
        mock.patch.object(backends, "why_unavailable", why_unavailable),
    ):
        yield


@contextmanager
def quick_interpreter():
    """Triton's interpreter swaps in its language at every nested call. Once a launch will do."""
    from triton.runtime import interpreter

    swap, launch, swapped = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def swap_once(function):
        if function.__module__ not in swapped:
            swapped.add(function.__module__)
            return swap(function)

    def launch_afresh(*args, **kwargs):
        swapped.clear()
        return launch(*args, **kwargs)

    with (
        mock.patch.object(interpreter, "_patch_lang", swap_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh),
    ):
        yield


@contextmanager
def force(variant):
    name, _, kind = variant.partition("-")
    device = torch.device("cuda", 0) if kind == "gpu" else torch.device("cpu")
    if name == "triton":
        pytest.importorskip("triton", minversion="3.6", reason="needs Triton 3.6 or later")
    if kind == "interpreted" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton runs on the real GPU here")
    with ExitStack() as stack:
        if kind == "host":
            stack.enter_context(cuda_on_host())
        if kind == "interpreted":
            stack.enter_context(quick_interpreter())
        stack.enter_context(shapesafe.use_backend(name))
        if kind == "portable":
            extension.module.allow_avx2(False)
            stack.callback(extension.module.allow_avx2, True)
        before, forced = launches(), Forced(name, variant, device)
        yield forced
        before["torch"] += forced.expected
        others = [other for other, n in launches().items() if other != name and n > before[other]]
        assert not others, f"{others} ran in place of {name}, outside `with backend.falls_back():`"
