"""Reads what a checkpoint holds from its headers, without reading its weights."""
