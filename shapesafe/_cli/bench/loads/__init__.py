"""What the weights suite runs: its models, its loaders, and the processes that time them."""
