"""Runs the model's own load and initialisation code, always on a copy of its modules."""
