"""Masks and the `torch` backend on devices that are not here, by fake tensors."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from shapesafe._kernels.interpolation import write_in_pieces
from shapesafe._kernels.span.reference import checked


class AssertsOnlyOnCpu(TorchDispatchMode):
    asserts = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "_assert_async" in func.name():
            assert args[0].is_cpu
            self.asserts += 1
        return func(*args, **(kwargs or {}))


def test_a_device_with_no_assert_has_its_lengths_checked_on_the_cpu():
    with FakeTensorMode(), AssertsOnlyOnCpu() as mode:
        lengths = torch.empty(3, dtype=torch.int64, device="mps")
        assert checked(lengths, lengths >= 0, "a length is negative") is lengths
    assert mode.asserts == 1


@pytest.mark.parametrize(("device", "is_cut"), [("cpu", True), ("meta", False)])
def test_only_a_cpu_resizes_in_pieces(device, is_cut):
    x, out = (torch.empty(8, 16, n, n, device=device) for n in (32, 64))
    pieces = []
    write_in_pieces(out, x, lambda piece, shape: pieces.append(shape) or piece.new_zeros(shape))
    assert (len(pieces) > 1) == is_cut
