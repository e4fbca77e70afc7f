"""Small checkpoints, and the shortest way to load them."""

import os
import threading
from contextlib import contextmanager

import torch
from safetensors.torch import save_file

from shapesafe._weights.checkpoint.sources import open_checkpoint
from shapesafe._weights.read.jobs import Request
from shapesafe._weights.read.reader import load


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def save(tensors, folder, kind="safetensors"):
    """`tensors` as a source of this kind."""
    if kind == "mapping":
        return tensors
    path = folder / f"weights.{kind}"
    (save_file if kind == "safetensors" else torch.save)(tensors, path)
    return path


def requests_for(checkpoint, dtype=None, region=None):
    """One for each entry but the scales. `dtype` applies to the floats."""
    entries, scales = checkpoint.entries, checkpoint.scales
    return [
        Request(
            key,
            entry,
            dtype if dtype and entry.dtype.is_floating_point else entry.dtype,
            entries[scales[key]] if key in scales else None,
            region,
        )
        for key, entry in entries.items()
        if key not in scales.values()
    ]


def load_all(source, dtype=None, region=None, **options):
    with open_checkpoint(source) as checkpoint:
        requests = requests_for(checkpoint, dtype, region)
        return dict(zip([r.name for r in requests], load(requests, **options), strict=True))


def copying(backend):
    """Triton leaves copies to the reference. Loading a float32 scale is one."""
    return backend.falls_back(backend.name == "triton")


@contextmanager
def nothing_left_open(folder):
    """The block must end with no new thread, and no file of `folder` open."""
    threads = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= threads
    if os.path.isdir("/proc/self/fd"):
        paths = [os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")]
        assert not [path for path in paths if path.startswith(str(folder))]
