"""Fills a model that was built with no memory: read, match, fill."""

from .api import deferred_init, materialize
from .errors import MaterializeError
from .report import Report

__all__ = ["MaterializeError", "Report", "deferred_init", "materialize"]
