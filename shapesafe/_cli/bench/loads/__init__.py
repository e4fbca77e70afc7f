"""Holds the weights suite's models, its loaders, and the processes that time them."""
