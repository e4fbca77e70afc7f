"""Derives the `Report` from a plan."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import MaterializeError
from ..report import Report
from .plan import DERIVED, INITIALIZED, KEPT, LOADED, MISSING, VIEW, Plan


def report_of(plan: Plan) -> Report:
    report = Report()
    lists = {
        LOADED: report.loaded,
        KEPT: report.kept,
        INITIALIZED: report.initialized,
        DERIVED: report.initialized,
        VIEW: report.tied,
        MISSING: report.missing,
    }
    for choice in plan.choices:
        name, origin, places = choice.slot.name, choice.origin, choice.slot.places
        if origin == LOADED:
            source = choice.sources[0]
            name, origin = source.name, LOADED if source.keys else INITIALIZED
        lists[origin].append(name)
        if len(places) > 1:
            report.tied += [place.name for place in places if place.name != name]
    report.unused, report._notes = list(plan.unused), list(plan.notes)
    report.prefix, report._prefix_was_added = plan.prefix
    return report


@contextmanager
def reported(plan: Plan | None) -> Iterator[None]:
    """Give an error the report of as much as has been planned."""
    try:
        yield
    except MaterializeError as error:
        if error.report is None:
            error.report = Report() if plan is None else report_of(plan)
        raise
