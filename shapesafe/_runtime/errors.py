"""Defines the error and the warning that the features share."""


class ShapeError(RuntimeError):
    """The sizes differ by more than rounding explains. The message gives the cause and the fix."""


class FallbackWarning(RuntimeWarning):
    """A faster backend is missing or failed, so a slower one runs.

    The results are the same, except for the rounding of a linear resize.
    To make that an error, call `warnings.simplefilter("error", shapesafe.FallbackWarning)`.
    """
