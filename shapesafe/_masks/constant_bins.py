"""Bins constant lengths while a graph is compiled, so that the graph holds only the result."""

import numpy
import torch

from .binning import bin_sequences


@torch.compiler.assume_constant_result
def constant_bins(lengths: tuple[int, ...], size: int) -> tuple[tuple, tuple, tuple]:
    """The lengths, each sequence's first slot, and the rows' document lengths."""
    bins = bin_sequences(numpy.array(lengths, numpy.int64), size)
    return lengths, tuple(bins.first_slots.tolist()), tuple(map(tuple, bins.doc_lengths.tolist()))
