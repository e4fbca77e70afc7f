"""Chooses a backend, says which tensors it may take, and launches it. It knows no kernel."""
