"""Holds a module for each suite. Each has `cases(settings)`, which yields `Case`s."""
