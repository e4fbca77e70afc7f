"""Defines the one error that loading raises, and its one warning."""

from .report import Report


class LoadWarning(UserWarning):
    """A load with `strict=False` succeeded, but looks wrong."""


class MaterializeError(RuntimeError):
    """The weights cannot be loaded; the message says which, and why.

    `report` is the `Report` of what was planned, as far as planning got.
    """

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report
