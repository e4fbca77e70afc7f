"""Where each value comes from, and what each option does."""

import copy

import pytest
import torch
from torch import nn

from shapesafe import Report, deferred_init, materialize
from tests.support.tensors import assert_identical
from tests.weights.models import (
    Flux,
    Rotary,
    Tied,
    assert_holds,
    built,
    each_build,
    each_empty_build,
    fingerprint,
    on_meta,
    random_state,
    refusal,
    saved,
    with_accelerate,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.mark.parametrize("build", [deferred_init, with_accelerate])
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


def test_a_plain_meta_model_with_no_hook_is_refused_not_guessed():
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
    assert materialize(model, late).kept == list(first)[:4]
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


def test_the_weights_own_their_memory(tmp_path):
    state, from_file, from_mapping = random_state(Flux()), built(on_meta, Flux), Flux()
    path, expected = saved(tmp_path, state), copy.deepcopy(state)
    materialize(from_file, path), materialize(from_mapping, state)
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    for value in state.values():
        value.zero_()
    assert_holds(from_file, expected)
    assert_holds(from_mapping, expected)


def test_a_mapped_load_never_writes_to_its_file(tmp_path):
    state, model = random_state(Flux()), built(on_meta, Flux)
    path = saved(tmp_path, state)
    contents = path.read_bytes()
    materialize(model, path, mmap=True)
    assert_holds(model, state)
    model.classifier.weight.data.zero_()
    assert path.read_bytes() == contents


def test_a_list_of_sources_is_one_checkpoint(tmp_path):
    items, model = list(random_state(Flux()).items()), built(on_meta, Flux)
    materialize(model, [str(saved(tmp_path, dict(items[:5]))), dict(items[5:])], progress=False)
    assert_holds(model, dict(items))


@each_build
def test_a_dry_run_reports_the_load_and_reads_no_weights(build, tmp_path, monkeypatch):
    state, model = Tied().state_dict(), built(build, Tied)
    path, before = saved(tmp_path, state), fingerprint(model)
    with monkeypatch.context() as patch:
        patch.setattr("shapesafe._weights.stream.load", None)
        report = materialize(model, path, dry_run=True)
    assert fingerprint(model) == before
    assert isinstance(report, Report)
    assert report == materialize(model, path)


@each_empty_build
def test_a_dry_run_raises_what_the_load_would(build):
    error = refusal(built(build, nn.Linear, 2, 2), {"weight": torch.ones(2, 2)}, dry_run=True)
    assert (error.report.loaded, error.report.missing) == (["weight"], ["bias"])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"device": "meta"}, ValueError),
        ({"device": "gpu"}, ValueError),
        ({"device": "cuda:99"}, ValueError),
        ({"device": {"": 0}}, TypeError),
        ({"dtype": torch.int8}, ValueError),
        ({"dtype": "auto"}, ValueError),
        ({"dtype": float}, TypeError),
        ({"prefix": 1}, TypeError),
        ({"rename": "a"}, TypeError),
        ({"rename": {"a": 1}}, TypeError),
        ({"rename": {"": "a"}}, ValueError),
        ({"init": True}, TypeError),
        ({"init": [nn.Identity()]}, TypeError),
        ({"mmap": "yes"}, TypeError),
        ({"progress": "bar"}, TypeError),
    ],
)
def test_a_bad_option_is_named(options, error):
    (name,) = options
    assert name in str(refusal(built(on_meta, Flux), Flux().state_dict(), error=error, **options))


def test_other_bad_calls_are_explained():
    with pytest.raises(TypeError, match="Module"):
        materialize({})
    assert "source" in str(refusal(Flux(), dtype="checkpoint", error=ValueError))
    assert "source" in str(refusal(Flux(), Flux(), error=TypeError))
    with pytest.raises(RuntimeError, match="lazy"):
        materialize(nn.LazyLinear(2))


@pytest.mark.parametrize("block", [on_meta, deferred_init, torch.inference_mode])
def test_the_callers_block_does_not_leak_into_the_weights(block, tmp_path):
    path, model = saved(tmp_path, random_state(Flux())), built(deferred_init, Flux)
    with block():
        materialize(model, path, init="classifier")
    model(torch.ones(2, 4)).sum().backward()
    assert all(p.grad.isfinite().all() and not p.is_inference() for p in model.parameters())


@pytest.mark.parametrize("prefix", ["", "module."])
def test_work_grows_linearly_with_the_number_of_tensors(prefix):
    import cProfile
    import pstats

    def calls(layers):
        model = built(on_meta, lambda: nn.ModuleList(nn.BatchNorm1d(1) for _ in range(layers)))
        for module in (model, *model):
            module._register_load_state_dict_pre_hook(lambda *args: None)
        state = {
            prefix + k: torch.ones(v.shape, dtype=v.dtype) for k, v in model.state_dict().items()
        }
        with cProfile.Profile() as profile:
            materialize(model, state)
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(200) <= 10.5 * calls(20)


@pytest.mark.gpu
@each_build
def test_every_tensor_goes_to_the_gpu(build):
    state, model = random_state(Flux()), built(build, Flux)
    parameters = list(model.parameters())
    materialize(model, state, device="cuda")
    assert all(a is b and a.is_cuda for a, b in zip(parameters, model.parameters(), strict=True))
    assert_holds(model, state)
