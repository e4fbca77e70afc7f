"""Forces a backend for a test, including the stand-ins for a GPU."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import shapesafe
from shapesafe._runtime import backends, extension, kernel
from tests.support import host_build

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda-gpu", "triton-gpu")]
ALL = [
    "cpu",
    "cpu-portable",
    "torch",
    "cuda-host",
    "triton-interpreted",
    *ON_GPU,
    pytest.param("torch-gpu", marks=pytest.mark.gpu),
]


@dataclass
class Forced:
    name: str  # As `use_backend` takes it.
    variant: str  # As the test's id shows it.
    device: torch.device

    @contextmanager
    def must_run(self):
        before = kernel.launches[self.name]
        yield
        assert kernel.launches[self.name] > before, f"the {self.name} backend did not run"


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
        before = kernel.launches.copy()
        yield Forced(name, variant, device)
        # Plain PyTorch is always allowed: it takes the tensors that no kernel may.
        assert {b for b in before if kernel.launches[b] > before[b]} <= {name, "torch"}
