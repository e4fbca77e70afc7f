"""Changes to a whole model, each made in place and undone by `unpatch`."""
