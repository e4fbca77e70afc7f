"""Finds every tensor that a model holds, and which of them are one."""
