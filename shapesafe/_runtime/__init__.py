"""Which backend runs, whether it may take a tensor, and how it is launched. Knows no kernel."""
