import math
import pickle
import random

import numpy
import pytest
import torch
from torch.nn.functional import cross_entropy

from shapesafe import Packing, ShapeError
from tests.support.tensors import assert_identical


def padded_batch(lengths, width, side, fill, features=()):
    batch = torch.full((len(lengths), width, *features), float(fill))
    sequences = []
    for i, n in enumerate(lengths):
        sequences.append((torch.arange(n) + 1000.0 * (i + 1)).view(n, *[1] * len(features)))
        sequences[-1] = sequences[-1].expand(n, *features)
        batch[i, slice(0, n) if side == "right" else slice(width - n, width)] = sequences[-1]
    return batch, sequences


@pytest.mark.parametrize("seed", range(40))
def test_packs_each_sequence_whole_and_unpacks_it_again(seed):
    rng = random.Random(seed)
    size, side, features = rng.randint(1, 30), rng.choice(["left", "right"]), (2, 3)[: seed % 3]
    lengths = [rng.randint(0, size) for _ in range(rng.randint(1, 25))]
    width = max(lengths) + rng.randint(0, 40)
    batch, sequences = padded_batch(lengths, width, side, -7, features)
    packing = Packing(lengths, size, side=side)
    packed = packing.pack(batch, fill=-1)
    assert_identical(packing.pack(sequences, fill=-1), packed)
    assert_identical(packing.unpack(packed, fill=-7), batch)
    assert_identical(
        packing.unpack(packed, width + 1), padded_batch(lengths, width + 1, side, 0, features)[0]
    )

    tokens = packed[(..., *[0] * len(features))].long()
    real, owner = tokens >= 0, tokens // 1000
    assert real.sum() == sum(lengths)
    together = (owner[:, :, None] == owner[:, None]) & real[:, None]
    assert_identical(
        packing.mask.sdpa()[:, 0], together | torch.eye(real.shape[1], dtype=torch.bool)
    )
    assert_identical(packing.mask.position_ids(), tokens % 1000 * real)


def test_uses_as_few_rows_as_a_plain_best_fit():
    for seed in range(20):
        rng = random.Random(seed)
        lengths, rooms = [rng.randint(1, 64) for _ in range(200)], []
        for n in sorted(lengths, reverse=True):
            room = min((room for room in rooms if room >= n), default=None)
            if room is not None:
                rooms.remove(room)
            rooms.append((64 if room is None else room) - n)
        assert len(Packing(lengths, 64).mask.position_ids()) == len(rooms)


def test_a_hundred_thousand_sequences_leave_little_padding():
    lengths = torch.randint(1, 100, (100_000,), generator=torch.Generator().manual_seed(0))
    assert repr(Packing(lengths, 512)).endswith("100% full)")


def test_packed_labels_give_the_padded_batchs_loss_and_gradients():
    torch.manual_seed(0)
    lengths = torch.tensor([5, 2, 3, 0, 1])
    logits = torch.randn(5, 6, 4, requires_grad=True)
    labels = torch.randint(4, (5, 6)).masked_fill(torch.arange(6) >= lengths[:, None], -100)
    packing = Packing(lengths, 8)
    packed = cross_entropy(packing.pack(logits).mT, packing.pack(labels, fill=-100))
    padded = cross_entropy(logits.mT, labels)
    torch.testing.assert_close(packed, padded)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (packed, padded)))


def test_gradients_flow_through_unpack_and_nan_in_padding_goes_nowhere():
    packing = Packing([2, 1], 4)
    packed = torch.randn(1, 4, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: packing.unpack(x, 3), packed)
    nan = float("nan")
    assert packing.pack(torch.tensor([[1, 2], [3, nan]])).tolist() == [[1, 2, 3, 0]]
    assert packing.unpack(torch.tensor([[nan, 2, 3, nan]]))[1].tolist() == [3, 0]


def test_takes_a_tokenizers_lists_and_survives_pickling():
    packing = pickle.loads(pickle.dumps(Packing([1, 0, 2], 4)))
    packed = packing.pack([[7], [], [8, 9]])
    assert_identical(packed, torch.tensor([[8, 9, 7, 0]]))
    assert packing.unpack(packed).tolist() == [[7, 0], [0, 0], [8, 9]]


def test_later_changes_to_the_lengths_do_not_reach_it():
    lengths = torch.tensor([2, 1])
    packing = Packing(lengths, 3)
    lengths.zero_()
    assert packing.pack(torch.tensor([[1, 2], [3, 4]])).tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_no_tokens_need_no_rows(lengths):
    packing = Packing(lengths, 4)
    packed = packing.pack(torch.ones(len(lengths), 3, 2))
    assert packed.shape == (0, 4, 2)
    assert packing.mask.sdpa().shape == (0, 1, 4, 4)
    assert_identical(packing.unpack(packed), torch.zeros(len(lengths), 3, 2))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda p: Packing([2, 5], 4), ShapeError, r"lengths\[1\] is 5.*larger size"),
        (lambda p: Packing([-1], 4), ShapeError, "never negative"),
        (lambda p: Packing([1.5], 4), TypeError, "integers"),
        (lambda p: Packing([[1, 0]], 4), ShapeError, "keep=mask"),
        (lambda p: Packing([1], 4, side="up"), ValueError, "side"),
        (lambda p: Packing(torch.ones(1, device="meta").long(), 4), TypeError, "values"),
        (lambda p: p.pack(torch.ones(3, 3)), ShapeError, "for 2 sequences"),
        (lambda p: p.pack(torch.ones(2, 2)), ShapeError, "longest sequence has 3"),
        (lambda p: p.pack([[1, 2, 3]]), ShapeError, "not 1"),
        (lambda p: p.pack([[1, 2, 3], [4, 0, 0]]), ShapeError, "Sequence 1"),
        (lambda p: p.pack(torch.ones(2, 3).byte(), fill=-100), ValueError, "cannot hold"),
        (lambda p: p.pack(torch.ones(2, 3).long(), fill=0.5), ValueError, "cannot hold"),
        (lambda p: p.pack(torch.ones(2, 3).half(), fill=-1e9), ValueError, "cannot hold"),
        (lambda p: p.pack(torch.ones(2, 3), fill=None), TypeError, "a number"),
        (lambda p: p.unpack(torch.ones(1, 4)), ValueError, "needs size"),
        (lambda p: p.unpack(torch.ones(1, 4), 2), ShapeError, "longest sequence has 3"),
        (lambda p: p.unpack(torch.ones(2, 4), 3), ShapeError, "1 rows of 4"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call(Packing([3, 1], 4))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_unsigned_token_ids_keep_their_whole_range(dtype):
    most, packing = torch.iinfo(dtype).max, Packing([1, 2], 4)
    ids = numpy.array([[most - 1, 0], [1, 2]], str(dtype).removeprefix("torch."))
    packed = packing.pack(ids, fill=most)
    unpacked = packing.unpack(packed, fill=most)
    assert packed.dtype == unpacked.dtype == dtype
    assert packed.tolist() == [[1, 2, most - 1, most]]
    assert packing.pack([ids[0, :1], ids[1]], fill=most).tolist() == packed.tolist()
    assert unpacked.tolist() == [[most - 1, most], [1, 2]]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_goes_there_and_back(dtype):
    packing = Packing([1, 2], 4)
    unpacked = packing.unpack(packing.pack(torch.tensor([[0.5, 7], [448, -2]]).to(dtype)), fill=3)
    assert unpacked.dtype == dtype
    assert unpacked.float().tolist() == [[0.5, 3], [448, -2]]


def test_an_infinite_fill_needs_a_dtype_that_has_one():
    packing, x = Packing([1], 2), torch.ones(1, 1)
    assert packing.pack(x.to(torch.float8_e5m2), -math.inf).float().tolist() == [[1, -math.inf]]
    with pytest.raises(ValueError, match="cannot hold"):
        packing.pack(x.to(torch.float8_e4m3fn), -math.inf)


@pytest.mark.parametrize("other", [(1, 4), (1,)])
def test_sequences_must_have_the_same_features(other):
    with pytest.raises(ShapeError, match="only in their first axis"):
        Packing([2, 1], 4).pack([torch.ones(2, 3), torch.ones(other)])


@pytest.mark.parametrize("fill", [0j, 1 + 0j])
def test_a_complex_fill_is_refused_for_real_tokens(fill):
    with pytest.raises(ValueError, match="cannot hold"):
        Packing([1], 2).pack(torch.ones(1, 1), fill=fill)
