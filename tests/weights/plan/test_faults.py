"""Loads that would succeed and be wrong."""

import json
import re

import pytest
import torch
from torch import nn

from shapesafe import LoadWarning, MaterializeError, deferred_init, materialize
from tests.weights.models import Flux, assert_holds, built, on_meta, saved, under
from tests.weights.models import refusal as error_of

pytestmark = pytest.mark.filterwarnings("error::shapesafe.LoadWarning")

STATE, ONE = Flux().state_dict(), torch.ones(1)
E4M3 = torch.float8_e4m3fn


def respelt(old, new):
    return {key.replace(old, new): x for key, x in STATE.items()}


SIGNS = {
    "PEFT's layers": respelt("classifier.weight", "classifier.base_layer.weight"),
    "GPTQ": respelt("classifier.weight", "classifier.qweight"),
    "too few layers": {**STATE, "blocks.3.0.weight": ONE},
    "an adapter": [STATE, {"base_model.model.classifier.lora_A.weight": ONE}],
    "not the checkpoint's": {**STATE, "blocks.0.1.bias": ONE},
}


def refusal(source, model=None, **options):
    return str(error_of(model or built(on_meta, Flux), source, **options))


def offered(message):
    """The `init=` and `ignore=` that an error gives, as a user would paste them."""
    found = re.findall(r"(init|ignore)=('.*?'|\[.*?\])", message)
    return {name: eval(value) for name, value in found}


def without(*words):
    return {key: x for key, x in STATE.items() if not any(word in key for word in words)}


@pytest.mark.parametrize("cause", SIGNS)
def test_a_sign_raises_unless_strict_is_false(cause):
    model = Flux()
    for strict in None, True:
        assert cause in refusal(SIGNS[cause], model, strict=strict)
    assert "unused" in str(error_of(model, SIGNS[cause], strict=False, error=LoadWarning))
    with pytest.warns(LoadWarning, match=f"unused: .*(classifier|blocks).*{cause}") as caught:
        materialize(model, SIGNS[cause], strict=False)
    assert [each.filename for each in caught] == [__file__]
    assert torch.equal(model.classifier.bias, STATE["classifier.bias"])


def test_no_advice_drops_the_weights_inside_pefts_layers():
    plain, wrapped = built(on_meta, Flux), built(on_meta, Flux)
    wrapped.classifier = nn.ModuleDict({"base_layer": wrapped.classifier})
    message = refusal(STATE, wrapped)
    assert "add the adapter afterwards" in message and not offered(message)
    message = refusal(respelt("classifier.", "classifier.base_layer."), plain)
    assert "merge its adapter" in message and not offered(message)


def test_keys_outside_the_prefix_fail_only_a_strict_load():
    source = {"model": STATE, "vae": {"conv.weight": ONE}, "optimizer": {0: {"exp_avg": ONE}}}
    materialize(model := Flux(), source)
    assert_holds(model, STATE)
    advice = offered(refusal(source, strict=True))
    assert advice == {"ignore": ["vae", "optimizer"]}
    materialize(Flux(), source, strict=True, **advice)


def test_one_shard_of_three_does_not_fill_a_real_model():
    model, shard = Flux(), dict(list(STATE.items())[:6])
    error = error_of(model, shard)
    assert error.report.missing == list(STATE)[6:]
    assert "classifier.weight" in str(error) and "strict=False" in str(error)
    assert not offered(str(error)) and not offered(refusal(shard))
    expected = {key: x.clone() for key, x in model.state_dict().items()} | shard
    materialize(model, shard, strict=False)
    assert_holds(model, expected)


def test_absent_statistics_raise_but_an_absent_or_extra_count_does_not():
    state = nn.BatchNorm1d(2).state_dict()
    message = refusal({key: state[key] for key in ("weight", "bias")}, nn.BatchNorm1d(2))
    assert "running_mean" in message and "running_var" in message and "num_batches" not in message
    count = {"num_batches_tracked": state.pop("num_batches_tracked")}
    materialize(nn.BatchNorm1d(2), state, strict=True)
    materialize(nn.LayerNorm(2), nn.LayerNorm(2).state_dict() | count, strict=True)


def test_a_legacy_tensor_with_no_key_raises():
    with on_meta():
        model = Flux()
        model.token = nn.Parameter(torch.Tensor(8))
    message = refusal(STATE, model)
    assert "  token" in message and "garbage" in message and not offered(message)


def test_absent_extra_state_raises():
    class Counting(nn.Linear):
        def set_extra_state(self, state):
            self.steps = state

    state = nn.Linear(2, 2).state_dict()
    assert "_extra_state" in refusal(state, Counting(2, 2))
    materialize(model := Counting(2, 2), state, strict=False)
    assert torch.equal(model.weight, state["weight"])


DEEPER = {f"blocks.{n}.{leaf}": ONE for n in (3, 4) for leaf in ("0.weight", "0.bias", "1.weight")}


@pytest.mark.parametrize(
    ("extra", "ignore"),
    [
        ({"norm.weight": ONE, "norm.bias": ONE}, "norm"),
        ({"reg_token": ONE}, "reg_token"),
        (DEEPER, ["blocks.3", "blocks.4"]),
        ({f"blocks.{n}.gate": ONE for n in range(3)}, "blocks.*.gate"),
        (under("ema.", STATE), "ema"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "module."])
def test_an_unused_key_raises_and_the_ignore_that_is_offered_works(extra, ignore, prefix):
    source = under(prefix, STATE | extra)
    message = refusal(source, prefix=prefix)
    assert prefix + next(iter(extra)) in message and offered(message) == {"ignore": ignore}
    materialize(model := built(on_meta, Flux), source, prefix=prefix, ignore=ignore, strict=True)
    assert_holds(model, STATE)


@pytest.mark.parametrize("ignore", ["fc", "fc.", "f?", "*.fc.*", ["fc.weight", "fc.bias", "aux"]])
def test_ignore_takes_the_forms_of_init(ignore):
    source = under("module.", STATE | {"fc.weight": ONE, "fc.bias": ONE})
    assert len(materialize(built(on_meta, Flux), source, ignore=ignore).unused) == 2
    assert "module.fc2.bias" in refusal(source | {"module.fc2.bias": ONE}, ignore=ignore)


def test_ignore_drops_no_key_that_the_model_needs():
    materialize(model := built(on_meta, Flux), STATE, ignore="*")
    assert_holds(model, STATE)
    with pytest.raises(TypeError, match="ignore must be"):
        materialize(model, STATE, ignore=[3])


def test_one_error_gives_all_the_options_that_are_needed_with_those_already_given():
    source = without("blocks.2", "time_in.in") | {"aux.weight": ONE, "extra": ONE}
    given = {"init": "blocks.2", "ignore": "extra"}
    advice = offered(refusal(source, model := built(deferred_init, Flux, 9), **given))
    init = ["blocks.2", "time_in.in_layer", "classifier"]
    assert advice == {"init": init, "ignore": ["extra", "aux"]}
    assert len(materialize(model, source, **advice).initialized) == 7


def test_another_backbone_with_one_wrong_shape_names_the_absent_tensors_too():
    source = {key if "classifier" in key else f"x{key}": x for key, x in STATE.items()}
    error = error_of(Flux(9), source)
    assert error.report.missing == list(STATE) and not offered(str(error))
    assert all(text in str(error) for text in ("These 17", "time_in.in_layer.weight", "(9, 8)"))


def test_ignore_is_not_advised_for_most_of_a_checkpoint():
    deep = {f"blocks.{n}.0.weight": ONE for n in range(3, 30)}
    assert not offered(message := refusal(STATE | deep)) and "too few layers" in message


def test_keys_that_were_displaced_or_dropped_never_count():
    source = {**STATE, "blocks.3.0.weight": ONE, "classifier.extra": ONE}
    drop = {"rename": lambda key: None if "blocks.3" in key else key}
    for options in drop, {"convert": lambda s: {k: s[k] for k in s if "blocks.3" not in k}}:
        report = materialize(
            built(on_meta, Flux, 9), source, init="classifier", strict=True, **options
        )
        assert len(report.unused) == 4


@pytest.mark.parametrize(
    ("chosen", "other"),
    [
        ("model.safetensors", "adapter_model.safetensors"),
        ("model.safetensors", "ema.safetensors"),
        ("init.safetensors", "model.pt"),
        ("init.safetensors", "best.ckpt"),
    ],
)
def test_an_adapter_or_a_second_model_in_the_folder_raises(tmp_path, chosen, other):
    path = saved(tmp_path, STATE, chosen)
    saved(tmp_path, {"x": ONE}, "optimizer.safetensors")
    torch.save(STATE, path.with_suffix(".bin"))
    materialize(Flux(), tmp_path, strict=True)
    saved(tmp_path, STATE, other)
    assert re.search(f"also holds {other}, .*{chosen}", refusal(tmp_path))
    with pytest.warns(LoadWarning, match=f"also holds {other}"):
        materialize(Flux(), tmp_path, strict=False)
    materialize(Flux(), path, strict=True)


@pytest.mark.slow
def test_offload_hooks_raise_and_the_advice_works():
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.cpu_offload(Flux(), "cpu")
    with pytest.raises(MaterializeError, match=r"offload hooks, on .*remove_hook_from_module"):
        materialize(model, STATE)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    materialize(model, STATE, strict=True)
    model(torch.ones(1, 4))
    torch.testing.assert_close(model.state_dict(), STATE, rtol=0, atol=0)


def test_init_is_not_advised_for_most_of_a_model():
    message = refusal({key if "classifier" in key else f"x{key}": x for key, x in STATE.items()})
    assert "rename=" in message and "init" not in message


def test_one_unmapped_module_is_named():
    others = {f"vae.{n}.weight": ONE for n in range(9)} | {"blocks.x.a": ONE, "blocks.x.b": ONE}
    assert "blocks.x.* (2)" in refusal({**STATE, **others})


def test_the_empty_weights_of_zero_3_are_named():
    message = refusal({key: x if x.dim() == 1 else torch.empty(0) for key, x in STATE.items()})
    assert "zero_to_fp32" in message and "classifier.weight" in message and "sizes" not in message


def test_a_modules_own_fp8_weight_and_scale_keep_their_dtypes():
    def make():
        layer = nn.Linear(2, 1)
        layer.weight = nn.Parameter(torch.full((1, 2), 448.0).to(E4M3), requires_grad=False)
        layer.register_buffer("weight_scale", torch.tensor(2 / 7))
        return layer

    materialize(model := built(on_meta, make), make().state_dict(), dtype=torch.bfloat16)
    assert [x.dtype for x in model.state_dict().values()] == [E4M3, torch.bfloat16, torch.float32]


def comfy(**settings):
    return {"fc.comfy_quant": torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)}


FP8 = {
    "fc.weight": torch.ones(12, 12).to(E4M3),
    "fc.weight_scale": torch.tensor([[1.0, 2], [3, 4]]),
}


def layer():
    return nn.ModuleDict({"fc": nn.Linear(12, 12, bias=False, device="meta")})


@pytest.mark.parametrize(
    ("beside", "words"),
    [
        ({**comfy(format="mxfp8"), "fc.weight_scale": torch.ones(12, 1).byte()}, "mxfp8"),
        (comfy(format="float8_e4m3fn", convrot=True), "convrot"),
        ({"fc.forward_hadamard_matrix": ONE}, "Hadamard"),
        ({"fc.v_input.weight": ONE}, "Hadamard"),
        ({"fc.input_quantizer._pre_quant_scale": ONE}, "pre_quant_scale"),
        ({"fc.weight_zero_point": ONE}, "zero point"),
    ],
)
def test_a_format_that_needs_more_than_a_scale_is_refused_by_name(beside, words):
    assert words in refusal({**FP8, **beside}, layer())


def test_plain_fp8_with_notes_beside_it_loads():
    beside = {
        **comfy(format="float8_e4m3fn"),
        "fc.weight_zero_point": 0 * ONE,
        "fc.input_scale": ONE,
        "fc.scale_input": ONE,
        "scaled_fp8": torch.zeros(2).to(E4M3),
    }
    assert "layer_scale" in refusal({**FP8, **beside, "layer_scale": ONE}, layer())
    materialize(model := layer(), {**FP8, **beside}, strict=True)
    assert model.fc.weight[-1, -1] == 4


@pytest.mark.parametrize(
    ("config", "block"),
    [
        ({"text_config": {"quantization_config": {"weight_block_size": [6, 6]}}}, 6),
        (
            {
                "quantization_config": {
                    "config_groups": {"0": {"weights": {"block_structure": [7, 7]}}}
                }
            },
            7,
        ),
        ({"quantization_config": {"weight_block_size": [128, 128]}}, None),
        ({"quantization_config": {"a": {"block_size": 6}, "b": {"block_size": 7}}}, None),
    ],
)
def test_a_block_size_anywhere_in_the_config_is_used_and_never_overruled(tmp_path, config, block):
    saved(tmp_path, FP8, "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    if block is None:
        assert "per block" in refusal(tmp_path, layer())
    else:
        materialize(model := layer(), tmp_path)
        assert model.fc.weight[0].tolist() == [1] * block + [2] * (12 - block)


@pytest.mark.parametrize(("grid", "block"), [((12, 3, 1), (1, 4)), ((3, 1, 3, 1), (4, 4))])
def test_scales_that_keep_an_axis_for_the_inside_of_a_block(grid, block):
    scale = torch.rand(grid)
    materialize(model := layer(), {**FP8, "fc.weight_scale": scale}, strict=True)
    assert torch.equal(model.fc.weight, torch.kron(scale.squeeze(), torch.ones(block)))


def in_blocks_of_96(folder, config, scale_name="weight_scale"):
    """The same grid of scales would fit blocks of 128."""
    state = {"weight": torch.ones(192, 192).to(E4M3), scale_name: FP8["fc.weight_scale"]}
    saved(folder, state)
    if config is not None:
        (folder / "config.json").write_text(f'{{"quantization_config": {config}}}')
    return nn.Linear(192, 192, bias=False, device="meta")


@pytest.mark.parametrize("size", ["[96, 96]", "[96.0, 96.0]", "96.0", '["96", "96"]'])
@pytest.mark.parametrize("name", ["weight_scale", "factor"])
def test_a_block_size_is_read_however_it_is_spelt(tmp_path, size, name):
    model = in_blocks_of_96(tmp_path, f'{{"weight_block_size": {size}}}', name)
    materialize(model, tmp_path, rename={"factor": "weight_scale"})
    assert torch.equal(model.weight, torch.kron(FP8["fc.weight_scale"], torch.ones(96, 96)))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ('{"weight_block_size": [96, 96],}', "config.json cannot be read: .*line 1"),
        ('{"weight_block_size": "96, 96"}', "config.json gives weight_block_size as '96, 96'"),
        ('{"weight_block_size": [96.5, 96]}', "whole numbers"),
        (None, "96x96 or .*128x128"),
    ],
)
def test_a_block_size_is_never_guessed(tmp_path, config, words):
    assert re.search(words, refusal(tmp_path, in_blocks_of_96(tmp_path, config)))


def test_a_short_last_block_is_never_guessed():
    source = {**FP8, "fc.weight": torch.ones(192, 160).to(E4M3)}
    model = nn.ModuleDict({"fc": nn.Linear(160, 192, False, "meta")})
    assert "State the size" in refusal(source, model)


@pytest.mark.parametrize("side", [96, 128])
def test_with_no_config_another_weight_may_show_the_block_size(side):
    scale, sizes = FP8["fc.weight_scale"], {"a": 192, "b": 384}
    state = {f"{name}.weight": torch.ones(n, n).to(E4M3) for name, n in sizes.items()}
    state |= {"a.weight_scale": scale, "b.weight_scale": torch.ones(384 // side, 384 // side)}
    model = nn.ModuleDict({name: nn.Linear(n, n, False, "meta") for name, n in sizes.items()})
    materialize(model, state)
    assert torch.equal(model.a.weight, torch.kron(scale, torch.ones(side, side))[:192, :192])


def test_a_broken_config_stops_only_a_load_that_needs_it(tmp_path):
    saved(tmp_path, STATE)
    (tmp_path / "config.json").write_text('{"layers": 3,}')
    materialize(model := built(on_meta, Flux), tmp_path)
    assert_holds(model, STATE)
    (tmp_path / "config.json").write_text('{"transformers_weights": "model.v2.safetensors",}')
    assert "config.json cannot be read" in refusal(tmp_path)
