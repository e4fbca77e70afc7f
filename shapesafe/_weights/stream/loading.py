"""Turns requests into tensors."""

from __future__ import annotations

import math
import os
import traceback
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..._kernels.convert import Job, ReadError, Scale, native
from ..._runtime.backends import resolve_device
from ..checkpoint import printable, some
from ..errors import MaterializeError
from .host import run_on_host
from .jobs import check_convertible, jobs_for, make_scale
from .mapping import map_requests
from .pipeline import Gpu, run_on_gpu
from .progress import progress_bar
from .regions import region_shape
from .request import Request

_CPU = torch.device("cpu")


def load(
    requests: Sequence[Request],
    *,
    device: torch.device | str = "cpu",
    mmap: bool = False,
    progress: bool | None = None,
) -> list[Tensor]:
    """A new contiguous tensor on `device` for each request, in order.

    Each owns its memory. With `mmap`, those that stay on the CPU just as they are stored map
    their file instead. `progress=None` shows a bar for a long load on a terminal.
    """
    device = resolve_device(device)
    shapes = []
    for request in requests:
        check_convertible(request)
        shapes.append(region_shape(request))
    mapped = map_requests(requests, shapes) if mmap and device == _CPU else {}
    if mapped:
        requests = [r for slot, r in enumerate(requests) if slot not in mapped]
        shapes = [shape for slot, shape in enumerate(shapes) if slot not in mapped]
    total = sum(
        math.prod(s) * r.entry.dtype.itemsize for r, s in zip(requests, shapes, strict=True)
    )

    with torch.no_grad(), progress_bar(total, progress if total else False) as advance:
        if device.type in ("cpu", "cuda"):
            tensors = _stream(requests, shapes, device, advance)
        else:  # No kernel runs there, so each tensor passes through host memory.
            tensors = [
                _stream([request], [shape], _CPU, advance)[0].to(device)
                for request, shape in zip(requests, shapes, strict=True)
            ]
    if not mapped:
        return tensors
    read = iter(tensors)
    return [mapped[i] if i in mapped else next(read) for i in range(len(mapped) + len(tensors))]


def _stream(
    requests: Sequence[Request],
    shapes: Sequence[tuple[int, ...]],
    device: torch.device,
    advance: Callable[[int], None],
) -> list[Tensor]:
    scales = _load_scales(requests, device)
    # All at once, so that a model that does not fit fails before anything is read.
    tensors = [
        torch.empty(shape, dtype=request.dtype, device=device)
        for request, shape in zip(requests, shapes, strict=True)
    ]
    try:
        _fill(requests, tensors, scales, device, advance)
    except BaseException as error:
        # A notebook keeps the last traceback, which would keep a whole model's memory with it.
        traceback.clear_frames(error.__traceback__)
        tensors.clear()
        raise
    return tensors


def _fill(
    requests: Sequence[Request],
    tensors: list[Tensor],
    scales: dict[int, Scale],
    device: torch.device,
    advance: Callable[[int], None],
) -> None:
    flags = torch.zeros(len(requests), dtype=torch.int32, device=device)
    # A disk reads fastest from the start of a file to its end.
    files = {file: i for i, file in enumerate(dict.fromkeys(r.entry.file for r in requests))}
    places = [files[r.entry.file] << 63 | r.entry.offset for r in requests]

    def jobs() -> Iterator[Job]:
        for slot in sorted(range(len(requests)), key=places.__getitem__):
            if tensors[slot].numel():
                yield from jobs_for(requests[slot], tensors[slot], slot, scales.get(slot))

    try:
        if device.type == "cuda":
            run_on_gpu(jobs(), flags, advance, Gpu(device))
        else:
            native.advise_outputs(tensors)
            run_on_host(jobs(), flags, advance)
    except ReadError as error:
        error.__traceback__ = error.__cause__ = error.__context__ = None
        raise MaterializeError(_explain_read(requests[error.slot], error.code)) from None
    for file in files:
        if file is not None:
            file.check_unchanged()
    flagged = flags.nonzero().flatten().tolist()
    if flagged:
        raise MaterializeError(_explain_range([requests[slot] for slot in flagged]))


def _load_scales(requests: Sequence[Request], device: torch.device) -> dict[int, Scale]:
    """The scale of each request that has one, by its place in `requests`."""
    scaled = {
        slot: Request(f"{request.name} (its scale)", request.scale, torch.float32)
        for slot, request in enumerate(requests)
        if request.scale is not None
    }
    if not scaled:
        return {}
    grids = load(list(scaled.values()), device=device, progress=False)
    finite = torch.stack([grid.isfinite().all() for grid in grids]).tolist()
    scales = {}
    for slot, grid, is_finite in zip(scaled, grids, finite, strict=True):
        if not is_finite:
            raise MaterializeError(
                f"The scale of '{printable(requests[slot].name)}' holds NaN or infinity, which "
                "would spread to the weights. Quantise the model again."
            )
        scales[slot] = make_scale(requests[slot], grid)
    return scales


def _explain_read(request: Request, code: int) -> str:
    assert request.entry.file is not None
    name, file = printable(request.name), request.entry.file.name
    if code:
        return f"Reading '{name}' from {file} failed: {os.strerror(code)}. Check its disk."
    return (
        f"Short read: {file} ends inside '{name}'. It was truncated after its header was read; "
        "if another program is writing it, wait for that to finish."
    )


def _explain_range(requests: Sequence[Request]) -> str:
    request, dtype = requests[0], requests[0].dtype
    scaled = ", once scaled," if request.scale is not None else ""
    if dtype.is_floating_point or dtype.is_complex:
        wider = "torch.bfloat16 or torch.float32" if dtype.itemsize < 4 else "torch.float64"
        wider = "torch.float32" if dtype == torch.bfloat16 else wider
        problem = (
            f"a finite value that{scaled} is out of the range of {dtype}, whose largest is "
            f"{torch.finfo(dtype).max:g}: the cast would overflow. Load it as {wider}."
        )
    else:
        problem = (
            f"a value that is out of the range of {dtype}, or is not a whole number. "
            f"The checkpoint has it as {request.entry.dtype}; keep that dtype."
        )
    others = some([other.name for other in requests[1:]])
    also = f" Also out of range: {others}." if others else ""
    return f"'{printable(request.name)}' holds {problem}{also}"
