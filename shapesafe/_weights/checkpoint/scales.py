"""Pairs fp8 weights with their scales, and works out which values each scale covers."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..errors import MaterializeError
from .contents import Entry
from .text import printable

_BLOCK_KEYS = ("block_structure", "block_size", "block_shape", "group_size")


class ScaleLayout(NamedTuple):
    """A weight seen as a stack of matrices, with one scale for each block of a matrix."""

    rows: int
    columns: int
    block_rows: int
    block_columns: int

    def describe(self) -> str:
        if self.block_columns >= self.columns:
            if self.block_rows >= self.rows:
                return "per-tensor"
            if self.block_rows == 1:
                return "per-row"
        return f"{self.block_rows}x{self.block_columns} block"


def scaled_key(key: str) -> str | None:
    """The key of the weight that `key` would scale, if it is spelt as a weight's scale."""
    for ending in ("weight_scale", "weight_scale_inv", "scale_weight"):
        if key.endswith(ending):
            return key[: -len(ending)] + "weight"
    return key.removesuffix("_scale_inv") if key.endswith("_scale_inv") else None


def pair_scales(entries: Mapping[str, Entry]) -> dict[str, str]:
    """The key of each fp8 weight that has a scale -> the key of that scale.

    Every spelling is a multiplier, `weight_scale_inv` too: it inverts the quantiser's scale.
    """
    pairs = {}
    for key, entry in entries.items():
        if entry.dtype.itemsize != 1 or not entry.dtype.is_floating_point:
            continue
        names = [f"{key}_scale", f"{key}_scale_inv"]
        if key == "weight" or key.endswith(".weight"):
            module = key.removesuffix("weight")
            names.append(f"{module}scale_weight")
            # A bare `scale` is a common parameter name, so it counts only as a grid of blocks.
            grid = entries.get(f"{module}scale")
            if grid is not None and len(grid.shape) == len(entry.shape) == 2:
                names.append(f"{module}scale")
        # With two spellings present the second stays unpaired, and loading refuses it.
        scale = next((name for name in names if name in entries), None)
        if scale is not None:
            pairs[key] = scale
    return pairs


def block_size_in(config: Any) -> tuple[int, int] | None:
    """The block that one scale covers, wherever a config says it; `(-1, -1)` if it says several."""
    stated = set(_stated_blocks(config, is_about_weights=False, depth=8))
    return stated.pop() if len(stated) == 1 else (-1, -1) if stated else None


def _stated_blocks(config: Any, is_about_weights: bool, depth: int) -> Iterator[tuple[int, int]]:
    pairs = config.items() if isinstance(config, dict) else [("", item) for item in config]
    for key, value in pairs:
        if key == "weight_block_size" or (is_about_weights and key in _BLOCK_KEYS):
            sizes = value.split("x") if isinstance(value, str) else value
            sizes = sizes if isinstance(sizes, list) else [1 if "group" in key else sizes, sizes]
            if len(sizes) == 2 and all(re.fullmatch("[1-9][0-9]{0,8}", str(n)) for n in sizes):
                yield int(sizes[0]), int(sizes[1])
        elif depth and isinstance(value, (dict, list)) and "activation" not in key:
            is_inside = is_about_weights or "quant" in key or "compression" in key
            yield from _stated_blocks(value, is_inside, depth - 1)


def scale_layout(name: str, weight: Entry, scale: Entry) -> ScaleLayout:
    """How `scale` covers `weight`; an error that names `name` if it cannot."""
    layout = _layout(weight.shape, scale.shape, scale.block)
    if layout is None or not scale.dtype.is_floating_point:
        raise MaterializeError(
            f"'{printable(name)}' has shape {weight.shape}, and its scale ({scale.dtype}, shape "
            f"{scale.shape}) is not one float per tensor, per row or per block of it. Dequantise "
            "the checkpoint with the library that wrote it."
        )
    return layout


def _layout(
    shape: tuple[int, ...], grid: tuple[int, ...], block: tuple[int, int] | None
) -> ScaleLayout | None:
    count, scales = math.prod(shape), math.prod(grid)
    if scales == 1 or count == 0:
        return ScaleLayout(1, max(count, 1), 1, max(count, 1))
    if shape and grid[:1] == shape[:1] and scales == shape[0]:
        return ScaleLayout(scales, count // scales, 1, count // scales)
    if len(shape) < 2 or len(grid) != len(shape) or grid[:-2] != shape[:-2]:
        return None
    stated = block or (0, 0)
    block_rows, block_columns = map(_block_size, shape[-2:], grid[-2:], stated)
    if not (block_rows and block_columns):
        return None
    return ScaleLayout(shape[-2], shape[-1], block_rows, block_columns)


def _block_size(size: int, blocks: int, stated: int) -> int:
    """The block that cuts `size` into `blocks` parts, the last maybe short; 0 if there is none.

    At most one power of two can, and it comes before an even split: 192 rows in two blocks
    are 128 and 64. If a config states a block that does not fit, the two must agree.
    """
    if blocks <= 1:
        return size * blocks
    least = -(-size // blocks)
    even = 0 if size % blocks else least
    power = 1 << (least - 1).bit_length()
    candidates = (stated, power, even) if not stated or power == even else (stated,)
    return next((n for n in candidates if n > 0 and -(-size // n) == blocks), 0)
