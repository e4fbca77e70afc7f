"""Pickles of patched models from version 0.1 name this class here."""

from .._models.patch.layer import Settings

__all__ = ["Settings"]
