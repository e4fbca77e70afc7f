"""What each align call should give, from NumPy's pad and torch's interpolate alone."""

import numpy as np
import torch
import torch.nn.functional as F


def rand(*shape, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    if dtype == torch.bool:
        values = torch.randint(2, shape, generator=generator)
    elif dtype.is_complex or dtype.is_floating_point:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        values = torch.randn(shape, generator=generator, dtype=wide)
    else:
        values = torch.randint(100, shape, generator=generator)
    return values.to(dtype).to(device)


def axis_map(old, new, anchor, fill, resize):
    """For each new index the old one, or -1 for the constant."""
    if resize:
        ramp = torch.arange(old, dtype=torch.float32)[None, None]
        return F.interpolate(ramp, size=new, mode="nearest").flatten().long().numpy()
    gap = abs(new - old)
    front = {"start": 0, "center": gap // 2, "end": gap}[anchor]
    if new <= old:
        return np.arange(front, front + new)
    if isinstance(fill, str):
        mode = {"replicate": "edge", "reflect": "reflect"}[fill]
        return np.pad(np.arange(old), (front, gap - front), mode)
    return np.pad(np.arange(old), (front, gap - front), constant_values=-1)


def fitted(x, shape, anchor="center", fill="replicate", resize=None):
    """`x` at `shape`, by one gather from its flat elements. It is differentiable."""
    places = np.arange(x.numel()).reshape(x.shape)
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if old != new:
            padded = np.concatenate([places, np.full_like(places.take([0], axis), -1)], axis)
            places = padded.take(axis_map(old, new, anchor, fill, resize), axis)
    constant = torch.full((1,), 0 if isinstance(fill, str) else fill, dtype=x.dtype)
    flat = torch.cat([x.reshape(-1), constant.to(x.device)])
    index = torch.from_numpy(places % len(flat)).flatten().to(x.device)
    if x.dtype in (torch.uint16, torch.uint32, torch.uint64):  # Older torch cannot index these.
        return flat.long().index_select(0, index).view(shape).to(x.dtype)
    return flat.index_select(0, index).view(shape)


def interpolated(x, sizes, align_corners=False):
    """`x` with each axis of `sizes` resized linearly, one after another."""
    for axis, size in sizes.items():
        rows = x.movedim(axis, -1)
        flat = rows.reshape(1, -1, rows.shape[-1])
        flat = F.interpolate(flat, size, mode="linear", align_corners=align_corners)
        x = flat.view(*rows.shape[:-1], size).movedim(-1, axis)
    return x
