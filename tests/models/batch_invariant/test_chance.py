"""An argument that has the batch's size or width by chance gets the right result, or an error."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from shapesafe import ShapeError, batch_invariant
from shapesafe._explain.leaks import explain_batch
from tests.models.batch_invariant.nets import (
    LENGTHS,
    Net,
    loop,
    masked_mean,
    real_of,
    stacked,
    vectors,
)


def attend(net, x, real, other):
    return (x @ other.mT).softmax(-1) @ other


def gated(net, x, real, other):
    return x + 0 * attend(net, x, real, other)


def pooled(net, x, real, other):
    return x + other.float().mean(1)[:, None, None]


def scaled(net, x, real, other):
    return x * other


@pytest.mark.parametrize("body", [attend, gated])
@pytest.mark.parametrize(
    ("shape", "message"), [((5, 6), "has 5 items"), ((12, 6), "is as wide"), ((5, 12, 6), "is as")]
)
def test_a_table_that_works_both_cut_and_whole_is_an_error(body, shape, message):
    with pytest.raises(ShapeError, match=f"`other` {message}"):
        batch_invariant(Net(body))(*vectors(), other=torch.randn(shape))


def test_a_second_text_and_its_mask_are_tried_together():
    def body(net, x, real, text, text_mask):
        return F.scaled_dot_product_attention(x, text, text, text_mask[:, None])

    text, kept = vectors([3, 12, 8, 2, 11])
    with pytest.raises(ShapeError, match="`text` is as wide"):
        batch_invariant(Net(body))(*vectors(), text=text, text_mask=kept)


def test_a_call_that_fails_settles_nothing():
    model = batch_invariant(Net(lambda net, x, real, other: attend(net, x, real, other)[:, 2]))
    with pytest.raises(ShapeError, match="fails on sample"):
        model(*vectors([5, 2]), other=torch.randn(2, 6))
    with pytest.raises(ShapeError, match="has 2 items"):
        model(*vectors([5, 4]), other=torch.randn(2, 6))


def test_the_advice_for_a_shared_table_works():
    model, table, (x, real) = batch_invariant(Net(attend)), torch.randn(5, 6), vectors()
    model(x[:3], real[:3], other=table)
    assert_close(model(x, real, other=table), attend(None, x, real, table) * real[..., None])


@pytest.mark.parametrize("side", ["right", "left"])
def test_an_argument_whose_padding_follows_the_mask_is_trimmed(side):
    x, real = vectors(side=side)
    ids, model = torch.randint(1, 9, real.shape), batch_invariant(Net(pooled))
    for other in ids, ids * real.roll(1, 0), torch.zeros(real.shape):
        with pytest.raises(ShapeError, match="`other` is as wide"):
            model(x, real, other=other)
    means = (ids * real).sum(1) / real.sum(1)
    assert_close(model(x, real, other=ids * real), (x + means[:, None, None]) * real[..., None])


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["flags", "vectors"])
def test_a_pooled_argument_may_hold_its_paddings_value_or_be_padded_with_a_vector(kind, side):
    x, real = vectors(side=side)
    if kind == "flags":
        other = (torch.arange(12) % 3 == 1)[:, None] * real[..., None].float()
    else:
        other = nn.Embedding(9, 6)(torch.randint(1, 9, real.shape) * real)
    model = batch_invariant(Net(lambda net, x, real, other: x.mean(1) + other.mean(1)))
    assert_close(model(x, real, other=other), masked_mean(x + other, real))


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_second_text_that_is_shorter_in_each_row_is_not_trimmed_as_the_first(side):
    other = torch.randint(1, 9, (5, 12)) * real_of([9, 3, 2, 7, 5], 12, side)
    with pytest.raises(ShapeError, match="`other` is as wide"):
        batch_invariant(Net(pooled))(*vectors(side=side), other=other)


def test_an_argument_that_the_model_pools_by_its_lengths_may_have_any_padding():
    def body(net, x, _, lengths, other):
        return x.mean(1) + masked_mean(other, real_of(lengths, other.shape[1]))

    (x, real), other = vectors(), torch.randn(5, 12, 6)
    found = batch_invariant(Net(body))(x, lengths=LENGTHS, other=other)
    assert_close(found, masked_mean(x + other, real))


@pytest.mark.parametrize(
    ("lengths", "shape"), [([7, 3, 4, 3, 2, 1], (6,)), ([6, 3, 4], (3, 1, 6)), ([6, 1], (2, 1, 6))]
)
def test_an_argument_that_works_only_whole_stays_whole(lengths, shape):
    (x, real), other = vectors(lengths), torch.randn(shape)
    model = batch_invariant(Net(scaled), dims=1)
    assert_close(model(x, real, other=other), x * other * real[..., None])


@pytest.mark.parametrize("lengths", [LENGTHS, [5, 1], [4, 2, 3, 1]])
def test_arguments_that_the_model_slices_or_ignores_are_no_error(lengths):
    def body(net, x, real, table, unused, names):
        return x + table[: x.shape[1]]

    x, real = vectors(lengths)
    others = {"unused": torch.randn(real.shape), "names": [*map(str, lengths)]}
    table = torch.randn(x.shape[1:])
    found = batch_invariant(Net(body))(x, real, table=table, **others)
    assert_close(found, (x + table) * real[..., None])


def test_two_readings_that_agree_on_one_sample_only_are_in_doubt():
    model = batch_invariant(Net(lambda net, x, real, table: x + table[: x.shape[1]]))
    with pytest.raises(ShapeError, match="in doubt"):
        model(*vectors([1, 2]), table=torch.randn(2, 6))


def test_a_list_of_settings_is_an_error_and_a_tuple_of_them_stays_whole():
    model = batch_invariant(Net(lambda net, x, real, factors: sum(x * k for k in factors)))
    x, real = vectors([8, 3, 6, 3])
    with pytest.raises(ShapeError, match="`factors` has 4 items"):
        model(x, real, factors=[1, 2, 3, 4])
    assert_close(model(x, real, factors=(1, 2, 3, 4)), 10 * x * real[..., None])


@pytest.mark.parametrize("form", [list, tuple, torch.tensor])
def test_items_that_the_model_pairs_with_its_rows_are_split(form):
    def body(net, x, real, factors):
        return torch.stack([row * k for row, k in zip(x, factors, strict=False)])

    x, real = vectors()
    found = batch_invariant(Net(body))(x, real, factors=form([1, 2, 3, 4, 5]))
    assert_close(found, x * torch.arange(1, 6)[:, None, None] * real[..., None])


def test_a_bias_for_each_pair_of_tokens_in_a_square_batch():
    def body(net, x, real, bias):
        return F.scaled_dot_product_attention(x, x, x, bias)

    (x, real), bias = vectors([4, 2, 3, 1]), torch.randn(4, 4)
    rows = loop(lambda x, real: body(None, x, real, bias[: x.shape[1], : x.shape[1]]), x, real)
    model = batch_invariant(Net(body))
    assert_close(model(x, real, bias=bias), stacked(rows))


def test_explain_does_not_blame_a_sound_model():
    text = explain_batch(Net(scaled), vectors([7, 3, 4, 3, 2, 1]), {"other": torch.randn(6)})
    assert text.startswith("The results do not depend on the batch")
    text = explain_batch(Net(attend), vectors(), {"other": torch.randn(5, 6)})
    assert "`other` has 5 items" in text and "Cause:" not in text


class _AnyChannels(nn.Module):
    def forward(self, x, lengths, speaker=None):
        return x.flip(1).cumsum(1) + (0 if speaker is None else speaker[:, None])


@pytest.mark.parametrize("width", [4, 6], ids=["as wide as the channels", "wider than the longest"])
def test_channels_as_many_as_the_longest_length_are_not_taken_for_the_time(width):
    (x, real), lengths = vectors([4, 2, 3], width, channels=4), torch.tensor([4, 2, 3])
    batch = x * real[..., None], lengths, torch.randn(3, 4) if width == 4 else None
    with pytest.raises(ShapeError, match="Pass dims="):
        batch_invariant(_AnyChannels())(*batch)
    alone = _AnyChannels()(x[1:2, :2], None, batch[2][1:2] if width == 4 else None)
    assert_close(batch_invariant(_AnyChannels(), dims=1)(*batch)[1:2, :2], alone)


@pytest.mark.parametrize("lengths", [[4, 2, 3], [4, 3, 4]], ids=["several pads", "one pad"])
def test_padding_that_holds_noise_does_not_let_the_channels_pass_for_the_time(lengths):
    x, end, lengths = torch.randn(3, 6, 4), lengths[1], torch.tensor(lengths)
    with pytest.raises(ShapeError, match="Pass dims="):
        batch_invariant(_AnyChannels())(x, lengths)
    alone = _AnyChannels()(x[1:2, :end], None)
    assert_close(batch_invariant(_AnyChannels(), dims=1)(x, lengths)[1:2, :end], alone)
