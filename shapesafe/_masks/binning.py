"""Bins sequences into as few rows as best-fit decreasing finds."""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy
from numpy import ndarray


class Bins(NamedTuple):
    doc_lengths: ndarray  # (rows, documents), padded with zeros.
    first_slots: ndarray  # Where each sequence begins, counting along the rows.


def bin_sequences(lengths: ndarray, size: int) -> Bins:
    """Put each sequence, longest first, into the fullest row with room. Empty ones get no place."""
    order = numpy.argsort(-lengths, kind="stable")[: numpy.count_nonzero(lengths)]
    # Rows are grouped by the room that they have left, so a search looks at distinct amounts only.
    rooms: list[int] = []
    rows_with_room: dict[int, list[int]] = {}
    documents_in_row: list[int] = []
    rows, columns, offsets = [], [], []
    for length in lengths[order].tolist():
        fit = bisect_left(rooms, length)
        if fit == len(rooms):
            room, row = size, len(documents_in_row)
            documents_in_row.append(0)
        else:
            room = rooms[fit]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rooms[fit], rows_with_room[room]
        rows.append(row)
        columns.append(documents_in_row[row])
        offsets.append(size - room)
        documents_in_row[row] += 1
        room -= length
        if room in rows_with_room:
            rows_with_room[room].append(row)
        elif room:
            rows_with_room[room] = [row]
            insort(rooms, room)

    row_of, column_of, offset_of = (numpy.array(x, numpy.int64) for x in (rows, columns, offsets))
    shape = len(documents_in_row), max(documents_in_row, default=0)
    bins = Bins(numpy.zeros(shape, numpy.int64), numpy.zeros_like(lengths))
    bins.doc_lengths[row_of, column_of] = lengths[order]
    bins.first_slots[order] = row_of * size + offset_of
    return bins
