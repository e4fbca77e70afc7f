"""Builds tensors with no memory, and records how to make their values later.

A deferred tensor is an ordinary meta tensor whose *storage* carries a history of the operators
that wrote it. Views, `.data` and `Parameter` subclasses share a storage, so they need no care.
"""

from .history import Ref, has_record, ref_of
from .operators import blank, copy_of, produced_by
from .replay import have_same_bits, is_defined, replay, steps_of
from .session import own_modes_lifted, recording
from .tensor import original_class

__all__ = [
    "Ref",
    "blank",
    "copy_of",
    "has_record",
    "have_same_bits",
    "is_defined",
    "original_class",
    "own_modes_lifted",
    "produced_by",
    "recording",
    "ref_of",
    "replay",
    "steps_of",
]
