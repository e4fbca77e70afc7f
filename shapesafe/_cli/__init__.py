"""The command line: bench, doctor and inspect."""
