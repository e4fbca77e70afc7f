"""Defines each way to get from a checkpoint to a model that is ready to run."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

import shapesafe

from .models import Model


@dataclass(frozen=True)
class Load:
    model: Model
    path: str
    dtype: torch.dtype
    device: torch.device
    is_cold: bool = False  # Whether the file is dropped from the page cache first.

    def build(self) -> nn.Module:
        return self.model.build(self.dtype)

    def build_on_meta(self) -> nn.Module:
        with torch.device("meta"):
            return self.build()


# A loader gives its model. One that leaves its preparation out of the time gives seconds too.
Loader = Callable[[Load], nn.Module | tuple[nn.Module | None, float]]


def deferred(load: Load) -> nn.Module:
    model = deferred_only(load)
    shapesafe.materialize(model, load.path, device=load.device, progress=False)
    return model


def deferred_only(load: Load) -> nn.Module:
    with shapesafe.deferred_init():
        return load.build()


def meta(load: Load, mmap: bool = False) -> nn.Module:
    model = load.build_on_meta()
    shapesafe.materialize(model, load.path, device=load.device, mmap=mmap, progress=False)
    return model


def meta_mapped(load: Load) -> nn.Module:
    return meta(load, mmap=True)


def materialize_only(load: Load, dry_run: bool = False) -> tuple[nn.Module, float]:
    model = load.build_on_meta()
    start = time.perf_counter()
    shapesafe.materialize(model, load.path, device=load.device, dry_run=dry_run, progress=False)
    return model, time.perf_counter() - start


def plan_only(load: Load) -> tuple[None, float]:
    return None, materialize_only(load, dry_run=True)[1]


def eager(load: Load) -> nn.Module:
    model = load.build()
    model.load_state_dict(load_file(load.path))
    return model.to(load.device)


def to_empty(load: Load) -> nn.Module:
    model = load.build_on_meta().to_empty(device=load.device)
    model.load_state_dict(load_file(load.path))
    return model


def assign(load: Load, **options: str) -> nn.Module:
    model = load.build_on_meta()
    state = load_file(load.path, str(load.device), **options)
    model.load_state_dict({key: x.to(load.dtype) for key, x in state.items()}, assign=True)
    return model


def assign_pread(load: Load) -> nn.Module:
    return assign(load, backend="pread")


def with_accelerate(load: Load) -> nn.Module:
    from accelerate import init_empty_weights, load_checkpoint_in_model

    with init_empty_weights():
        model = load.build()
    load_checkpoint_in_model(model, load.path, {"": str(load.device)}, dtype=load.dtype)
    return model


def from_pretrained(load: Load) -> nn.Module:
    placement = {} if load.device.type == "cpu" else {"device_map": str(load.device)}
    return load.model.transformers_class().from_pretrained(
        os.path.dirname(load.path), torch_dtype=load.dtype, **placement
    )


def bare_read(load: Load) -> tuple[None, float]:
    """Read the file into one new block on torch's number of threads, and do nothing else."""
    start = time.perf_counter()
    size, step = os.path.getsize(load.path), 16 << 20
    # NumPy asks for huge pages under a block this large.
    memory = np.empty(size, np.uint8).data
    with open(load.path, "rb") as file, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        starts = range(0, size, step)
        done = sum(pool.map(lambda i: os.preadv(file.fileno(), [memory[i : i + step]], i), starts))
    if done != size:
        raise OSError(f"read {done} of the {size} bytes of {load.path}")
    return None, time.perf_counter() - start


def pinned_copy(load: Load) -> tuple[None, float]:
    """Copy as many bytes as the file has from pinned memory to the GPU."""
    size = os.path.getsize(load.path)
    pinned = torch.zeros(min(size, 256 << 20), dtype=torch.uint8, pin_memory=True)
    out = pinned.to(load.device)
    start = time.perf_counter()
    for done in range(0, size, len(pinned)):
        out[: size - done].copy_(pinned[: size - done], non_blocking=True)
    torch.cuda.synchronize(load.device)
    return None, time.perf_counter() - start
