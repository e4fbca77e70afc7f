"""`SizeRule`, `pad`, `collate` and `Padding`."""

import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F

from shapesafe import ShapeError, SizeRule, collate, pad
from tests.align.oracle import rand
from tests.support.tensors import assert_identical


@pytest.mark.parametrize(
    ("multiple", "remainder", "minimum"), [(1, 0, 1), (4, 1, 1), (8, 4, 92), (6, 0, 13)]
)
def test_next_is_the_first_valid_size(multiple, remainder, minimum):
    rule = pickle.loads(pickle.dumps(SizeRule(multiple, remainder, minimum=minimum)))
    for size in range(120):
        valid = (n for n in itertools.count(max(size, minimum)) if n % multiple == remainder)
        assert rule.next(size) == next(valid)


def test_a_rule_prints_in_words():
    rule = SizeRule((4, 8), (1, 0), scale=(1 / 4, 1 / 3), offset=(0.75, 0), dims=(2, 3))
    assert (
        str(rule) == "Valid sizes on axes 2, 3: 4k+1 by 8k.\nThe output has size n/4 + 3/4 by n/3."
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: SizeRule(0),
        lambda: SizeRule(4, 4),
        lambda: SizeRule(2.5),
        lambda: SizeRule(4, scale=0),
        lambda: SizeRule(4, scale=float("nan")),
        lambda: SizeRule((4, 4), dims=1),
    ],
)
def test_a_bad_rule_is_an_error(make):
    with pytest.raises((TypeError, ValueError), match=r"multiple|scale|each axis"):
        make()


def test_pad_crop_and_mask(backend):
    x = rand(2, 3, 13, 19).to(backend.device)
    padded, padding = pad(x, 8, fill=2)
    assert_identical(padded, F.pad(x, (0, 5, 0, 3), value=2))
    assert padding.sizes == (13, 19) and torch.equal(padding.crop(padded), x)
    assert torch.equal(padding.crop(padded[:, 0]), x[:, 0])
    assert torch.equal(padding.crop(padded.movedim(1, -1), dims=(1, 2)), x.movedim(1, -1))
    assert torch.equal(padding.crop(padded[..., ::4, ::4], 1 / 4), x[..., ::4, ::4])
    assert torch.equal(padding.mask(1 / 4), F.pad(x[:, 0] < 99, (0, 5, 0, 3))[:, ::4, ::4])
    with pytest.raises(ShapeError, match=r"gives \(16, 24\).*own scale="):
        padding.crop(padded[..., ::2, ::2])


@pytest.mark.parametrize("count", [1, 3, 20])
def test_collate_is_pad_and_stack(backend, count):
    images = [
        rand(2, 3 + i % 5, 9 - i % 7).to(backend.device).requires_grad_() for i in range(count)
    ]
    batch, padding = collate(images, SizeRule((8, 4), (0, 1), dims=(2, 3)), fill=-9)
    expected = torch.stack(
        [F.pad(x, (0, 9 - x.shape[2], 0, 8 - x.shape[1]), value=-9) for x in images]
    )
    assert_identical(batch, expected)
    assert torch.equal(padding.mask(), expected[:, 0] != -9)
    torch.testing.assert_close(padding.crop(batch), images)
    torch.testing.assert_close(torch.autograd.grad(batch, images, batch), tuple(images))


@pytest.mark.parametrize("shapes", [[(0,), (0,)], [(3, 0, 5), (3, 2, 0)], [(3, 0, 5), (3, 2, 2)]])
@pytest.mark.parametrize("rule", [1, 4])
def test_collate_of_empty_tensors_has_a_backward(shapes, rule):
    tensors = [torch.ones(shape, requires_grad=True) for shape in shapes]
    batch = collate(tensors, rule, fill=7)[0]
    assert (batch == 7).sum() == batch.numel() - sum(x.numel() for x in tensors)
    batch.sum().backward()
    assert all(torch.equal(x.grad, torch.ones_like(x)) for x in tensors)


def test_collate_of_sequences():
    batch, padding = collate([torch.tensor([1, 2]), torch.tensor([], dtype=torch.int64)], fill=7)
    assert batch.tolist() == [[1, 2], [7, 7]] and padding.sizes == [(2,), (0,)]
    assert [x.tolist() for x in padding.crop(batch)] == [[1, 2], []]
    frames = [torch.ones(5, 3), torch.ones(2, 3)]
    with pytest.raises(ShapeError, match=r"dims=0 for \(T, C\)"):
        collate(frames)
    assert collate(frames, dims=0)[0].shape == (2, 5, 3)
