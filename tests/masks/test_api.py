"""The arguments of the mask functions: what they take, and what they say when they refuse."""

import re

import numpy
import pytest
import torch

from shapesafe import ShapeError, attention_mask, document_mask, length_mask
from tests.support.tensors import assert_identical

T = torch.tensor


def rows(mask):
    return ["".join(str(int(x)) for x in row) for row in mask.flatten(0, -2).tolist()]


def test_the_width_is_the_one_given_whatever_the_longest_row(backend):
    def mask(lengths, size, dtype=torch.int64):
        return length_mask(T(lengths, dtype=dtype, device=backend.device), size)

    assert rows(mask([3, 2], 8)) == ["11100000", "11000000"]
    assert rows(mask([1, 1], 4)) == ["1000", "1000"]
    assert rows(mask([3], 300, torch.uint8)) == ["111" + "0" * 297]
    assert mask([70 + 24, 40 + 10], 214).shape == (2, 214)


def test_narrow_integers_do_not_overflow_when_added(backend):
    lengths, start = (T([n], dtype=torch.uint8, device=backend.device) for n in (200, 100))
    assert rows(length_mask(lengths, 301, start=start)) == ["0" * 100 + "1" * 200 + "0"]


@pytest.mark.parametrize(
    "lengths",
    [
        [3, 1],
        (3, 1),
        range(3, 0, -2),
        [T(3), T(1)],
        [numpy.int32(3), numpy.int32(1)],
        numpy.array([1, 3], numpy.uint16)[::-1],
        numpy.array([3, 1], ">i4"),
        numpy.frombuffer(bytes([3, 1]), numpy.uint8),
        torch.nn.Parameter(T([3, 1]), requires_grad=False),
        T([3, 1]).as_subclass(type("Tagged", (torch.Tensor,), {})),
        torch._neg_view(T([-3, -1])),
    ],
    ids=lambda x: type(x).__name__,
)
def test_lengths_come_in_any_container(lengths):
    assert rows(length_mask(lengths, numpy.int64(4))) == ["1110", "1000"]
    assert rows(attention_mask(lengths, T(4)).sdpa()) == ["1110", "1000"]


def test_an_empty_list_is_a_batch_of_none():
    assert length_mask([], 3).shape == (0, 3)
    assert document_mask([[]], 2).sdpa().shape == (1, 1, 2, 2)


def test_side_start_and_invert():
    assert rows(length_mask([2, 0], 3, side="left")) == ["011", "000"]
    assert rows(length_mask([2, 1], 4, start=1, invert=True)) == ["1001", "1011"]
    assert rows(length_mask([2, 1], 4, start=T(2))) == ["0011", "0010"]


@pytest.mark.parametrize(
    ("shape", "dim", "kept"),
    [
        ((2, 5, 7), 1, (2, 5, 1)),
        ((2, 7, 5), -1, (2, 1, 5)),
        ((5, 2, 7), 0, (5, 2, 1)),
        ((2, 3, 5, 4), 2, (2, 1, 5, 1)),
        ((2, 5), 1, (2, 5)),
    ],
)
def test_keepdim_broadcasts_against_like(shape, dim, kept):
    like = torch.ones(shape)
    mask = length_mask([4, 1], like=like, dim=dim, keepdim=True)
    assert mask.shape == kept
    assert rows((like * mask).movedim(dim, -1).flatten(1, -2)[:, 0] if like.ndim > 2 else mask) == [
        "11110",
        "10000",
    ]
    assert length_mask([4, 1], like=like, dim=dim).shape == (2, 5)


def test_with_no_lengths_every_token_is_real():
    assert rows(attention_mask(size=2, causal=True).sdpa()) == ["10", "11"]
    assert attention_mask(like=torch.ones(3, 2, 8), causal=True).mha(4).shape == (12, 2, 2)
    cached = attention_mask(size=3, causal=True, q_size=1, q_start=[0, 1])
    assert rows(cached.sdpa()) == ["100", "110"]


def test_like_may_hold_the_queries():
    query = torch.ones(1, 1, 8, dtype=torch.half)
    mask = attention_mask(keep=[[0, 1, 1, 0]], like=query, causal=True, q_size=1, q_start=2)
    assert mask.additive().dtype == torch.half
    assert rows(mask.sdpa()) == ["0110"]
    assert attention_mask([2], 3, q_size=5).mha(1).shape == (1, 5, 3)


def test_the_default_device_does_not_move_a_mask():
    lengths = T([2, 1])
    with torch.device("meta"):
        mask = attention_mask(lengths, 2, causal=True)
        bias, seen, ids = mask.additive(torch.half), mask.sdpa(), mask.position_ids()
    assert_identical(bias == 0, seen)
    assert ids.tolist() == [[0, 1], [0, 0]]


X = torch.ones(2, 5, 3)
REFUSED = [
    (lambda: length_mask([1, 2]), TypeError, "size=<int> or like="),
    (lambda: length_mask(T([1, 2])), TypeError, "never guessed"),
    (lambda: attention_mask(causal=True), TypeError, "never guessed"),
    (lambda: document_mask([[1]]), TypeError, "never guessed"),
    (lambda: length_mask(None, 3), TypeError, "not None"),
    (lambda: length_mask(3, 3), TypeError, "a list, an array or a tensor"),
    (lambda: length_mask(T(3), 3), ShapeError, "[n]"),
    (lambda: length_mask(T([1.0]), 3), TypeError, "lengths.long()"),
    (lambda: length_mask([0.5], 3), TypeError, "fractions"),
    (lambda: length_mask(T([True]), 3), TypeError, "If this is one row's mask"),
    (lambda: length_mask(T([[1, 1, 0]]), 3), ShapeError, "keep=mask"),
    (lambda: attention_mask(T([[1.0, 0.0]]), 2), ShapeError, "keep=mask"),
    (lambda: length_mask(["a"], 3), ValueError, "array of numbers"),
    (lambda: length_mask([2**70], 3), ValueError, "array of numbers"),
    (lambda: length_mask(T([1, 0]).to_sparse(), 3), TypeError, "dense"),
    (lambda: length_mask(T([1, 9]), 8), ShapeError, "lengths[1] is 9, past the width of 8"),
    (lambda: length_mask(T([1] * 500 + [9]), 8), ShapeError, "lengths[500] is 9"),
    (lambda: length_mask(T([1] * 500 + [-1]), 8), ShapeError, "never negative"),
    (lambda: length_mask(T([2**63], dtype=torch.uint64), 8), ShapeError, "past the width"),
    (lambda: attention_mask([6, 1], like=X), ShapeError, "like= with its time axis"),
    (lambda: attention_mask([6, 1], like=X.to("meta")), ShapeError, "past the width"),
    (lambda: length_mask([1], 0), ShapeError, "past the width of 0"),
    (lambda: length_mask([-1], 3), ShapeError, "never negative"),
    (lambda: length_mask([2, 2], 3, start=[1, 2]), ShapeError, "(start + lengths)[1] is 4"),
    (lambda: length_mask([2], 3, start=2), ShapeError, "(start + lengths)[0] is 4"),
    (lambda: length_mask([2], 3, start=2**70), ShapeError, "past the width"),
    (lambda: length_mask([2], 3, start=-1), ShapeError, "start is -1"),
    (lambda: length_mask([2, 1], 3, start=[1]), ShapeError, "1 values for a batch of 2"),
    (lambda: length_mask([2], 3, start=0.5), TypeError, "start must be an int"),
    (lambda: length_mask([2], 3, start=0, side="left"), ValueError, "Pass one"),
    (lambda: length_mask([2], 3, side="top"), ValueError, "'right' or 'left'"),
    (lambda: length_mask(T([2]), -1), ValueError, "at least 0"),
    (lambda: length_mask(T([2]), 3.0), TypeError, "size must be an int"),
    (lambda: length_mask(T([1]), True), TypeError, "size must be an int"),
    (lambda: length_mask([2, 1], X), TypeError, "like="),
    (lambda: length_mask([2], T(3, device="meta")), TypeError, "from a shape"),
    (lambda: length_mask([2], like=3), TypeError, "like must be a tensor"),
    (lambda: length_mask([2, 1], 4, like=X), ShapeError, "The width is 4"),
    (lambda: length_mask([2, 1], like=X, dim=3), ShapeError, "no axis 3"),
    (lambda: length_mask(T([2, 1, 1]), like=X), ShapeError, "splits no list"),
    (lambda: length_mask([2], like=X), ShapeError, "a batch of 2"),
    (lambda: length_mask([2], 3, keepdim=True), ValueError, "like="),
    (lambda: length_mask([2], 3, dtype="bool"), TypeError, "torch.dtype"),
    (lambda: length_mask([2], 3, invert="no"), TypeError, "True or False"),
    (lambda: attention_mask([2], 3, causal="no"), TypeError, "True or False"),
    (lambda: attention_mask(size=3, start=1), ValueError, "needs their lengths"),
    (lambda: attention_mask([2], keep=[[1, 1]]), ValueError, "drop lengths"),
    (lambda: attention_mask(keep=[[1, 1]], side="left"), ValueError, "drop lengths"),
    (lambda: attention_mask(keep=[[1, 1]], size=3), ShapeError, "keep has 2 columns"),
    (lambda: attention_mask(keep=[1, 0]), ShapeError, "pass keep[None]"),
    (lambda: attention_mask(keep=[[1, 1]] * 2, like=X), ShapeError, "The width is 2"),
    (lambda: attention_mask(keep=[2, 1]), ShapeError, "(batch, tokens)"),
    (lambda: attention_mask(keep=[[1, 1, 0], [1, 0, 1]], chunk=2), ValueError, "a hole in row 1"),
    (
        lambda: attention_mask(keep=T([[True, False, True]]), window=(1, 1)),
        ValueError,
        "a hole in row 0",
    ),
    (lambda: attention_mask(keep=[[101, 7, 0]]), ValueError, "ids != pad_id"),
    (lambda: attention_mask(keep=[[0.0, -1e9]]), ValueError, "bias == 0"),
    (lambda: attention_mask([2], 3, window=2), TypeError, "(left, right)"),
    (lambda: attention_mask([2], 3, window=(-1, 0)), ValueError, "None leaves it open"),
    (lambda: attention_mask([2], 3, chunk=0), ValueError, "at least 1"),
    (lambda: attention_mask([2], 3, left_chunks=1), ValueError, "needs chunk"),
    (lambda: attention_mask([2], 3, chunk=1, left_chunks=-1), ValueError, "None for all"),
    (lambda: attention_mask([2], 3, prefix_length=1), ValueError, "needs causal=True"),
    (lambda: attention_mask([2], 3, causal=True, prefix_length=-1), ShapeError, "negative"),
    (
        lambda: attention_mask(size=3, causal=True, prefix_length=1, window=(1, 0)),
        ValueError,
        "hides",
    ),
    (lambda: attention_mask(size=3, causal=True, prefix_length=1, chunk=2), ValueError, "hides"),
    (lambda: attention_mask([2], 3, causal=True, q_size=1), ValueError, "Pass q_start"),
    (lambda: attention_mask([2], 3, window=(1, None), q_size=1), ValueError, "Pass q_start"),
    (lambda: attention_mask([2], 3, chunk=2, q_size=4), ValueError, "Pass q_start"),
    (lambda: attention_mask([2], 3, q_size=1, q_start=-1), ShapeError, "q_start is -1"),
    (lambda: attention_mask([2], 3, q_size=1, q_start=[4]), ShapeError, "among the keys"),
    (lambda: attention_mask([2], 3, q_size=-1), ValueError, "at least 0"),
    (lambda: document_mask([2, 1], 3), ShapeError, "[[3, 2]]"),
    (lambda: document_mask([[2, 1], [3]], 3), ValueError, "Pad short rows with zeros"),
    (lambda: document_mask([[2, 2]], 3), ShapeError, "doc_lengths.sum(1)[0] is 4"),
    (lambda: document_mask([[3, -1]], 3), ShapeError, "doc_lengths[0, 1] is -1"),
    (lambda: document_mask([[2**62] * 4], 3), ShapeError, "past the width"),
    (lambda: document_mask([[1.0]], 3), TypeError, "doc_lengths.long()"),
]


@pytest.mark.parametrize(("call", "error", "words"), REFUSED, ids=[case[2] for case in REFUSED])
def test_a_refusal_names_its_cause_or_cure(call, error, words):
    with pytest.raises(error, match=re.escape(words)):
        call()


def test_lengths_on_the_host_get_the_same_error_on_every_backend(backend):
    with pytest.raises(ShapeError, match="past the width of 3"):
        length_mask(T([4]), like=torch.ones(1, 3, device=backend.device))
