"""Shows a checkpoint's values to a model's code as deferred tensors, and reads off what it did.

A value that the code only moves still streams from the file. One that it computes is computed
later, from its recorded steps.
"""

import torch
from torch import Tensor

from ..._runtime.torch_private.dispatch import no_torch_function
from ..checkpoint.contents import Entry
from ..deferred.history import Ref, ref_of
from ..deferred.operators import produced_by
from ..deferred.replay import is_defined, steps_of
from ..plan.plan import Source
from ..stream.loading import load_one
from ..stream.request import Request


class _Read:
    """The first step of a checkpoint's tensor."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.dtype = source.entry.dtype if source.scale is None else torch.float32

    def __call__(self) -> Tensor:
        source = self.source
        return load_one(Request(source.keys[0], source.entry, self.dtype, source.scale))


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
    if not is_defined(ref):
        return None
    keys = tuple(key for read in reads for key in read.source.keys)
    return Source("", keys, Entry(tuple(ref.shape), ref.dtype), computed=ref)
