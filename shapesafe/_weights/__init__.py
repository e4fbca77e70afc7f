"""Fills a model that was built with no memory. `driver.py` runs a load's stages in order."""

from .api import deferred_init, materialize
from .errors import LoadWarning, MaterializeError
from .report import Report

__all__ = ["LoadWarning", "MaterializeError", "Report", "deferred_init", "materialize"]
