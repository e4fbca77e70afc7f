"""`SizeRule`, `pad`, `collate` and `Padding`."""

import collections
import functools
import itertools
import multiprocessing
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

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


Pair = collections.namedtuple("Pair", "image label")
SIZES = [(5, 7), (6, 3), (2, 8)]


def pairs():
    return [(rand(3, *size), torch.randint(1, 9, size)) for size in SIZES]


def padded(tensors, fill, size=(8, 8)):
    gaps = [(0, size[1] - x.shape[-1], 0, size[0] - x.shape[-2]) for x in tensors]
    return torch.stack([F.pad(x, gap, value=fill) for x, gap in zip(tensors, gaps, strict=True)])


@pytest.mark.parametrize(
    ("make", "fill"),
    [
        (lambda x, y: (x, y), (2, -100)),
        (lambda x, y: [x, y], [2, -100]),
        (Pair, (2, -100)),
        (Pair, {"label": -100, "image": 2}),
        (lambda x, y: {"x": x, "y": y}, {"y": -100, "x": 2}),
        (lambda x, y: collections.OrderedDict(x=x, y=y), {"x": 2, "y": -100}),
        (lambda x, y: (x, {"masks": [y]}), (2, {"masks": -100})),
    ],
)
def test_collate_and_crop_keep_the_structure_of_the_samples(make, fill):
    images, labels = map(list, zip(*pairs(), strict=True))
    batch, padding = collate(list(map(make, images, labels)), 4, fill=fill)
    expected = make(padded(images, 2), padded(labels, -100))
    assert type(batch) is type(expected) is type(padding.crop(batch))
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)
    torch.testing.assert_close(padding.crop(batch), make(images, labels), rtol=0, atol=0)
    assert padding.sizes == SIZES and torch.equal(padding.mask(), padded(labels, 0) > 0)


def test_members_without_the_sizes_go_to_default_collate_and_are_not_cropped():
    samples = [
        {"id": torch.tensor(i), "name": f"{i}.png", "x": x.numpy(), "class": i, "pose": rand(8, 8)}
        for i, (x, _) in enumerate(pairs())
    ]
    batch, padding = collate(samples, 4, fill=5)
    assert_identical(batch["x"], padded([torch.tensor(each["x"]) for each in samples], 5))
    assert_identical(batch["pose"], torch.stack([each["pose"] for each in samples]))
    assert batch["id"].tolist() == batch["class"].tolist() == [0, 1, 2]
    assert batch["name"] == ["0.png", "1.png", "2.png"] and samples[0]["name"] == "0.png"
    cropped = padding.crop(batch)
    assert all(cropped[key] is batch[key] for key in batch.keys() - {"x"})
    assert [x.shape[1:] for x in cropped["x"]] == SIZES


def test_members_follow_a_first_tensor_whose_padded_axis_is_not_last():
    samples = [(rand(n, 4), rand(n), rand(n, 2), rand(6, n)) for n in (3, 5)]
    batch, padding = collate(samples, dims=0)
    assert [x.shape[1:] for x in batch] == [(5, 4), (5,), (5, 2), (6, 5)]
    torch.testing.assert_close(list(zip(*padding.crop(batch), strict=True)), samples)
    with pytest.raises(ShapeError, match=r"either its axes \(1,\) or its axes \(0,\)"):
        collate([(rand(3, 4), rand(3, 3))], 4, dims=0)


@pytest.mark.parametrize("fill", [0, -100, "replicate", (0, None), {0: 0}])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool])
def test_an_integer_member_needs_its_own_fill_only_if_it_is_padded(fill, dtype):
    samples = [(x, y.to(dtype)) for x, y in pairs()]
    with pytest.raises(ValueError, match=r"Member 1 .* a fill of its own"):
        collate(samples, fill=fill)
    assert_identical(collate(samples[:1], fill=fill)[0][1], samples[0][1][None])


@pytest.mark.parametrize(
    ("samples", "fill", "error", "text"),
    [
        (
            [(rand(2), rand(1, 4)), (rand(3), rand(2, 4))],
            0,
            ShapeError,
            "member 1, samples 0 and 1",
        ),
        ([(rand(2), rand(2, 2)), (rand(3), rand(3, 3))], 0, ShapeError, r"\(2, 2\) and \(3, 3\)"),
        ([(rand(3, 2, 2), 0), (rand(4, 2, 2), 1)], 0, ShapeError, "member 0.*only on axes"),
        ([{"x": rand(2)}, {"x": rand(2), "y": 1}], 0, TypeError, r"\['x', 'y'\] in sample 1"),
        ([(rand(2), [1]), (rand(2), [1, 2])], 0, TypeError, "Member 1 .* of length 2 in sample 1"),
        ([rand(2), None], 0, TypeError, "NoneType in sample 1"),
        ([(rand(2), None)], 0, TypeError, "Member 1 .* cannot be collated"),
        ([[1, 2], [3, 4]], 0, TypeError, "found none"),
        ([(rand(2), 1)], (0, 1, 2), ValueError, "a tuple of 2"),
        ([{"x": rand(2)}], {"y": 0}, ValueError, r"members \['x'\]"),
        ([{"x": rand(2)}], (0,), ValueError, "Pass a dict"),
        ([rand(2)], (0, 1), ValueError, "takes one fill"),
    ],
)
def test_samples_that_padding_cannot_fix_are_an_error(samples, fill, error, text):
    with pytest.raises(error, match=text):
        collate(samples, fill=fill)


def test_crop_checks_every_output_in_a_structure():
    x = rand(1, 3, 5, 7)
    y, padding = pad(x, 4)
    loss = y.sum()
    torch.testing.assert_close(padding.crop({"y": y, "loss": loss}), {"y": x, "loss": loss})
    with pytest.raises(ShapeError, match=r"member 1 of shape \(1, 3, 4, 4\)"):
        padding.crop((y, y[..., ::2, ::2]))
    for other in y.numpy(), (y, y.numpy()):
        with pytest.raises(TypeError, match="takes tensors"):
            padding.crop(other)


def check_loader(**options):
    samples = pairs()
    function = functools.partial(collate, rule=8, fill=(0, -100))
    batches = list(DataLoader(samples, batch_size=2, collate_fn=function, **options))
    for ((x, y), padding), part in zip(batches, [samples[:2], samples[2:]], strict=True):
        images, labels = map(list, zip(*part, strict=True))
        assert_identical(x, padded(images, 0))
        assert_identical(y, padded(labels, -100))
        torch.testing.assert_close(padding.crop((x, y)), (images, labels))
    return batches


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_collate_in_a_loaders_worker(method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {method}")
    check_loader(num_workers=1, multiprocessing_context=method, timeout=120)


def test_the_loaders_pinning_reaches_every_tensor_and_keeps_the_padding(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x, *device: -x)
    batch, padding = check_loader()[0]
    pinned, same_padding = pin_memory((batch, padding))
    torch.testing.assert_close(list(pinned), [-x for x in batch])
    assert same_padding is padding


@pytest.mark.gpu
def test_collate_with_pinned_memory():
    assert all(x.is_pinned() for batch, _ in check_loader(pin_memory=True) for x in batch)
