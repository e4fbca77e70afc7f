"""What survives a load, and that a failed load changes nothing."""

import contextlib
import copy
import gc
import os
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

from shapesafe import MaterializeError, deferred_init, materialize
from shapesafe._weights import commit, fill, staging, stream
from tests.support.tensors import assert_identical
from tests.weights.models import (
    Flux,
    Tied,
    assert_holds,
    built,
    each_build,
    fingerprint,
    on_meta,
    random_state,
    refusal,
    saved,
    with_accelerate,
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
    materialize(model, random_state(nn.Linear(2, 2)), dtype=torch.float64)
    assert (model.graph.is_sparse, model.graph.dtype) == (True, torch.float64)
    assert model.constant is shared and shared.dtype == torch.float32


def mixed_model():
    """Has deferred, plain meta, real and wrongly untied tensors."""
    parts = [built(deferred_init, nn.BatchNorm1d, 2), built(on_meta, nn.GRUCell, 1, 1, bias=False)]
    return nn.ModuleList([*parts, nn.Linear(2, 2), built(with_accelerate, Tied)])


def mixed_state():
    state = random_state(
        nn.ModuleList([nn.BatchNorm1d(2), nn.GRUCell(1, 1, False), nn.Linear(2, 2), Tied()])
    )
    return state | {"3.head.weight": state["3.embed.weight"]}


def open_resources():
    files = set(os.listdir("/proc/self/fd")) if sys.platform == "linux" else None
    return files, set(threading.enumerate()), gc.isenabled(), torch.is_grad_enabled()


def raising(error):
    def fail(*args, **kwargs):
        raise error("injected")

    return fail


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (fill, "Plan"),
        (staging, "_agreed_value"),
        (stream, "load"),
        (fill, "finish"),
        (fill, "Commit"),
    ],
)
def test_a_failure_at_any_stage_leaves_the_model_as_it_was(
    owner, name, error, tmp_path, monkeypatch
):
    model, state = mixed_model(), mixed_state()
    path, before = saved(tmp_path, state), open_resources()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, raising(error))
        refusal(model, path, error=error)
    assert open_resources() == before
    materialize(model, path)
    assert_holds(model, state)


def test_a_file_cut_short_after_planning_leaves_the_model_as_it_was(tmp_path):
    model, path = mixed_model(), saved(tmp_path, mixed_state())
    before = open_resources()

    def cut_short(key):
        os.truncate(path, size - 8)
        return key

    size = path.stat().st_size
    assert refusal(model, path, rename=cut_short).report.loaded
    assert open_resources() == before


def test_running_out_of_memory_while_initialising_leaves_the_model_as_it_was():
    model = mixed_model()
    with deferred_init():
        model.vast = torch.zeros(1 << 58)
    assert "vast" in str(refusal(model, mixed_state()))


@pytest.mark.parametrize("stage", ["tie_weights", "pre", "init", "post"])
def test_a_hook_that_meddles_and_raises_leaves_the_model_as_it_was(stage, tmp_path):
    def meddle(module, *args):
        module.weight.data.zero_()
        module.bias, module.in_features, module.added = None, 99, 1
        raise KeyError("injected")

    methods = {"tie_weights": "tie_weights", "init": "init_non_persistent_buffers"}
    layer = type("Layer", (nn.Linear,), {methods.get(stage, "unused"): meddle})(2, 2)
    if stage == "init":
        layer.table = torch.empty(2, device="meta")
    elif stage == "pre":
        layer.register_load_state_dict_pre_hook(meddle)
    elif stage == "post":
        layer.register_load_state_dict_post_hook(meddle)
    model, path = mixed_model().append(layer), saved(tmp_path, mixed_state())
    before = open_resources()
    error = refusal(model, path)
    assert isinstance(error.__cause__, KeyError) and "'4' (Layer)" in str(error)
    assert open_resources() == before


def test_an_error_does_not_keep_the_staged_weights_alive(monkeypatch):
    staged = []

    def fail(modules, slots, values, *rest):
        staged.extend(weakref.ref(value) for value in values.values())
        raise MaterializeError("injected")

    monkeypatch.setattr(fill, "finish", fail)
    error = refusal(built(on_meta, Flux), Flux().state_dict())
    assert error.__traceback__ and staged and all(ref() is None for ref in staged)


def test_ctrl_c_at_every_line_of_the_commit_leaves_the_model_as_it_was():
    model, state, calls = mixed_model(), mixed_state(), []
    expected_fresh = copy.deepcopy(model[0])
    model[0].weight.register_hook(lambda grad: calls.append(grad))
    before, lines = fingerprint(model), 0

    def interrupt(frame, event, argument):
        nonlocal countdown
        if frame.f_code.co_filename != commit.__file__ or frame.f_code.co_name != "do":
            return None
        countdown -= event in ("line", "return")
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
        assert fingerprint(model) == before
    assert lines > 100
    materialize(expected_fresh)
    assert_holds(model, state | {f"0.{k}": v for k, v in expected_fresh.state_dict().items()})
    model[0](torch.randn(3, 2)).sum().backward()
    assert len(calls) == 1


def test_a_second_ctrl_c_does_not_stop_the_rollback(monkeypatch):
    undo, interrupts = commit._Swap.undo, [KeyboardInterrupt] * 3

    def interrupted(self):
        undo(self)
        if interrupts:
            raise interrupts.pop()

    monkeypatch.setattr(commit._Rebind, "do", raising(KeyboardInterrupt))
    monkeypatch.setattr(commit._Swap, "undo", interrupted)
    refusal(mixed_model(), mixed_state(), error=KeyboardInterrupt)
    assert not interrupts


def test_threads_load_their_own_models_at_once(tmp_path):
    state = random_state(Flux())
    path, models = saved(tmp_path, state), []

    def load():
        for _ in range(5):
            model = built(deferred_init, Flux)
            materialize(model, path)
            models.append(model)

    threads = [threading.Thread(target=load) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(models) == 20 and gc.isenabled()
    for model in models:
        assert_holds(model, state)
