"""Makes torch import its compiler in a worker, before the worker forks.

Torch imports its compiler at the first random meta tensor. That is seconds of importing, not of
loading, and would be charged to every peer.
"""

import torch

torch.nn.Embedding(1, 1, device="meta").to_empty(device="cpu")
