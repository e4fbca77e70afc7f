"""Shows a checkpoint's values to other code as deferred tensors, and reads off what it did.

A value that the code only moves still streams from the file. One that it computes is computed
later, from its recorded steps.
"""

import torch
from torch import Tensor

from ..._runtime.torch_private.dispatch import no_torch_function
from ..checkpoint.contents import Assembly, Entry, Run
from ..deferred.history import Ref, Step, ref_of
from ..deferred.operators import produced_by
from ..deferred.replay import is_defined, replay, steps_of
from ..plan.plan import Source
from ..stream.loading import load_one
from ..stream.request import Request
from .ranges import runs_of


class _Read:
    """The first step of a checkpoint's tensor."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.dtype = source.entry.dtype if source.scale is None else torch.float32

    def __call__(self) -> Tensor:
        source = self.source
        if source.computed is not None:
            return replay(source.computed)
        return load_one(
            Request((*source.keys, source.name)[0], source.entry, self.dtype, source.scale)
        )


def lazy_tensor(source: Source) -> Tensor:
    read = _Read(source)
    return produced_by(read, source.entry.shape, read.dtype)


def source_of(tensor: Tensor) -> Source | None:
    """With no name yet. None if the tensor has no value."""
    with no_torch_function():
        return source_at(ref_of(tensor)) if tensor.is_meta else Source("", (), Entry.of(tensor))


def source_at(ref: Ref) -> Source | None:
    steps = steps_of(ref)
    reads = [step.func for step in steps if isinstance(step.func, _Read)]
    if len(steps) == len(reads) == 1:
        whole = steps[0].made[0]
        if whole is not None and all(
            getattr(ref, name) == getattr(whole, name)
            for name in ("shape", "stride", "offset", "dtype", "bits")
        ):
            return reads[0].source
    keys = tuple(dict.fromkeys(key for read in reads for key in read.source.keys))
    if runs := runs_of(ref, _runs_read_by):
        return Source("", keys, _entry_for(runs, tuple(ref.shape), ref.dtype))
    if not is_defined(ref):
        return None
    return Source("", keys, Entry(tuple(ref.shape), ref.dtype), computed=ref)


def _runs_read_by(step: Step) -> list[Run] | None:
    if not isinstance(step.func, _Read) or step.func.source.computed is not None:
        return None
    entry, scale = step.func.source.entry, step.func.source.scale
    if entry.assembly is None:
        return [Run(0, entry.nbytes // entry.dtype.itemsize, entry, 0, scale)]
    return sorted(entry.assembly.runs(), key=lambda run: run.start) if scale is None else None


def _entry_for(runs: list[Run], shape: tuple[int, ...], dtype: torch.dtype) -> Entry:
    _, _, entry, first, scale = runs[0]
    if len(runs) == 1 and scale is None and entry.is_in_file:  # So it can be mapped too.
        return Entry(shape, dtype, entry.file, entry.offset + first * dtype.itemsize)
    parts = {id(run.entry): (run.entry, run.scale) for run in runs}.values()
    files = dict.fromkeys(entry.file for entry, _ in parts if entry.file)
    return Entry(shape, dtype, assembly=Assembly(lambda: runs, tuple(files), tuple(parts)))
