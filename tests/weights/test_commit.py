"""What survives a load, and that an interrupted commit changes nothing."""

import contextlib
import copy
import linecache
import sys

import pytest
import torch
from torch import nn

from shapesafe import deferred_init, materialize
from shapesafe._weights import commit
from tests.support.tensors import assert_identical
from tests.weights.models import (
    Flux,
    assert_holds,
    built,
    each_build,
    fingerprint,
    mixed_model,
    mixed_state,
    on_meta,
    raising,
    random_state,
    refusal,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@each_build
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_optimizer_hooks_and_attributes_made_beforehand_still_work(build, dtype):
    model, calls = built(build, Flux), []
    weight = model.classifier.weight
    model.time_in.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    weight.no_decay = True
    weight.register_hook(lambda grad: calls.append("gradient") or torch.ones_like(grad))
    weight.register_post_accumulate_grad_hook(lambda tensor: calls.append(tensor is weight))
    handle = weight.register_hook(lambda grad: calls.append("removed"))
    state = random_state(Flux())
    materialize(model, state, dtype=dtype)
    handle.remove()
    model(torch.ones(2, 4, dtype=dtype)).sum().backward()
    optimizer.step()
    assert model.classifier.weight is weight
    assert (type(weight), vars(weight), calls) == (
        nn.Parameter,
        {"no_decay": True},
        ["gradient", True],
    )
    assert_identical(weight, state["classifier.weight"].to(dtype) - 1)
    assert model.time_in.in_layer.weight.grad is None


@each_build
def test_recurrent_layers_run_on_the_new_weights(build):
    original, model, x = nn.LSTM(3, 4, 2), built(build, nn.LSTM, 3, 4, 2), torch.randn(5, 2, 3)
    materialize(model, original.state_dict())
    assert_identical(model(x)[0], original(x)[0])


@pytest.mark.parametrize("build", [deferred_init, on_meta, contextlib.nullcontext])
def test_channels_last_survives(build):
    model = built(build, nn.Conv2d, 3, 4, 3).to(memory_format=torch.channels_last)
    state = random_state(nn.Conv2d(3, 4, 3))
    materialize(model, state)
    assert_holds(model, state)
    assert model.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("build", [deferred_init, on_meta, contextlib.nullcontext])
def test_views_of_a_weight_follow_it(build):
    with build():
        model = nn.Linear(3, 2, bias=False)
        model.row, model.turned = model.weight.data[1], model.weight.T
        model.alias = nn.Parameter(model.weight.data)
    weight = torch.randn(2, 3)
    assert sorted(materialize(model, {"weight": weight}).tied) == ["alias", "row", "turned"]
    model.weight.data += 1
    for view, expected in [(model.row, weight[1]), (model.turned, weight.T), (model.alias, weight)]:
        assert_identical(view, expected + 1)
    model.turned.sum().backward()
    assert_identical(model.weight.grad, torch.ones(2, 3))


def test_a_real_gradient_follows_its_parameters_dtype():
    model = nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    materialize(model, dtype=torch.float64)
    assert_identical(model.bias.grad, torch.ones(2, dtype=torch.float64))


def test_a_cast_keeps_sparse_buffers_and_leaves_shared_attributes_to_their_owner():
    model, shared = built(on_meta, nn.Linear, 2, 2), torch.ones(2)
    model.register_buffer("graph", torch.eye(2).to_sparse())
    model.constant = shared
    materialize(model, random_state(nn.Linear(2, 2)), dtype=torch.float64, strict=False)
    assert (model.graph.is_sparse, model.graph.dtype) == (True, torch.float64)
    assert model.constant is shared and shared.dtype == torch.float32


def test_ctrl_c_at_every_line_of_the_commit_leaves_the_model_as_it_was():
    model, state, calls = mixed_model(), mixed_state(), []
    expected_fresh = copy.deepcopy(model[0])
    model[0].weight.register_hook(lambda grad: calls.append(grad))
    before, lines, files = fingerprint(model), 0, (commit.__file__,)

    def interrupt(frame, event, argument):
        nonlocal countdown
        if frame.f_code.co_filename not in files or frame.f_code.co_name != "do":
            return None
        # Python delivers no signal between a block's end and its `__exit__`; a tracer could.
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        countdown -= event in ("line", "return") and "with " not in line
        if countdown < 0:
            raise KeyboardInterrupt
        return interrupt

    while True:
        countdown, tracer = lines, sys.gettrace()
        sys.settrace(interrupt)
        try:
            materialize(model, state, init="0")
            break
        except KeyboardInterrupt:
            lines += 1
        finally:
            sys.settrace(tracer)
        assert fingerprint(model) == before and torch._C._is_torch_function_enabled()
    assert lines > 60
    materialize(expected_fresh)
    assert_holds(model, state | {f"0.{k}": v for k, v in expected_fresh.state_dict().items()})
    model[0](torch.randn(3, 2)).sum().backward()
    assert len(calls) == 1


def test_a_second_ctrl_c_does_not_stop_the_rollback(monkeypatch):
    undo, interrupts = commit._Swaps.undo, [KeyboardInterrupt] * 3

    def interrupted(self):
        undo(self)
        if interrupts:
            raise interrupts.pop()

    monkeypatch.setattr(commit._Rebind, "do", raising(KeyboardInterrupt))
    monkeypatch.setattr(commit._Swaps, "undo", interrupted)
    refusal(mixed_model(), mixed_state(), error=KeyboardInterrupt)
    assert not interrupts
