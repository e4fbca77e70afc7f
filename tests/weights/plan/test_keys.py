"""Which key fills which tensor."""

import warnings

import pytest
import torch
from torch import nn

from shapesafe import deferred_init, materialize
from tests.support.tensors import assert_identical
from tests.weights.models import (
    Flux,
    assert_holds,
    built,
    each_build,
    each_empty_build,
    on_meta,
    random_state,
    refusal,
    saved,
    under,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@each_build
def test_finds_the_model_among_other_components(build, tmp_path):
    state = random_state(Flux())
    others = {f"{part}.{n}.weight": torch.ones(8) for part in ("vae", "te") for n in range(3)}
    path = saved(tmp_path, {**under("model.diffusion_model.", state), **others})
    model = built(build, Flux)
    report = materialize(model, path)
    assert_holds(model, state)
    assert (report.prefix, report.loaded) == ("model.diffusion_model.", list(state))
    assert sorted(report.unused) == sorted(others)
    assert all(text in str(report) for text in ("model.diffusion_model.", "vae.* (3)", "te.* (3)"))


@pytest.mark.parametrize(
    ("wrap", "prefix"),
    [
        (lambda state: {"state_dict": state, "epoch": 3}, "state_dict."),
        (lambda state: {"model": under("module.", state)}, "model.module."),
        (lambda state: under("_orig_mod.", state), "_orig_mod."),
        (lambda state: {k.replace("in.", "in._orig_mod."): v for k, v in state.items()}, ""),
    ],
)
def test_unwraps_what_trainers_save(wrap, prefix, tmp_path):
    state, model = random_state(Flux()), built(on_meta, Flux)
    torch.save(wrap(state), tmp_path / "last.pt")
    assert materialize(model, tmp_path / "last.pt").prefix == prefix
    assert_holds(model, state)


@pytest.mark.parametrize("name", ["module", "_orig_mod"])
@pytest.mark.parametrize("prefix", [None, "given"])
def test_adds_the_prefix_of_a_wrapper(name, prefix):
    state, model = random_state(Flux()), nn.ModuleDict({name: built(on_meta, Flux)})
    materialize(model, state, prefix=prefix and name)
    assert_holds(model[name], state)


def test_a_backbone_loads_under_a_new_head():
    state = random_state(Flux())
    model = built(deferred_init, lambda: nn.ModuleDict({"body": Flux(), "top": nn.Linear(5, 2)}))
    report = materialize(model, state, init="top")
    assert (report.prefix, report.initialized) == ("body.", ["top.weight", "top.bias"])
    assert "added" in str(report)
    assert_holds(model.body, state)


@pytest.mark.parametrize("lacking", [None, "model", "ema"])
def test_model_or_ema_is_the_users_choice(lacking):
    source = {"model": random_state(Flux()), "ema": random_state(Flux())}
    source.get(lacking, {}).pop("classifier.bias", None)
    model = built(on_meta, Flux)
    assert all(text in str(refusal(model, source)) for text in ("'model.'", "'ema.'", "prefix="))
    chosen = "model" if lacking == "ema" else "ema"
    materialize(model, source, prefix=chosen)
    assert_holds(model, source[chosen])


@each_build
def test_another_librarys_layout_is_refused_with_names_from_both_sides(build):
    state = {f"layers.{n}.w": t for n, t in enumerate(random_state(Flux()).values())}
    state["decoder.classifier.bias"] = torch.ones(5)
    message = str(refusal(built(build, Flux), state))
    assert all(text in message for text in ("Nothing matches", "layers.0.w", "time_in.in_layer"))


@pytest.mark.parametrize(
    "options", [{"prefix": ""}, {"prefix": "ema"}, {"prefix": "", "init": "*"}]
)
def test_a_prefix_that_is_given_is_not_second_guessed(options):
    source = under("module.", random_state(Flux()))
    assert "Nothing matches" in str(refusal(built(deferred_init, Flux), source, **options))


def test_an_empty_source_is_refused():
    assert "no tensors" in str(refusal(Flux(), {}))


@each_empty_build
@pytest.mark.parametrize("absent", ["guidance_in", "time_in.out_layer.bias"])
def test_what_the_file_lacks_is_refused_by_name(build, absent):
    whole = random_state(Flux())
    state = {key: value for key, value in whole.items() if not key.startswith(absent)}
    model = built(build, Flux)
    error = refusal(model, state)
    assert f"init='{absent}'" in str(error)
    assert error.report.missing == [key for key in whole if key not in state]
    report = materialize(model, state, init=absent)
    assert report.initialized == error.report.missing
    assert ("reset_parameters" in str(report)) == (build is not deferred_init)
    for name in report.initialized:
        assert 0 < model.get_parameter(name).abs().max() <= 0.5


@each_empty_build
def test_a_head_of_another_size_is_refused_with_both_shapes(build):
    state, model = random_state(Flux(labels=9)), built(build, Flux)
    message = str(refusal(model, state))
    assert all(text in message for text in ("(5, 8)", "(9, 8)", "init='classifier'"))
    assert materialize(model, state, init="classifier").unused == list(state)[-2:]
    assert model(torch.ones(1, 4)).shape == (1, 5)


def test_a_transposed_weight_is_not_reshaped():
    refusal(built(on_meta, nn.Linear, 2, 3, bias=False), {"weight": torch.ones(2, 3)})


def test_a_scalar_saved_with_one_axis_loads():
    model = built(on_meta, lambda: nn.ParameterList([torch.ones(())]))
    materialize(model, {"0": torch.tensor([2.0])})
    assert_identical(model[0], torch.tensor(2.0))


@pytest.mark.parametrize("dtype", [torch.int8, torch.complex64])
def test_a_weight_of_another_kind_is_refused(dtype):
    model = built(on_meta, nn.Linear, 2, 2, bias=False)
    assert str(dtype) in str(refusal(model, {"weight": torch.ones(2, 2, dtype=dtype)}))


def test_rename_replaces_whole_segments_once():
    state = random_state(Flux())
    swapped = {"time_in": "guidance_in", "guidance_in": "time_in", "classifier": "mlp.fc"}
    source = {}
    for key, value in state.items():
        head, _, rest = key.partition(".")
        source[f"net.{swapped.get(head, head)}.{rest}"] = value
    model = built(on_meta, Flux)
    rename = {new: old for old, new in swapped.items()} | {"mlp": "no", "layer": "no", "net": ""}
    assert materialize(model, source, rename=rename).prefix == ""
    assert_holds(model, state)


def test_rename_may_be_a_function_that_drops_keys():
    state, model = random_state(Flux()), built(on_meta, Flux)
    source = {
        **{key.upper(): value for key, value in state.items()},
        "classifier.bias": torch.ones(1),
    }
    assert "both" in str(refusal(model, source, rename=str.lower))
    assert "rename" in str(refusal(model, source, rename=len, error=TypeError))
    report = materialize(model, source, rename=lambda key: key.lower() if key.isupper() else None)
    assert report.unused == ["classifier.bias"]
    assert_holds(model, state)


def test_gamma_and_beta_are_a_norms_weight_and_bias():
    state, model = random_state(nn.LayerNorm(3)), built(on_meta, nn.LayerNorm, 3)
    materialize(model, {"bert.gamma": state["weight"], "bert.beta": state["bias"]})
    assert_holds(model, state)


def test_an_exact_name_beats_an_old_spelling():
    model = built(
        on_meta, lambda: nn.ParameterDict({n: torch.ones(1) for n in ("gamma", "weight")})
    )
    assert refusal(model, {"gamma": torch.ones(1)}).report.missing == ["weight"]


def old_weight_norm():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.utils.weight_norm(nn.Linear(3, 2))


def new_weight_norm():
    return nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))


@each_empty_build
@pytest.mark.parametrize("writer", [old_weight_norm, new_weight_norm])
@pytest.mark.parametrize("reader", [old_weight_norm, new_weight_norm])
def test_either_weight_norm_loads_the_other(build, writer, reader):
    original, model, x = writer(), built(build, reader), torch.randn(4, 3)
    assert materialize(model, original.state_dict()).unused == []
    assert_identical(model.weight, original.weight)
    assert_identical(model(x), original(x))


def test_names_from_a_file_print_without_control_codes():
    state = {**random_state(Flux()), "\x1b[2Jevil\n": torch.ones(1)}
    assert "\x1b" not in str(materialize(built(on_meta, Flux), state, strict=False))
    assert "\x1b" not in str(refusal(Flux(), state))
    assert "\x1b" not in str(refusal(Flux(), {"\x1b[2J": torch.ones(1)}))
