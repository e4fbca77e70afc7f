"""Derives the `Report` from a plan."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import MaterializeError
from ..report import Report
from .plan import DERIVED, INITIALIZED, LOADED, VIEW, Plan

_LISTS = {DERIVED: INITIALIZED, VIEW: "tied"}


def report_of(plan: Plan) -> Report:
    report = Report()
    lists = vars(report)
    for slot, origin, _, sources, _, _ in plan.choices:
        name = slot.name
        if origin == LOADED:
            name, origin = sources[0].name, LOADED if sources[0].keys else INITIALIZED
        lists[_LISTS.get(origin, origin)].append(name)
        if len(slot.places) > 1:
            report.tied += [place.name for place in slot.places if place.name != name]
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
