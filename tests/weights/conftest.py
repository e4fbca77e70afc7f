import ctypes
import sys

import pytest
import torch

M_PERTURB = -6


@pytest.fixture
def poisoned_memory():
    """Fresh memory holds huge numbers, where it often holds zeros that pass for weights."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is not None:
        mallopt(M_PERTURB, 0x80)
    junk = [torch.full((1 << power,), float("nan")) for power in range(16) for _ in range(4)]
    del junk
    yield
    if mallopt is not None:
        mallopt(M_PERTURB, 0)
