"""The private torch names that the masks need."""

from torch import Tensor


def version_of(x: Tensor) -> int:
    """A count that every in-place operation on `x` raises."""
    return x._version
