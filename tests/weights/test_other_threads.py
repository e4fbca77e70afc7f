"""A load changes nothing that another thread sees."""

import gc
import sys
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from shapesafe import deferred_init, materialize
from tests.weights.architectures import small_config
from tests.weights.models import Tied, built, on_meta


@contextmanager
def watching(look):
    """Gives all that `look()` returns at any call in the block, where a thread could cut in."""
    seen = set()
    sys.setprofile(lambda frame, event, arg: event == "call" and seen.add(look()))
    try:
        yield seen
    finally:
        sys.setprofile(None)


def settings():
    device = torch.utils._device.CURRENT_DEVICE
    return torch.get_default_dtype(), device, gc.get_threshold(), gc.isenabled()


def test_the_collector_and_the_default_device_stay():
    model, state = built(on_meta, Tied), Tied().state_dict()
    with watching(settings) as seen:
        materialize(model, state)
    assert seen == {settings()}


def test_replayed_draws_leave_the_global_generator_alone():
    def make():
        model = nn.Linear(8, 8)
        nn.init.sparse_(model.weight, 0.5)
        model.register_buffer("noise", torch.native_dropout(torch.ones(64), 0.5, True)[0])
        return model

    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(built(deferred_init, make))
    materialize(models[0])
    with watching(lambda: torch.default_generator.get_state().numpy().tobytes()) as seen:
        materialize(models[1])
    assert len(seen) == 1 and (models[1].weight == 0).sum(0).tolist() == [4] * 8
    assert set(models[1].noise.tolist()) == {0, 2}
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DiffLlamaModel", "LlavaModel"])  # One draws; one has parts.
def test_modules_that_another_thread_builds_during_a_load_in_half_are_float32(name):
    kind = getattr(pytest.importorskip("transformers"), name)
    config = small_config(kind)
    state, model = kind(config).state_dict(), built(deferred_init, kind, config)
    before = torch.get_rng_state()
    with watching(settings) as seen:
        materialize(model, state, dtype=torch.half)
    assert seen == {settings()} and torch.equal(torch.get_rng_state(), before)
    assert {x.dtype for x in model.parameters()} == {torch.half}
