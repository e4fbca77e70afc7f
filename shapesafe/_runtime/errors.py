"""The error and the warning that the features share."""


class ShapeError(RuntimeError):
    """Sizes that rounding does not explain. The message gives the likely cause and the cure."""

    __module__ = "shapesafe"


class FallbackWarning(RuntimeWarning):
    """A faster backend is missing or failed, so a slower one runs."""
