"""Runs `shapesafe doctor`: says what is installed, which backends work, and how to fix others."""

import torch

from .._kernels import all_kernels
from .._runtime import extension
from .._runtime.backends import BACKENDS, forced_backend, why_unavailable
from .._runtime.launch import FIXES
from . import machine


def run() -> int:
    print("Versions")
    for package, version in machine.versions().items():
        print(f"  {package:12} {version}")
    print(f"  {'extension':12} {_describe_extension()}")
    gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    others, healthy = machine.other_accelerators(), True
    absent = [] if gpus or others else [torch.device("cuda")]
    for device in [torch.device("cpu"), *gpus, *absent]:
        present = device.type == "cpu" or bool(gpus)
        print(f"\n{device}: {machine.device_name(device) if present else 'no GPU'}")
        for backend in BACKENDS:
            if backend in (("cpu", "torch") if device.type == "cpu" else ("cuda", "triton")):
                passed, verdict = _examine(backend, device)
                healthy &= passed
                print(f"  {backend:12} {verdict}")
    for name, title in others.items():
        print(f"\n{name}: {title}")
        passed, verdict = _examine("torch", torch.device(name))
        healthy &= passed
        print(f"  {'torch':12} {verdict}")
        print(f"  {'':12} shapesafe has no kernels for this device, and needs no more installed.")
    if not healthy:
        print("\nA backend failed. On a GPU the next one runs in its place. On the CPU, rebuild")
        print("shapesafe, and until then set SHAPESAFE_BACKEND=torch. If that one failed too,")
        print("reinstall torch.")
    if forced := forced_backend.get():
        reasons = [why_unavailable(forced, device) for device in [torch.device("cpu"), *gpus]]
        verdict = f"cannot run: {reasons[-1]}" if all(reasons) else "is forced on every call"
        print(f"\nSHAPESAFE_BACKEND is {forced!r}, which {verdict}.")
        healthy &= not all(reasons)
    return 0 if healthy else 1


def _describe_extension() -> str:
    module = extension.module
    if module is None:
        return "not loaded"
    features = {"CUDA": module.has_cuda, "threads": module.has_threads(), "AVX2": module.has_avx2()}
    return ", ".join(f"{'with' if has else 'without'} {name}" for name, has in features.items())


def _examine(backend: str, device: torch.device) -> tuple[bool, str]:
    """Return whether a backend is healthy, and a verdict. A missing backend is no failure."""
    if reason := why_unavailable(backend, device):
        return True, f"unavailable: {reason}."
    working, failures = [], []
    for kernel in (kernel for kernel in all_kernels() if backend in kernel.backends):
        try:
            if kernel.passes_self_check(backend, device):
                working.append(kernel.name)
            else:
                failures.append(f"WRONG: the {kernel.name} kernel gave wrong values.")
        except Exception as error:
            fix = f" {FIXES[backend]}." if backend in FIXES else ""
            failures.append(f"FAILED: the {kernel.name} kernel did not run ({error!r}).{fix}")
    lines = [f"working: {', '.join(working)}"] if working else []
    return not failures, f"\n  {'':12} ".join(lines + failures)
