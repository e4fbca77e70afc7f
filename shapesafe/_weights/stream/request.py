"""What a caller asks of a load."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..checkpoint import Entry


@dataclass(slots=True, eq=False)
class Request:
    """One tensor to make from `entry`. `name` is what errors call it."""

    name: str
    entry: Entry
    dtype: torch.dtype
    # Multiplied in, in float32. It is the whole tensor's scale, even with a region.
    scale: Entry | None = None
    # (offset, length) on every axis: the part to load. It may be empty.
    region: tuple[tuple[int, int], ...] | None = None
