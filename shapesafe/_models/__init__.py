"""Changes a whole model in place, in ways that `unpatch` undoes."""
