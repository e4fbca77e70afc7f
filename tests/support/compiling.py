"""What torch.compile can do on this torch."""

import pytest
import torch

# Earlier versions tell Dynamo that it is always exporting, or cannot tell it at all.
needs_operators = pytest.mark.skipif(
    torch.__version__ < "2.10", reason="this torch cannot tell compiling from exporting"
)
