"""What torch.compile can do on this torch."""

import pytest
import torch

needs_operators = pytest.mark.skipif(
    torch.__version__ < "2.11", reason="this torch cannot tell compiling from exporting"
)
