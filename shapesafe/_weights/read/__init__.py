"""Reads a checkpoint's tensors into new memory, converting them on the way."""
