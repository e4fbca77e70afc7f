"""Reads what a checkpoint holds from its headers, without reading its weights."""

from .contents import Checkpoint, DataFile, Entry
from .opening import open_checkpoint
from .quantisation import describe_quantisation
from .scales import ScaleLayout, pair_scales, scale_layout, scaled_key
from .text import printable, some

__all__ = [
    "Checkpoint",
    "DataFile",
    "Entry",
    "ScaleLayout",
    "describe_quantisation",
    "open_checkpoint",
    "pair_scales",
    "printable",
    "scale_layout",
    "scaled_key",
    "some",
]
