"""Makes and compares the tensors of tests."""

import math

import torch


def as_bytes(x):
    x = x.detach().resolve_conj().resolve_neg().cpu()
    return torch.empty(x.numel(), dtype=x.dtype).copy_(x.reshape(-1)).view(torch.uint8)


def assert_identical(actual, expected):
    """The same shape, dtype and bits."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(as_bytes(actual), as_bytes(expected)), f"{actual}\nis not\n{expected}"


class Fenced:
    """A tensor with marked bytes on both sides, for kernels that nothing else holds in bounds."""

    MARK, MARGIN = 0xA5, 1 << 14

    def __init__(self, shape, dtype, device="cpu"):
        size = math.prod(shape) * dtype.itemsize + 2 * self.MARGIN
        self._bytes = torch.full((size,), self.MARK, dtype=torch.uint8, device=device)
        self.tensor = self._bytes[self.MARGIN : -self.MARGIN].view(dtype).view(shape)

    def assert_intact(self):
        margins = torch.cat([self._bytes[: self.MARGIN], self._bytes[-self.MARGIN :]])
        assert (margins == self.MARK).all(), "the kernel wrote outside its output"
