"""Where each value comes from, and which dtype it gets."""

import copy

import pytest
import torch
from torch import nn

from shapesafe import deferred_init, materialize
from tests.support.tensors import assert_identical
from tests.weights.models import (
    WITH_ACCELERATE,
    Flux,
    Rotary,
    assert_holds,
    built,
    each_build,
    fingerprint,
    on_meta,
    random_state,
    refusal,
    saved,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.mark.parametrize("build", [deferred_init, WITH_ACCELERATE])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_what_no_checkpoint_holds_gets_the_constructors_values(build, dtype):
    eager, model = Rotary(), built(build, Rotary)
    state = random_state(eager) | {"inv_freq": torch.zeros(4)}
    del state["norm.num_batches_tracked"]
    assert materialize(model, state, dtype=dtype).unused == ["inv_freq"]
    for name in ("inv_freq", "position_ids", "table"):
        assert_identical(getattr(model, name), getattr(eager, name))
    assert_identical(model.levels[0], eager.levels[0])
    assert_identical(model.levels[1]["deep"], eager.levels[1]["deep"])
    assert_identical(model.norm.num_batches_tracked, torch.tensor(0))
    assert_identical(model.norm.running_var, state["norm.running_var"].to(dtype or torch.float32))


def test_a_meta_model_with_no_hook_is_refused_not_guessed():
    state = random_state(Rotary())
    del state["norm.num_batches_tracked"]
    error = refusal(built(on_meta, Rotary), state)
    assert error.report.missing == [
        "inv_freq",
        "position_ids",
        "table",
        "levels.0",
        "levels.1.deep",
    ]
    assert "deferred_init" in str(error)


def test_an_unsaved_buffer_with_no_other_origin_takes_the_checkpoints():
    model = built(on_meta, nn.Linear, 2, 2)
    model.register_buffer("mask", torch.empty(2, device="meta"), persistent=False)
    materialize(model, random_state(nn.Linear(2, 2)) | {"mask": torch.ones(2)})
    assert model.mask.tolist() == [1, 1]


@pytest.mark.parametrize("build", [deferred_init, on_meta])
def test_a_partly_real_model_keeps_what_the_checkpoint_lacks(build):
    first, second, model = random_state(Flux()), random_state(Flux()), built(build, Flux)
    early = {k: v for k, v in first.items() if k.startswith(("time_in", "classifier"))}
    late = {k: v for k, v in second.items() if not k.startswith("time_in")}
    model.load_state_dict(early, strict=False, assign=True)
    before = early["classifier.bias"].clone()
    assert materialize(model, late, strict=False).kept == list(first)[:4]
    assert_holds(model, early | late)
    assert_identical(early["classifier.bias"], before)


def test_a_filled_model_is_left_alone():
    model = Rotary()
    before = fingerprint(model)
    assert materialize(model).initialized == []
    assert fingerprint(model) == before


def test_reset_parameters_is_used_only_for_what_init_names():
    model = built(on_meta, Flux)
    assert len(refusal(model).report.missing) == len(model.state_dict())
    assert "reset_parameters" in str(materialize(model, init="*"))
    assert model.blocks[0][0].weight.tolist() == [1] * 8


@pytest.mark.parametrize(
    ("init", "count"),
    [
        ("classifier.bias", 1),
        ("blocks.1", 3),
        ("blocks.*.0", 6),
        ({"*.in_layer.bias", "blocks"}, 11),
    ],
)
def test_init_overrides_the_checkpoint(init, count):
    state, model = random_state(Flux()), built(deferred_init, Flux)
    fresh = copy.deepcopy(model)
    materialize(fresh)
    report = materialize(model, state, init=init)
    assert len(report.initialized) == count
    assert report.unused == report.initialized
    assert_holds(model, state | {name: fresh.get_parameter(name) for name in report.initialized})


@pytest.mark.parametrize("pattern", ["clasifier", "block", "in_layer", ""])
def test_a_pattern_that_matches_nothing_is_an_error(pattern):
    error = refusal(built(deferred_init, Flux), init=["blocks", pattern])
    assert f"init='{pattern}' matches no" in str(error)


def test_init_keeps_an_eager_models_own_head():
    model = Flux()
    head = model.classifier.weight.clone()
    assert "kept" in str(materialize(model, random_state(Flux(labels=9)), init="classifier"))
    assert_identical(model.classifier.weight, head)


@each_build
@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(None, torch.float32), ("checkpoint", torch.float16), (torch.bfloat16, torch.bfloat16)],
)
def test_dtype(build, dtype, expected, tmp_path):
    state, model = random_state(Flux().half()), built(build, Flux)
    materialize(model, saved(tmp_path, state), dtype=dtype)
    assert_holds(model, {name: value.to(expected) for name, value in state.items()})


def test_a_new_head_takes_the_checkpoints_dtype():
    model = built(deferred_init, Flux)
    materialize(model, random_state(Flux().bfloat16()), dtype="checkpoint", init="classifier")
    assert model(torch.ones(1, 4).bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("origin", ["loaded", "kept", "initialized"])
def test_a_value_out_of_range_is_refused_whatever_its_origin(origin):
    def make():
        return nn.ParameterDict({"large": torch.full((3,), 1e5)})

    model = make() if origin == "kept" else built(deferred_init, make)
    source = make().state_dict() if origin == "loaded" else None
    assert "large" in str(refusal(model, source, dtype=torch.float16))
