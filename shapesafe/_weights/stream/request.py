"""One tensor that the streamer is asked for, and what it refuses before it reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.tensors import describe
from ..._runtime.text import printable
from ..._runtime.torch_private.tensor_objects import is_wrapper
from ..checkpoint.contents import Entry, runs_of_box
from ..errors import MaterializeError

# (offset, length) on every axis. It may be empty.
Region = tuple[tuple[int, int], ...]


class Request(NamedTuple):
    """A tensor to make from `entry`, or from one region of it. `name` is what errors call it."""

    name: str
    entry: Entry
    dtype: torch.dtype
    # Multiplied in, in float32. It is the whole tensor's scale, even with a region.
    scale: Entry | None = None
    region: Region | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape if self.region is None else tuple(n for _, n in self.region)

    def runs(self) -> tuple[list[int], int]:
        """The flat index in the entry at which each run of values starts, and a run's length."""
        shape = self.entry.shape
        return runs_of_box(shape, self.region or [(0, size) for size in shape])

    def parts(self) -> list["Request"]:
        """Itself, and each part of it that is known before it is read."""
        parts = self.entry.assembly.parts if self.entry.assembly else ()
        return [self, *(Request(self.name, entry, self.dtype, scale) for entry, scale in parts)]


def check_request(request: Request) -> None:
    """Refuse a request that no amount of reading could satisfy."""
    entry, dtype, region = request.entry, request.dtype, request.region
    if entry.dtype.is_complex and not dtype.is_complex:
        problem = f"is complex, and {dtype} would drop its imaginary part"
    elif request.scale is not None and not dtype.is_floating_point:
        problem = f"has a scale, so it cannot become {dtype}. Load it as a float"
    else:
        problem = "" if entry.tensor is None else _why_no_values(entry.tensor)
    if problem:
        raise MaterializeError(f"'{printable(request.name)}' {problem}.")
    if region is not None and not _lies_in(entry.shape, region):
        raise ValueError(
            f"The region {region} is not an (offset, length) inside each axis of "
            f"'{printable(request.name)}', whose shape is {entry.shape}."
        )


def _why_no_values(tensor: Tensor) -> str:
    if tensor.is_meta:
        return "is a meta tensor in the source, so it has no values. Save a model that has some"
    if tensor.is_quantized:
        return "is a quantised tensor. Call dequantize() on it first"
    if is_wrapper(tensor):
        return (
            f"is a {type(tensor).__name__}, which holds no values of its own. Make it an ordinary "
            "tensor first, as full_tensor() or dequantize() does"
        )
    try:
        if tensor.layout is torch.strided:
            describe([tensor.as_subclass(Tensor)])
    except RuntimeError:
        return (
            "has no values: its storage has been freed or shrunk, as FSDP does between passes. "
            "Use it while it is whole, or clone it first"
        )
    return ""


def _lies_in(shape: tuple[int, ...], region: Region) -> bool:
    # An empty shard may start anywhere: the last rank's often starts past the end.
    return len(region) == len(shape) and all(
        length == 0 or 0 <= offset < offset + length <= size
        for (offset, length), size in zip(region, shape, strict=True)
    )
