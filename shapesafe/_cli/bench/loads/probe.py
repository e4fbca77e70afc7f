"""Times one load, in the process that was started for it."""

from __future__ import annotations

import hashlib
import mmap
import os
import time
from collections.abc import Iterable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from ...._runtime.backends import use_backend
from ...._runtime.kernel import launches
from ...._runtime.launch import backend_for
from ..case import WrongResult
from .loaders import Load, Loader, from_pretrained


class Sample(NamedTuple):
    seconds: float
    peak_bytes: int  # Resident, above what the imports left.
    mapped: bool  # Whether any weight is still the file's own pages.
    digest: str | None


def probe(
    loader: Loader, load: Load, backend: str | None, with_digest: bool, idle: float = 0
) -> Sample:
    on_gpu = load.device.type == "cuda"
    if on_gpu:  # The context costs every loader the same, and far more than a small load.
        torch.zeros(1, device=load.device).item()
        if backend:  # Loading a backend, with its self-check, counts as importing.
            from ...._kernels.convert import CONVERT

            with use_backend(backend):
                backend_for(CONVERT, load.device)
    if load.is_cold:
        with open(load.path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    time.sleep(idle)
    before = status_bytes("VmRSS")
    with use_backend(backend) if backend else nullcontext():
        start = time.perf_counter()
        result = loader(load)
        returned = time.perf_counter()
    model, seconds = result if isinstance(result, tuple) else (result, returned - start)
    if on_gpu:
        torch.cuda.synchronize(load.device)
        seconds += time.perf_counter() - returned

    state = {} if model is None else model.state_dict()
    ranges = _mappings_of(load.path) if load.path else []
    mapped = [x for x in state.values() if any(x.data_ptr() in span for span in ranges)]
    start = time.perf_counter()
    for tensor in mapped:  # A mapped weight is not usable until its pages are in.
        _as_bytes(tensor)[:: mmap.PAGESIZE].sum()
    seconds += time.perf_counter() - start

    peak = status_bytes("VmHWM") - before
    ran = {name for name, count in launches().items() if count}
    # Triton leaves copies to the reference, so a load with no cast never reaches it.
    if backend and not (ran == {backend} or (backend == "triton" and ran <= {backend, "torch"})):
        raise WrongResult(f"the {backend} backend was forced, but {', '.join(ran) or 'none'} ran")
    return Sample(
        seconds, peak, bool(mapped), _digest(state.items()) if with_digest and state else None
    )


def expected_digest(load: Load) -> str:
    """Return the file's digest, as the safetensors library reads it and PyTorch casts it."""
    if load.model.kind == "mixtral":
        return _digest(from_pretrained(load).state_dict().items())
    return _digest((key, x.to(load.dtype)) for key, x in load_file(load.path).items())


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _digest(state: Iterable[tuple[str, Tensor]]) -> str:
    """Return each tensor's name, dtype, shape and sum of bits, which any value changes."""
    lines = []
    for key, tensor in state:
        data = _as_bytes(tensor).cpu().numpy()
        whole = len(data) // 8 * 8
        total = data[:whole].view("u8").sum(), data[whole:].tobytes()
        lines.append(repr((key, tensor.dtype, tensor.shape, total)))
    return hashlib.sha256(repr(sorted(lines)).encode()).hexdigest()


def status_bytes(field: str) -> int:
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def _mappings_of(path: str) -> list[range]:
    with open("/proc/self/maps") as lines:
        spans = [line.split()[0] for line in lines if os.path.realpath(path) in line]
    return [range(*(int(address, 16) for address in span.split("-"))) for span in spans]
