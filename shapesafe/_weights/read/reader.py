"""Reads requested tensors into new memory, or maps them, and shows a progress bar."""

import functools
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from ..._kernels.convert.native import advise_outputs
from ..._kernels.convert.plan import ReadError
from ..._runtime.backends import resolve_device
from ..._runtime.tensors import new_output
from ..._runtime.text import printable, some
from ..checkpoint.contents import MOST_OPEN_FILES, DataFile
from ..errors import MaterializeError
from .jobs import (
    Request,
    Scales,
    by_few_files,
    check_request,
    jobs_for,
    make_scale,
    run_on_host,
    with_parts,
)

_CPU = torch.device("cpu")

# A load that ends sooner than this shows no bar, and never imports rich.
PATIENCE_SECONDS = 1.0
_REDRAW_SECONDS = 0.1


def load(
    requests: Sequence[Request],
    *,
    device: torch.device | str = "cpu",
    mmap: bool = False,
    progress: bool | None = None,
) -> list[Tensor]:
    """Return a new contiguous tensor on `device` for each request, in order.

    Each owns its memory. With `mmap`, those that stay on the CPU just as they are stored map
    their file instead. `progress=None` shows a bar for a long load on a terminal.
    """
    device = resolve_device(device)
    for request in with_parts(requests):
        check_request(request)
    mapped = map_requests(requests) if mmap and device == _CPU else {}
    rest = [x for index, x in enumerate(requests) if index not in mapped] if mapped else requests
    sizes = (math.prod(request.shape) * request.entry.dtype.itemsize for request in rest)
    with torch.no_grad(), progress_bar(sizes, progress) as advance:
        if device.type in ("cpu", "cuda"):
            read = iter(_stream(rest, device, advance))
        else:  # No kernel runs there, so each tensor passes through host memory.
            read = (_stream([request], _CPU, advance)[0].to(device) for request in rest)
        if not mapped:
            return list(read)
        return [mapped[index] if index in mapped else next(read) for index in range(len(requests))]


def load_one(request: Request, device: torch.device = _CPU, mmap: bool = False) -> Tensor:
    """Return the tensor for one request, with no progress bar."""
    return load([request], device=device, mmap=mmap, progress=False)[0]


def _stream(
    requests: Sequence[Request], device: torch.device, advance: Callable[[int], None]
) -> list[Tensor]:
    scales = _load_scales(requests, device)
    # All at once, so that a model that does not fit fails before anything is read.
    tensors = [new_output(shape := r.shape, _strides(shape), r.dtype, device) for r in requests]
    try:
        _read_into(tensors, requests, scales, device, advance)
    except BaseException as error:
        # A notebook keeps the last traceback, which would keep a whole model's memory with it.
        traceback.clear_frames(error.__traceback__)
        tensors.clear()
        raise
    return tensors


@functools.lru_cache(maxsize=256)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def _read_into(
    tensors: list[Tensor],
    requests: Sequence[Request],
    scales: Scales,
    device: torch.device,
    advance: Callable[[int], None],
) -> None:
    flags = torch.zeros(len(requests), dtype=torch.int32, device=device)
    # A disk reads fastest from the start of a file to its end.
    files: dict[DataFile, int] = {}
    positions = []
    for request in requests:
        position, entry = 0, request.entry
        for file in entry.files:
            number = files.setdefault(file, len(files) + 1)
            position = position or number << 63 | entry.offset
        positions.append(position)
    jobs = (
        job
        for tag in sorted(range(len(requests)), key=positions.__getitem__)
        for job in jobs_for(requests[tag], tensors[tag], tag, scales)
    )
    groups = [jobs] if len(files) < MOST_OPEN_FILES else by_few_files(jobs)
    try:
        if device.type == "cuda":
            from .gpu import Gpu, run_on_gpu

            for group in groups:
                run_on_gpu(group, flags, advance, Gpu(device))
        else:
            advise_outputs(tensors)
            for group in groups:
                run_on_host(group, flags, advance)
    except ReadError as error:
        error.__traceback__ = error.__cause__ = error.__context__ = None
        tag, code = error.args
        raise MaterializeError(_explain_read(requests[tag], code)) from None
    for file in files:
        file.check_unchanged()
        file.close_until_needed()
    if flagged := flags.nonzero().flatten().tolist():
        raise MaterializeError(_explain_range([requests[tag] for tag in flagged]))


def _load_scales(requests: Sequence[Request], device: torch.device) -> Scales:
    parts = (part for part in with_parts(requests) if part.scale is not None)
    scaled = {(id(part.entry), id(part.scale)): part for part in parts}
    if not scaled:
        return {}
    wanted = [
        Request(f"{x.name} (its scale)", x.scale, torch.float32) for x in scaled.values() if x.scale
    ]
    grids = load(wanted, device=device, progress=False)
    finite = torch.stack([grid.isfinite().all() for grid in grids]).tolist()
    scales = {}
    for (key, part), grid, is_finite in zip(scaled.items(), grids, finite, strict=True):
        if not is_finite:
            raise MaterializeError(
                f"The scale of '{printable(part.name)}' holds NaN or infinity, which "
                "would spread to the weights. Quantise the model again."
            )
        scales[key] = make_scale(part, grid)
    return scales


def _explain_read(request: Request, code: int) -> str:
    name, file = printable(request.name), some([file.name for file in request.entry.files], 2)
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


def map_requests(requests: Sequence[Request]) -> dict[int, Tensor]:
    """Map each tensor that needs its bytes as they are, and return them by request index."""
    wanted: dict[DataFile, list[tuple[int, int, int]]] = {}
    for index, request in enumerate(requests):
        entry = request.entry
        as_stored = request.dtype == entry.dtype and request.scale is None
        if entry.file is None or entry.fetch or not as_stored or 0 in request.shape:
            continue
        starts, length = request.runs()
        width = entry.dtype.itemsize
        if len(starts) == 1 and entry.offset % width == 0:
            begin = entry.offset + starts[0] * width
            wanted.setdefault(entry.file, []).append((begin, begin + length * width, index))

    mapped = {}
    for file, ranges in wanted.items():
        file.check_unchanged()
        # Torch maps by path alone, and only by one that is UTF-8.
        if not (file.is_at_path() and file.path.isprintable()):
            continue
        storage = torch.UntypedStorage.from_file(file.path, False, file.size)
        taken = 0
        for begin, end, index in sorted(ranges):
            if begin >= taken:  # Two weights over the same bytes would be tied by accident.
                tensor = torch.empty(0, dtype=requests[index].dtype, device="cpu")
                mapped[index] = tensor.set_(storage[begin:end]).resize_(requests[index].shape)
                taken = end
    return mapped


@contextmanager
def progress_bar(sizes: Iterable[int], wanted: bool | None) -> Iterator[Callable[[int], None]]:
    """Yield `advance(nbytes)`. With `wanted=None`, only a long load on a terminal shows a bar."""
    if wanted is None and not (hasattr(sys.stderr, "isatty") and sys.stderr.isatty()):
        wanted = False
    total = 0 if wanted is False else sum(sizes)
    bar: Any = None
    done = 0
    next_draw = monotonic() + (0 if wanted else PATIENCE_SECONDS)

    def advance(nbytes: int) -> None:
        nonlocal bar, done, next_draw
        done = min(done + nbytes, total)
        if not total or (monotonic() < next_draw and (bar is None or done < total)):
            return
        if bar is None:
            bar = _make_bar(total, transient=not wanted)
            bar.start()
        bar.update(bar.task_ids[0], completed=done, refresh=True)
        next_draw = monotonic() + _REDRAW_SECONDS

    try:
        advance(0)
        yield advance
    finally:
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)
            bar.stop()


def _make_bar(total: int, transient: bool) -> Any:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        "Loading weights",
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(file=sys.stderr),
        transient=transient,
        # Drawn between batches by the loading thread: no thread of its own, no stream replaced.
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("", total=total)
    return bar
