"""Describes the machine and the installed versions."""

import os
import platform
from importlib import metadata

import torch

from .. import __version__


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    try:
        with open("/proc/cpuinfo") as lines:
            return next(x.partition(":")[2].strip() for x in lines if x.startswith("model name"))
    except (OSError, StopIteration):
        return platform.processor() or platform.machine()


def other_accelerators() -> dict[str, str]:
    """Return a title for each device that torch can use here, other than CUDA's and ROCm's."""
    titles = {"mps": "Apple's GPU", "xpu": "Intel's GPU"}
    return {name: title for name, title in titles.items() if getattr(torch, name).is_available()}


def describe(device: torch.device) -> dict[str, str]:
    described = {
        "device": device.type,
        "name": device_name(device),
        "system": f"{platform.system()} {platform.machine()}",
        "cores": str(os.cpu_count()),
        "threads": str(torch.get_num_threads()),
        "simd": torch.backends.cpu.get_cpu_capability(),
    }
    settings = ("SHAPESAFE_HUGE_PAGES", "THP_MEM_ALLOC_ENABLE")
    return described | {name: os.environ[name] for name in settings if name in os.environ}


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    found["shapesafe"] = __version__
    for package in ("triton", "safetensors"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    if torch.version.hip:
        return found | {"rocm": torch.version.hip}
    return found | {"cuda": torch.version.cuda or "none"}
