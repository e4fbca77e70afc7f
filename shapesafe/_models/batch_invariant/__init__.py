"""`batch_invariant` gives each sample of a padded batch the result that it would get alone."""

from .api import batch_invariant
from .arguments import Args, Kwargs, NamedArguments
from .axes import find_batch
from .batch import PaddedBatch
from .chance import settle_matches
from .layer import BatchInvariant, call_without_cutting, training_batch_norm
from .masks import MaskFunction, find_masks, read_masks
from .memory import AxisMemory
from .outputs import ids_in_caches
from .trials import SteadyTrial, gap

__all__ = [
    "Args",
    "AxisMemory",
    "BatchInvariant",
    "Kwargs",
    "MaskFunction",
    "NamedArguments",
    "PaddedBatch",
    "SteadyTrial",
    "batch_invariant",
    "call_without_cutting",
    "find_batch",
    "find_masks",
    "gap",
    "ids_in_caches",
    "read_masks",
    "settle_matches",
    "training_batch_norm",
]
