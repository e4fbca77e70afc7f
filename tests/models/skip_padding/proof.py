"""Batches of each kind of padding, and the comparison of a model with its padded self."""

import copy
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shapesafe import skip_padding

WORDS = 50
LENGTHS = [40, 9, 17, 4, 12, 22]


def real_tokens(kind, lengths=LENGTHS, width=40):
    if kind == "square":
        lengths, width = [20, *[3, 9, 6, 12] * 5][:20], 20
    elif kind == "single":
        lengths, width = [25], 90
    elif kind == "empty":
        lengths = [*lengths, 0, 5, 7]
    real = torch.arange(width) < torch.tensor(lengths)[:, None]
    if kind == "holes":
        real = real.roll(3, 1)
        real[:, :3], real[1:, 3:7] = True, False
    return real.flip(1) if kind == "left" else real


KINDS = ["right", "left", "holes", "empty", "square", "single"]


def ids_for(real, pad=1):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(3, WORDS, real.shape, generator=generator).masked_fill(~real, pad)


class Work(TorchDispatchMode):
    """Counts the multiplications of linear layers."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.count += result.numel() * args[-1].shape[0]
        return result


def work_of(call):
    with Work() as work:
        call()
    return work.count


def close(found, expected, tolerance=1e-5):
    scale = max(1, expected.detach().abs().max().item())
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * scale)


def step(model, run):
    """`run` gives a model's real outputs and its loss."""
    model.zero_grad()
    outputs, loss = run(model)
    loss.backward()
    return outputs, loss, {k: p.grad for k, p in model.named_parameters() if p.grad is not None}


def assert_same_step(ours, padded, run, tolerance=1e-5):
    (outputs, loss, gradients), expected = step(ours, run), step(padded, run)
    close(outputs, expected[0], tolerance)
    close(loss, expected[1], tolerance)
    assert gradients and gradients.keys() == expected[2].keys()
    for name, gradient in gradients.items():
        close(gradient, expected[2][name], tolerance)


def assert_skips(padded, run, most=0.7, tolerance=1e-5, **options):
    """With no warning, the padded model's results, and at most this share of its work."""
    ours = skip_padding(copy.deepcopy(padded), **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "skip_padding")
        assert_same_step(ours, padded, run, tolerance)
        run(ours)  # A model that sets a flag in its first call is checked again in its second.
        assert work_of(lambda: run(ours)) < most * work_of(lambda: run(padded))
        with torch.inference_mode():
            close(run(ours)[0], run(padded)[0], tolerance)
    return ours
