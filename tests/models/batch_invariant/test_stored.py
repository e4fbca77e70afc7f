"""What `forward` stores on the model is put together like an output, or is an error."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shapesafe import ShapeError, batch_invariant, explain
from tests.models.batch_invariant.nets import LENGTHS, Net, loop, over_time, stacked, vectors


def _attend(net, x, real):
    y, net.last_attention = net.attend(x, x, x)
    net.maps["pooled"], net.states = y.mean(1), [x, y]
    net.scores, net.array = y.sum((1, 2)).tolist(), y.detach().numpy()
    net.lengths = [x.shape[1]] * len(x)
    return y


@pytest.mark.parametrize("side", ["right", "left"])
def test_stored_values_with_a_batch_axis_are_the_whole_batchs(side):
    inner = Net(_attend, attend=nn.MultiheadAttention(6, 2, batch_first=True))
    inner.maps = maps = {}
    model, (x, real) = Net(lambda net, x, real: net.inner(x), inner=inner), vectors(side=side)
    weights = loop(lambda x, _: inner.attend(x, x, x)[1][0], x, real)
    batch_invariant(model)
    for _ in range(2):
        y = model(x, real)
        for found, keep, expected in zip(inner.last_attention, real, weights, strict=True):
            assert_close(found[keep][:, keep], expected)
        assert_close(maps["pooled"], y.sum(1) / real.sum(1, keepdim=True))
        assert_close(inner.states, [x * real[..., None], y])
        assert_close(torch.tensor(inner.scores), y.sum((1, 2)))
        assert_close(torch.tensor(inner.array), y)
    assert inner.last_attention.requires_grad and inner.lengths == LENGTHS


def test_a_value_is_found_inside_a_tuple_and_after_a_trip_through_the_host():
    def body(net, x, real):
        net.pair[1]["sums"] = sums = x.sum(1)
        net.from_array = 2 * torch.from_numpy(sums.numpy() / 2)
        net.from_list, net.table = torch.tensor(sums.tolist()), torch.tensor([1.0, 2.0])
        return x

    model, (x, real) = Net(body), vectors()
    model.pair = {}, {}
    batch_invariant(model)(x, real)
    for found in model.pair[1]["sums"], model.from_array, model.from_list:
        assert_close(found, (x * real[..., None]).sum(1))
    assert model.table.tolist() == [1, 2]


class Notes:
    __slots__ = ("sums",)


def test_a_value_in_slots_is_merged_and_no_trial_writes_it():
    def body(net, x, real):
        net.notes.sums = x.sum(1)
        return x

    model, (x, real) = Net(body), vectors()
    model.notes = notes = Notes()
    explain(model, x, attention_mask=real)
    assert not hasattr(notes, "sums")
    batch_invariant(model)(x, real)
    assert_close(notes.sums, (x * real[..., None]).sum(1))


def test_a_switch_may_start_the_storing_later():
    def body(net, x, real):
        net.last = x if net.keeps else None
        return x

    model, (x, real) = batch_invariant(Net(body)), vectors()
    for model.keeps in False, True:
        model(x, real)
    assert_close(model.last, x * real[..., None])


@pytest.mark.parametrize(
    ("store", "name"),
    [
        (lambda net, x: setattr(net, "loss", x.square().mean()), "loss"),
        (lambda net, x: setattr(net, "loss", x.square().mean().item()), "loss"),
        (lambda net, x: setattr(net, "first", x[0].numpy()), "first"),
        (lambda net, x: setattr(net, "count", (x > 0).sum()), "count"),
        (lambda net, x: net.mean.copy_(x.mean((0, 1))), "mean"),
        (lambda net, x: net.history.append(x), "history.0"),
    ],
)
def test_a_stored_value_with_no_batch_axis_is_an_error(store, name):
    model = Net(lambda net, x, real: (store(net, x), x)[1])
    model.history, model.mean = [], nn.Buffer(torch.zeros(6))
    with pytest.raises(ShapeError, match=f"attribute `{name}` that forward stores.*no batch axis"):
        batch_invariant(model)(*vectors())
    assert not model.history and not model.mean.any()


def test_a_state_that_the_next_call_reads_is_an_error():
    def body(net, x, real):
        is_fitting = net.state is not None and net.state.shape[1] == len(x)
        y, net.state = net.gru(x, net.state if is_fitting else None)
        return y

    model = Net(body, gru=nn.GRU(6, 3, batch_first=True))
    model.state = None
    with pytest.raises(ShapeError, match="stores `state` from its samples, and reads it"):
        batch_invariant(model)(*vectors())


def test_counters_and_running_totals_are_the_loops():
    def body(net, x, real):
        net.tokens += real.sum()
        net.samples += len(x)
        net.mean = 0.9 * net.mean + 0.1 * x.mean()
        return x

    model, batch = Net(body), vectors()
    model.tokens, model.samples, model.mean = nn.Buffer(torch.tensor(0)), 0, torch.tensor(0.0)
    ours = batch_invariant(copy.deepcopy(model))
    loop(model, *batch)
    ours(*batch)
    assert (ours.tokens, ours.samples) == (sum(LENGTHS), len(LENGTHS))
    assert_close(ours.mean, model.mean)


def _cached_positions(net, x, real):
    if getattr(net, "table", x[:0]).shape != x.shape:
        net.table = torch.ones_like(x).cumsum(1).sin().type_as(x) + x.new_ones(1)
        net.length, net.scale = x.shape[1], x.shape[1] ** -0.5
    return x + net.table * net.scale


def _rotary_cache(net, x, real):
    if (length := int(real.sum(1).max())) > getattr(net, "cached_length", 0):
        net.cached_length = length
        net.register_buffer("cos", torch.arange(length).to(x).cos(), persistent=False)
    return x * net.cos[:length, None]


def _with(module):
    return Net(lambda net, x, real: over_time(net.layer, x), layer=module)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "build",
    [
        lambda: Net(_cached_positions),
        lambda: Net(_rotary_cache),
        lambda: _with(nn.utils.weight_norm(nn.Conv1d(6, 6, 1))),
        lambda: _with(nn.utils.spectral_norm(nn.Conv1d(6, 6, 1))).eval(),
        lambda: Net(lambda net, x, _: net.a((x > 0).sum(2)), a=nn.Embedding(7, 4, max_norm=0.5)),
        lambda: _with(nn.LazyConv1d(6, 1)),
        lambda: Net(
            lambda net, x, real: net.gru(x)[0],
            gru=nn.utils.weight_norm(nn.GRU(6, 3, batch_first=True), "weight_hh_l0"),
        ),
    ],
    ids=["positions", "rotary", "weight norm", "spectral norm", "max norm", "lazy", "flat weights"],
)
def test_what_does_not_come_from_the_samples_is_left_alone(build):
    model, (x, real) = batch_invariant(build()), vectors()
    found = model(x, real), model(x, torch.ones_like(real))
    expected = [stacked(loop(model, x, mask)) for mask in (real, torch.ones_like(real))]
    assert_close(found, expected)
