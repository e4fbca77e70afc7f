"""Pickles of patched models from version 0.1 name this class here."""

from .._models.joins.mender import Settings

__all__ = ["Settings"]
