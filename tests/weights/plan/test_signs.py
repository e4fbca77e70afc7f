"""Loads that would succeed and be wrong."""

import json
import warnings

import pytest
import torch
from torch import nn

from shapesafe import LoadWarning, MaterializeError, materialize
from tests.weights.models import Flux, built, on_meta, saved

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


@pytest.mark.parametrize("cause", SIGNS)
def test_a_sign_warns_raises_or_is_silent(cause):
    model = Flux()
    with pytest.raises(MaterializeError, match=f"(?s)strict=True.*{cause}"):
        materialize(model, SIGNS[cause], strict=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", LoadWarning)
        with pytest.raises(LoadWarning):
            materialize(model, SIGNS[cause])
        assert not torch.equal(model.classifier.bias, STATE["classifier.bias"])
        materialize(Flux(), SIGNS[cause], strict=False)
    with pytest.warns(LoadWarning, match=f"unused: .*(classifier|blocks).*{cause}") as caught:
        materialize(model, SIGNS[cause])
    assert [each.filename for each in caught] == [__file__]
    assert torch.equal(model.classifier.bias, STATE["classifier.bias"])


@pytest.mark.filterwarnings("error::shapesafe.LoadWarning")
@pytest.mark.parametrize(
    "source",
    [
        {**STATE, "vae.conv.weight": ONE},
        {"model": STATE, "optimizer": {"state": {0: {"exp_avg": ONE}}}},
        {key: x for key, x in STATE.items() if "classifier" not in key},
    ],
    ids=["another component", "a trainer's state", "a partial file"],
)
def test_what_is_no_sign_fails_only_a_strict_load(source):
    materialize(Flux(), source)
    with pytest.raises(MaterializeError, match="strict=True"):
        materialize(Flux(), source, strict=True)


def test_keys_that_were_displaced_or_dropped_never_count():
    source = {**STATE, "blocks.3.0.weight": ONE, "classifier.extra": ONE}
    drop = {"rename": lambda key: None if "blocks.3" in key else key}
    for options in drop, {"convert": lambda s: {k: s[k] for k in s if "blocks.3" not in k}}:
        report = materialize(
            built(on_meta, Flux, 9), source, init="classifier", strict=True, **options
        )
        assert len(report.unused) == 4


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "ema.safetensors"])
def test_an_adapter_or_a_second_model_in_the_folder_warns(tmp_path, name):
    path = saved(tmp_path, STATE, "model.safetensors")
    for other in name, "model.fp16.safetensors", "optimizer.safetensors":
        saved(tmp_path, {"x": ONE}, other)
    with pytest.warns(LoadWarning, match=f"also holds {name}, which"):
        materialize(Flux(), tmp_path)
    materialize(Flux(), path, strict=True)


@pytest.mark.slow
def test_offload_hooks_warn_and_the_advice_works():
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.cpu_offload(Flux(), "cpu")
    with pytest.warns(LoadWarning, match="offload hooks, on .*remove_hook_from_module"):
        materialize(model, STATE, dry_run=True)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    materialize(model, STATE, strict=True)
    model(torch.ones(1, 4))
    torch.testing.assert_close(model.state_dict(), STATE, rtol=0, atol=0)


def refusal(source, model=None):
    with pytest.raises(MaterializeError) as caught:
        materialize(model or built(on_meta, Flux), source)
    return str(caught.value)


def test_init_is_not_advised_for_most_of_a_model():
    message = refusal({key if "classifier" in key else f"x{key}": x for key, x in STATE.items()})
    assert "rename=" in message and "init" not in message


def test_one_unmapped_module_is_named():
    others = {f"vae.{n}.weight": ONE for n in range(9)} | {"blocks.x.a": ONE, "blocks.x.b": ONE}
    assert "blocks.x.* (2)" in str(materialize(Flux(), {**STATE, **others}))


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


@pytest.mark.filterwarnings("error::shapesafe.LoadWarning")
def test_plain_fp8_with_notes_beside_it_loads():
    beside = {
        **comfy(format="float8_e4m3fn"),
        "fc.weight_zero_point": 0 * ONE,
        "fc.input_scale": ONE,
    }
    materialize(model := layer(), {**FP8, **beside})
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
