"""Recognises quantised checkpoints, and works out which fp8 values each scale covers."""

import functools
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._runtime.text import printable
from ..errors import MaterializeError
from .contents import BlockSizes, Checkpoint, Entry
from .folders import CONFIG, QUANT_CONFIG, read_config

# The ending of a key -> (the scheme, the ending of a second key that must stand beside it).
_MARKS = {
    ".quant_state.bitsandbytes__nf4": ("bitsandbytes 4-bit (nf4)", ""),
    ".quant_state.bitsandbytes__fp4": ("bitsandbytes 4-bit (fp4)", ""),
    ".absmax": ("bitsandbytes 4-bit", ".quant_map"),
    ".SCB": ("bitsandbytes 8-bit", ".weight"),
    "._data._data": ("quanto", "._scale"),
    "._data": ("quanto", "._scale"),
    ".qweight": ("GPTQ or AWQ", ".scales"),
    ".weight_packed": ("compressed-tensors", ".weight_scale"),
}
# The others keep ordinary buffers, which load into a model that was built for them.
_REFUSED = ("bitsandbytes", "quanto")

_BLOCK_KEYS = ("block_structure", "block_size", "block_shape", "group_size")


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 and dtype.is_floating_point


def _schemes(checkpoint: Checkpoint) -> dict[str, str]:
    """Return each quantisation scheme in use, with one key that shows it."""
    endings = tuple(ending[1:] for ending in _MARKS)
    found: dict[str, str] = {}
    for key in [key for key in checkpoint.entries if key.endswith(endings)]:
        for ending, (scheme, partner) in _MARKS.items():
            if f".{key}".endswith(ending):
                beside = (f".{key}".removesuffix(ending) + partner)[1:]
                if not partner or beside in checkpoint.entries:
                    found.setdefault(scheme, key)
    return {s: key for s, key in found.items() if not any(o.startswith(f"{s} ") for o in found)}


def refuse_quantised(checkpoint: Checkpoint) -> None:
    """Refuse weights whose stored numbers mean nothing without their library."""
    schemes = {s: key for s, key in _schemes(checkpoint).items() if s.startswith(_REFUSED)}
    schemes.update({f"packed {packed.format}": key for key, packed in checkpoint.packed.items()})
    for scheme, key in schemes.items():
        raise MaterializeError(
            f"{checkpoint.name} is a {scheme} checkpoint (it has '{printable(key)}'): its "
            "numbers are codes, not weights. Load it with the library that wrote it, or use the "
            "model's unquantised or fp8 release."
        )


def describe_quantisation(checkpoint: Checkpoint) -> list[str]:
    """Return one phrase for each kind of quantisation in `checkpoint`."""
    entries = checkpoint.entries
    kinds = Counter(packed.format for packed in checkpoint.packed.values())
    scale_keys = set(checkpoint.scales.values())
    for key, entry in entries.items():
        if entry.dtype.itemsize != 1 or key in scale_keys or key in checkpoint.packed:
            continue
        if key in checkpoint.scales:
            try:
                layout = scale_layout(key, entry, entries[checkpoint.scales[key]]).describe()
            except MaterializeError:
                layout = "unrecognised"
            kinds[f"fp8 with {layout} scales"] += 1
        elif entry.dtype.is_floating_point:
            kinds["fp8 with no scale"] += 1
        elif f"{key}_scale" in entries:
            kinds["8-bit integers with scales"] += 1
    counted = [
        f"{kind} ({n:,} {'tensor' if n == 1 else 'tensors'})" for kind, n in kinds.most_common()
    ]
    return [*_schemes(checkpoint), *counted]


class ScaleLayout(NamedTuple):
    """Describes a weight as a stack of matrices, with one scale for each block of a matrix."""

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
    """Return the key of the weight that `key` would scale, if it is spelt as a weight's scale."""
    for ending in ("weight_scale", "weight_scale_inv", "scale_weight"):
        if key.endswith(ending):
            return key[: -len(ending)] + "weight"
    return key.removesuffix("_scale_inv") if key.endswith("_scale_inv") else None


def pair_scales(entries: Mapping[str, Entry]) -> dict[str, str]:
    """Return the key of each scale, by the key of its fp8 weight.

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


def with_block_sizes(
    entries: Mapping[str, Entry], pairs: Mapping[str, str], folders: Sequence[str]
) -> dict[str, Entry]:
    """Return each scale that is a grid, with what the configs and the other grids say of it."""
    grids = {key: entries[weight].shape for weight, key in pairs.items() if entries[key].shape[1:]}
    shapes = {(shape, entries[key].shape) for key, shape in grids.items()}
    evident = frozenset(side for each in shapes for side in _evident_sides(*each))
    sizes_in = functools.cache(lambda *places: _sizes_in(places)._replace(evident=evident))
    found = {}
    for key in grids:
        own = {os.path.dirname(os.path.abspath(file.path)) for file in entries[key].files}
        above = [folder for folder in folders if any(x.startswith(folder + os.sep) for x in own)]
        found[key] = entries[key]._replace(block=sizes_in(*sorted(own), *above))
    return found


def _sizes_in(folders: Sequence[str]) -> BlockSizes:
    stated: set[tuple[int, int]] = set()
    try:
        for folder in folders:
            for name in CONFIG, QUANT_CONFIG:
                config, path = read_config(folder, name), os.path.join(folder, name)
                stated.update(_stated_blocks(path, config, name == QUANT_CONFIG, depth=8))
    except MaterializeError as error:
        return BlockSizes(problem=str(error))
    return BlockSizes(frozenset(stated))


def _stated_blocks(
    path: str, config: Any, is_about_weights: bool, depth: int
) -> Iterator[tuple[int, int]]:
    pairs = config.items() if isinstance(config, dict) else [("", item) for item in config]
    for key, value in pairs:
        if key == "weight_block_size" or (is_about_weights and key in _BLOCK_KEYS):
            if value not in (None, -1, 0, []):
                yield _parsed_block(path, key, value)
        elif depth and isinstance(value, (dict, list)) and "activation" not in key:
            is_inside = is_about_weights or "quant" in key or "compression" in key
            yield from _stated_blocks(path, value, is_inside, depth - 1)


def _parsed_block(path: str, key: str, value: object) -> tuple[int, int]:
    sizes = value.split("x") if isinstance(value, str) and "x" in value else value
    sizes = sizes if isinstance(sizes, list) else [1 if "group" in key else sizes, sizes]
    found = [re.fullmatch(r"\s*([1-9][0-9]{0,8})(\.0)?\s*", str(size)) for size in sizes]
    if len(found) != 2 or not (found[0] and found[1]):
        raise MaterializeError(
            f"{printable(path)} gives {key} as {printable(repr(value), 40)}. Write it in whole "
            "numbers, as in [128, 128]."
        )
    return int(found[0][1]), int(found[1][1])


def scale_layout(name: str, weight: Entry, scale: Entry) -> ScaleLayout:
    """Return how `scale` covers `weight`, or raise an error that names `name`."""
    shape, known = weight.shape, scale.block or BlockSizes()
    layouts = _layouts(shape, _grid_of(shape, scale.shape), known)
    if len(layouts) == 1 and scale.dtype.is_floating_point:
        return layouts[0]
    if known.problem and scale.dtype.is_floating_point:
        problem = f"needs the size of a block from the config. But {known.problem}"
    elif len(layouts) > 1:
        problem = (
            f"may be one per block of {' or '.join(f'{x[2]}x{x[3]}' for x in layouts[:4])}. State "
            f"the size once in a {CONFIG} beside the file, as in "
            '{"quantization_config": {"weight_block_size": [128, 128]}}.'
        )
    else:
        problem = (
            "is not one float per tensor, per row or per block of it. Dequantise the checkpoint "
            "with the library that wrote it."
        )
    raise MaterializeError(
        f"'{printable(name)}' has shape {shape}, and its scale ({scale.dtype}, shape "
        f"{scale.shape}) {problem}"
    )


def _layouts(shape: tuple[int, ...], grid: tuple[int, ...], known: BlockSizes) -> list[ScaleLayout]:
    """Return each way in which a scale of shape `grid` may cover a weight."""
    count, scales = math.prod(shape), math.prod(grid)
    if scales == 1 or count == 0:
        return [ScaleLayout(1, max(count, 1), 1, max(count, 1))]
    if shape and grid[:1] == shape[:1] and scales == shape[0]:
        return [ScaleLayout(scales, count // scales, 1, count // scales)]
    if known.problem or not _is_grid(shape, grid):
        return []
    evident = known.evident | _evident_sides(shape, grid)
    rows, columns = (
        _sides(shape[axis], grid[axis], {block[axis] for block in known.stated}, evident)
        for axis in (-2, -1)
    )
    blocks = list(itertools.product(rows, columns))
    if not known.stated and 1 not in grid[-2:] and 1 in (len(rows), len(columns)):
        blocks = [block for block in blocks if block[0] == block[1]] or blocks
    return [ScaleLayout(shape[-2], shape[-1], *block) for block in blocks]


def _grid_of(shape: tuple[int, ...], grid: tuple[int, ...]) -> tuple[int, ...]:
    """Drop the axes of size one that a quantiser keeps for the inside of a block."""
    if len(grid) == len(shape) + 1 and grid[-1] == 1:
        return grid[:-1]
    if len(grid) == len(shape) + 2 >= 4 and grid[-3] == grid[-1] == 1:
        return *grid[:-3], grid[-2]
    return grid


def _is_grid(shape: tuple[int, ...], grid: tuple[int, ...]) -> bool:
    return len(shape) >= 2 and len(grid) == len(shape) and grid[:-2] == shape[:-2] and all(grid)


def _fitting(size: int, blocks: int, sides: Collection[int]) -> list[int]:
    """Return the `sides` that cut `size` into `blocks` parts, of which the last may be short."""
    return sorted(side for side in set(sides) if side > 0 and -(-size // side) == blocks)


def _usual_sides(size: int, blocks: int) -> tuple[int, int]:
    """Return the least power of two that is large enough, and the even split or else 0."""
    least = -(-size // blocks)
    return 1 << (least - 1).bit_length(), 0 if size % blocks else least


def _evident_sides(shape: tuple[int, ...], grid: tuple[int, ...]) -> frozenset[int]:
    """Return the sides of a block that this scale shows: an even split that has no rival."""
    grid = _grid_of(shape, grid)
    axes = zip(shape[-2:], grid[-2:], strict=True) if _is_grid(shape, grid) else ()
    found = [_fitting(n, k, _usual_sides(n, k)) for n, k in axes if 1 < k < n and n % k == 0]
    return frozenset(sides[0] for sides in found if len(sides) == 1)


def _sides(size: int, blocks: int, stated: set[int], evident: Collection[int]) -> list[int]:
    """Return the sides that a block may have on one axis. More than one would be a guess."""
    if blocks == 1:
        return [size]
    power, even = _usual_sides(size, blocks)
    if stated:  # If none of them fits, only an even split into a power of two is believed.
        fitting = _fitting(size, blocks, stated)
        return [even] if power == even and (even in fitting or not fitting) else fitting
    shown = _fitting(size, blocks, evident)
    if shown:
        return [even] if even in shown else shown
    usual = _fitting(size, blocks, (power, even))
    # Kernels for fp8 take multiples of 16, so no other split is a rival to a power of two.
    return [power] if power in usual and even % 16 else usual
