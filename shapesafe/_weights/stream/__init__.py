"""Streams a checkpoint's tensors into new memory, converting them on the way."""

from .loading import load
from .request import Request

__all__ = ["Request", "load"]
