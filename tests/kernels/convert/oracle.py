"""What a conversion must give, from PyTorch's own casts."""

import math

import torch

from tests.support.tensors import as_bytes

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
FP8 = FLOATS[3:]


def name_of(value):
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None


def every_value(dtype):
    """All values of an 8- or 16-bit format. For float32, those round every rounding boundary."""
    if dtype.itemsize == 1:
        return torch.arange(256, dtype=torch.int32).to(torch.uint8).view(dtype)
    if dtype.itemsize == 2:
        return torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(dtype)
    tops = torch.arange(1 << 16, dtype=torch.int64) << 16
    halves = every_value(torch.float16).float()
    ties = ((halves[:-1] + halves[1:]) / 2).view(torch.int32)
    near = [points + step for points in (tops, tops + 0x8000, ties) for step in (-1, 0, 1)]
    return torch.cat([points.to(torch.int32) for points in near]).view(dtype)


def spread(grid, shape, block_rows, block_columns):
    """One scale for each value of a weight, block by block."""
    scales = torch.empty(shape)
    for i in range(grid.shape[-2]):
        for j in range(grid.shape[-1]):
            rows = slice(i * block_rows, (i + 1) * block_rows)
            columns = slice(j * block_columns, (j + 1) * block_columns)
            scales[..., rows, columns] = grid[..., i, j, None, None]
    return scales


def fits(wide, dtype):
    return wide.abs() <= torch.finfo(dtype).max


def assert_cast(out, wide):
    """`out` is `wide` cast as PyTorch does it, where that fits; and elsewhere is not finite."""
    out = out.cpu().flatten()
    wide = wide.flatten()
    inside = fits(wide, out.dtype)
    got, expected = (as_bytes(x).view(len(wide), -1) for x in (out, wide.to(out.dtype)))
    assert torch.equal(got[inside], expected[inside])
    beyond = wide[~inside] * (math.nan if out.dtype == torch.float8_e4m3fn else math.inf)
    torch.testing.assert_close(out.float()[~inside], beyond, equal_nan=True)
