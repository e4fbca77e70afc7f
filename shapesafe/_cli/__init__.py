"""Runs the commands bench, doctor and inspect."""
