"""Defines the one error that loading raises, and its one warning."""

from collections.abc import Iterator
from contextlib import contextmanager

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


@contextmanager
def blamed_on(what: str) -> Iterator[None]:
    """Turn an error in code that is not ours into a `MaterializeError` that says `what` failed."""
    try:
        yield
    except (MaterializeError, MemoryError):
        raise
    except Exception as error:
        raise MaterializeError(f"{what} raised {type(error).__name__}: {error}") from error
