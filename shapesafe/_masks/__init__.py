"""Makes masks from lengths, at a width that is never guessed."""

from .api import attention_mask, document_mask, length_mask
from .attention_mask import AttentionMask
from .conv import conv_lengths
from .packing import Packing

__all__ = [
    "AttentionMask",
    "Packing",
    "attention_mask",
    "conv_lengths",
    "document_mask",
    "length_mask",
]
