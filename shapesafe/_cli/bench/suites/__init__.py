"""One module a suite. Each has `cases(settings)`, which yields `Case`s."""
