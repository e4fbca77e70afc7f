"""Says which backends a device has, and which one the user has forced."""

import functools
import importlib.util
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from . import extension

# Best first.
BACKENDS = ("cpu", "cuda", "triton", "torch")

# Read once: a look at the environment costs as much as a small kernel.
forced_backend: ContextVar[str | None] = ContextVar(
    "shapesafe_backend",
    default=os.environ.get("SHAPESAFE_BACKEND") or None,
)


def resolve_device(device: torch.device | str | int) -> torch.device:
    """Return the device as a tensor on it would name it: `cuda` becomes `cuda:0`."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device


def why_unavailable(backend: str, device: torch.device) -> str | None:
    """Return why a backend cannot run on a device, with the fix. Return None if it can run."""
    if backend not in BACKENDS:
        return f"there is no such backend. Choose from {', '.join(BACKENDS)}"
    if backend == "torch":
        return None
    interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != ("cpu" if backend == "cpu" or interpreted else "cuda"):
        return f"it does not run on {device.type} tensors"
    if backend == "cuda" and torch.version.hip:
        return "this torch is built for ROCm, where the triton backend takes its place"
    if device.type == "cuda" and not torch.cuda.is_available():
        kind = "ROCm" if torch.version.hip else "CUDA"
        return f"torch sees no GPU. Check the driver, and that torch is a {kind} build"
    if backend == "triton":
        return _why_no_triton(interpreted)
    if extension.module is None:
        return extension.why_missing
    if backend == "cuda" and not extension.module.has_cuda:
        return f"the extension was built without CUDA. {extension.REINSTALL.format('nvcc')}"
    return None


def _why_no_triton(interpreted: bool) -> str | None:
    if importlib.util.find_spec("triton") is None:
        build = " for ROCm, which comes with torch's own wheel" if torch.version.hip else ""
        return f"Triton is missing. Install triton{build}"
    version = _triton_version()
    if version and tuple(map(int, version.split(".")[:2])) < (3, 6):
        return f"it needs Triton 3.6 or later, and this is {version}. Upgrade torch"
    if not (interpreted or os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler at run time. Install gcc or clang, or name one in CC"
    return None


@functools.cache
def _triton_version() -> str | None:
    """Return Triton's version, or None if a distribution of another name provides it."""
    from importlib import metadata

    try:
        return metadata.version("triton")
    except metadata.PackageNotFoundError:
        return None


def available_backends(device: torch.device | str | int = "cpu") -> list[str]:
    """Return the backends that are installed for a device, best first.

    On a GPU each kernel also checks a backend before its first use; `shapesafe doctor` runs those
    checks.

    Args:
        device: A device, or its name.

    Examples:
        >>> available_backends("meta")
        ['torch']
    """
    device = resolve_device(device)
    names = [name for name in BACKENDS if why_unavailable(name, device) is None]
    if device.type == "cpu" and "triton" in names:  # Only its interpreter runs here.
        names.sort(key=lambda name: name == "triton")
    return names


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force one backend in this thread. A call on a device where it cannot run is an error.

    Args:
        name: "cpu", "cuda", "triton" or "torch".

    Raises:
        ValueError: There is no backend of that name.
        RuntimeError: It is not installed.

    Examples:
        >>> with use_backend("torch"):
        ...     shapesafe.fit(torch.ones(3), 4)
        tensor([1., 1., 1., 0.])
    """
    if name not in BACKENDS:
        raise ValueError(f"There is no backend {name!r}. Choose from {', '.join(BACKENDS)}.")
    # The GPU is not named by its index, since asking for that would initialise CUDA.
    reason = why_unavailable(name, torch.device("cpu"))
    if reason and name != "cpu":
        reason = why_unavailable(name, torch.device("cuda"))
    if reason:
        raise RuntimeError(f"The {name} backend is unavailable: {reason}.")
    token = forced_backend.set(name)
    try:
        yield
    finally:
        forced_backend.reset(token)
