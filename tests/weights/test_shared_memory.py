"""A model in shared memory, whose other processes must see a load."""

import pytest
import torch
from torch import nn

from shapesafe import materialize
from tests.weights.models import Flux, assert_holds, raising, random_state, refusal, saved


@pytest.mark.parametrize("mmap", [False, True])
def test_the_new_values_go_into_the_same_memory(tmp_path, mmap):
    model, state = Flux().share_memory(), random_state(Flux())
    seen_by_others = model.state_dict()
    materialize(model, saved(tmp_path, state), mmap=mmap)
    assert all(x.is_shared() for x in model.parameters())
    assert_holds(model, state)
    assert all(torch.equal(seen_by_others[key], x) for key, x in state.items())


def test_views_and_expanded_buffers_stay_shared():
    model = nn.Linear(2, 2)
    model.register_buffer("ids", torch.arange(2).expand(3, 2))
    model.row = model.weight.data[0].expand(4, 2)
    materialize(model.share_memory(), state := random_state(model))
    assert_holds(model, state)
    assert model.ids.is_shared() and model.row.data_ptr() == model.weight.data_ptr()


def test_a_cast_is_shared_anew():
    model, state = Flux().share_memory(), random_state(Flux())
    materialize(model, state, dtype=torch.float64)
    assert all(x.is_shared() for x in model.parameters())
    assert_holds(model, {key: x.double() for key, x in state.items()})


def test_a_failed_commit_puts_the_old_values_back(monkeypatch):
    model = nn.GRU(2, 2).share_memory()
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", raising(MemoryError))
    refusal(model, random_state(model), error=MemoryError)


def test_a_second_load_frees_a_model_from_its_mapped_file(tmp_path):
    materialize(model := nn.Linear(2, 2), saved(tmp_path, random_state(model)), mmap=True)
    mapped = model.weight.data
    materialize(model, random_state(model))
    assert model.weight.data_ptr() != mapped.data_ptr()
