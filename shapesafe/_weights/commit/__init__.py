"""Makes the new values apart from the model, then puts in all of them or none."""
