"""Pickles of patched models from version 0.1 name this function here."""

from .._models.joins.patching import _new_patched

__all__ = ["_new_patched"]
