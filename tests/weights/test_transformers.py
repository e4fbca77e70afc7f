"""Against `from_pretrained`, on every parameter, buffer, dtype and tie."""

import functools
import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from shapesafe import MaterializeError, deferred_init, materialize
from shapesafe._runtime.torch_private.lookup import private
from shapesafe._weights import default_dtype, libraries
from tests.weights.architectures import compare, differences, loaded, save_random, small_config
from tests.weights.models import built, on_meta

pytestmark = pytest.mark.slow

CLASSES = """
    ViTForImageClassification ViTModel DeiTModel BeitModel SwinForImageClassification Dinov2Model
    DetrForObjectDetection ConditionalDetrModel SegformerForSemanticSegmentation ConvNextModel
    RTDetrV2ForObjectDetection LlavaForConditionalGeneration PaliGemmaForConditionalGeneration
    Qwen2VLForConditionalGeneration GPTNeoXForCausalLM MixtralForCausalLM DeepseekV3ForCausalLM
    Qwen2MoeForCausalLM Qwen3MoeForCausalLM OlmoeForCausalLM PhimoeForCausalLM GptOssForCausalLM
    Qwen3VLMoeForConditionalGeneration GraniteMoeForCausalLM MarianMTModel
    T5ForConditionalGeneration BartForConditionalGeneration BertForMaskedLM RobertaModel
    DistilBertModel AlbertModel ElectraModel GPT2LMHeadModel LlamaForCausalLM MistralForCausalLM
    GemmaForCausalLM PhiForCausalLM OPTForCausalLM BloomForCausalLM CLIPModel
    WhisperForConditionalGeneration ModernBertModel NomicBertModel
""".split()  # noqa: SIM905


@pytest.fixture
def saved(tmp_path):
    transformers = pytest.importorskip("transformers")

    def save(name):
        if not hasattr(transformers, name):
            pytest.skip(f"this transformers has no {name}")
        kind = getattr(transformers, name)
        save_random(kind, small_config(kind), tmp_path)
        return kind, load_file(tmp_path / "model.safetensors")

    return save


@pytest.mark.parametrize("name", CLASSES)
def test_equals_from_pretrained(name, saved, tmp_path):
    assert compare(saved(name)[0], tmp_path) == []


@pytest.mark.parametrize(
    "name", ["ViTModel", "MixtralForCausalLM", "LlavaForConditionalGeneration"]
)
@pytest.mark.parametrize("prefix", [None, "state_dict.module"])
def test_the_prefix_is_found_on_converted_names(name, prefix, saved, tmp_path):
    kind, state = saved(name)
    source = {"state_dict": {f"module.{key}": x for key, x in state.items()}}
    model = loaded(kind, tmp_path, "meta", None, source, prefix=prefix)
    assert differences(model, kind.from_pretrained(tmp_path, dtype=torch.float32)) == []
    with pytest.raises(MaterializeError, match="more than one prefix"):
        loaded(kind, tmp_path, "meta", None, {"model": state, "ema": state})


def test_a_library_model_inside_ones_own(saved, tmp_path):
    kind, state = saved("MixtralForCausalLM")
    reference = kind.from_pretrained(tmp_path)
    for source in state, {"net": state}:
        model = torch.nn.ModuleDict({"net": built(on_meta, kind, reference.config)})
        materialize(model, source, strict=True)
        assert differences(model["net"], reference) == []


def test_names_that_already_match_are_not_converted(saved, tmp_path):
    kind, _ = saved("Qwen3VLMoeForConditionalGeneration")
    reference = kind.from_pretrained(tmp_path, dtype=torch.float32)
    assert (
        differences(loaded(kind, tmp_path, "meta", None, reference.state_dict()), reference) == []
    )


def test_an_absent_expert_is_refused(saved, tmp_path):
    kind, state = saved("MixtralForCausalLM")
    shifted = {key.replace("experts.1.", "experts.4."): x for key, x in state.items()}
    with pytest.raises(MaterializeError, match="none with the number 1"):
        loaded(kind, tmp_path, "meta", None, shifted)


def test_experts_in_fp8_are_scaled_before_they_are_stacked(saved, tmp_path):
    kind, state = saved("MixtralForCausalLM")
    narrow, wide = dict(state), dict(state)
    for index, key in enumerate([key for key in state if ".experts." in key]):
        narrow[key] = state[key].to(torch.float8_e4m3fn)
        narrow[f"{key}_scale_inv"] = scale = torch.rand(len(state[key]), 1) + index
        wide[key] = narrow[key].float() * scale
    models = (loaded(kind, tmp_path, "meta", torch.bfloat16, each) for each in (narrow, wide))
    assert differences(*models) == []


def test_t5_keeps_wo_in_float32(saved, tmp_path):
    model = loaded(saved("T5ForConditionalGeneration")[0], tmp_path, "meta", torch.float16)
    layer = model.encoder.block[0].layer[1].DenseReluDense
    assert (layer.wi.weight.dtype, layer.wo.weight.dtype) == (torch.float16, torch.float32)


def test_weights_stay_when_the_library_builds_round_them(saved, tmp_path):
    import transformers

    kind, state = saved("BertModel")
    encoder = loaded(kind, tmp_path, "meta", None)
    config = kind.config_class.from_pretrained(tmp_path, is_decoder=True, add_cross_attention=True)
    transformers.EncoderDecoderModel(encoder=encoder, decoder=transformers.BertLMHeadModel(config))
    torch.testing.assert_close(dict(encoder.state_dict()), state, rtol=0, atol=0)


def test_a_pooler_that_a_tagger_lacks_is_no_sign_but_a_layer_too_many_is(saved, tmp_path):
    import transformers

    kind, _ = saved("BertForPreTraining")
    tagger = transformers.BertForTokenClassification
    loaded(tagger, tmp_path, "meta", None, init="classifier")
    config = kind.config_class.from_pretrained(tmp_path, num_hidden_layers=1)
    with pytest.raises(MaterializeError, match=r"bert.encoder.layer.1.\*.*too few layers"):
        materialize(built(on_meta, kind, config), tmp_path)


def test_computed_buffers_that_from_pretrained_loses(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Custom(transformers.PreTrainedModel):
        config_class = transformers.BertConfig

        def __init__(self, config):
            super().__init__(config)
            self.scale = torch.nn.Linear(4, 4)
            self.register_buffer("window", torch.hann_window(64), persistent=False)
            self.post_init()

    original = Custom(transformers.BertConfig())
    original.save_pretrained(tmp_path)
    materialize(model := built(deferred_init, Custom, original.config), tmp_path)
    assert differences(model, original) == []


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("google/vit-base-patch16-224", "ViTForImageClassification"),
        ("facebook/detr-resnet-50", "DetrForObjectDetection"),
    ],
)
def test_pretrained_models_load_from_the_hub(name, architecture):
    kind = getattr(pytest.importorskip("transformers"), architecture)
    model = loaded(kind, name, "deferred", None, f"hf://{name}")
    assert differences(model, kind.from_pretrained(name)) == []


def test_a_tensor_that_is_given_twice_or_fits_twice_is_refused(saved, tmp_path):
    kind, state = saved("ViTModel")
    reference = kind.from_pretrained(tmp_path)
    newer = {key: x for key, x in reference.state_dict().items() if key not in state}
    if newer:
        with pytest.raises(MaterializeError, match="more than once"):
            loaded(kind, tmp_path, "meta", None, [state, dict([newer.popitem()])])
    pair = torch.nn.ModuleDict({name: kind(reference.config) for name in ("teacher", "student")})
    with pytest.raises(MaterializeError, match="more than one prefix"):
        materialize(pair, tmp_path)


def test_a_config_that_was_edited_since_does_not_stop_a_cast(saved, tmp_path):
    kind, _ = saved("BertModel")
    model = built(on_meta, kind, kind.config_class.from_pretrained(tmp_path))
    model.config.num_attention_heads = 7
    materialize(model, tmp_path, dtype=torch.bfloat16)
    assert model.dtype == torch.bfloat16


@pytest.mark.filterwarnings("error::shapesafe.LoadWarning")
def test_the_advice_for_a_new_head_works(saved, tmp_path):
    import transformers

    config = saved("BertForPreTraining")[0].config_class.from_pretrained(tmp_path)
    model = transformers.BertForSequenceClassification(config)
    with pytest.raises(MaterializeError, match=r"(?s)classifier.weight.*strict=False"):
        materialize(model, tmp_path)
    assert materialize(model, tmp_path, init="classifier").initialized[-1] == "classifier.bias"


@pytest.mark.parametrize(
    ("file", "model"),
    [
        ("BertForPreTraining", "BertModel"),
        ("BertForPreTraining", "BertForMaskedLM"),
        ("T5ForConditionalGeneration", "T5EncoderModel"),
        ("GPT2DoubleHeadsModel", "GPT2LMHeadModel"),
    ],
)
def test_another_tasks_head_is_no_fault_but_a_final_norm_is(saved, tmp_path, file, model):
    import transformers

    _, state = saved(file)
    kind = getattr(transformers, model)
    assert differences(loaded(kind, tmp_path, "meta", None), kind.from_pretrained(tmp_path)) == []
    base = f"{kind.base_model_prefix}." if model != "T5EncoderModel" else "encoder."
    with pytest.raises(MaterializeError, match=r"unused: .*last_norm.weight"):
        loaded(kind, tmp_path, "meta", None, state | {f"{base}last_norm.weight": torch.ones(1)})


@pytest.mark.filterwarnings("ignore::shapesafe.LoadWarning")
@pytest.mark.parametrize(
    ("file", "model"),
    [
        ("BertForPreTraining", "BertForSequenceClassification"),
        ("ViTForMaskedImageModeling", "ViTForImageClassification"),
        ("Wav2Vec2ForPreTraining", "Wav2Vec2ForCTC"),  # Its quantizer has no head's usual name.
        ("GPTNeoXForCausalLM", "GPTNeoXForSequenceClassification"),  # Saved under an old name.
        ("ModernBertForMaskedLM", "ModernBertForTokenClassification"),  # Its body has a final_norm.
    ],
)
def test_beside_the_body_only_a_head_of_the_models_own_family_is_no_fault(file, model, tmp_path):
    transformers = pytest.importorskip("transformers")
    kind, other = getattr(transformers, model), getattr(transformers, file)
    save_random(other, config := small_config(other), tmp_path)
    state, model = load_file(tmp_path / "model.safetensors"), built(deferred_init, kind, config)
    init = materialize(kind(config), state, strict=False, dry_run=True).kept
    for key in "final_norm.weight", "reg_token":
        with pytest.raises(MaterializeError, match=f"unused: {key}\\. "):
            materialize(model, state | {key: torch.ones(1)}, init=init)
    assert materialize(model, state, init=init).unused


@pytest.mark.filterwarnings("ignore::shapesafe.LoadWarning")
def test_a_language_head_that_is_saved_inside_its_tower_is_no_fault(tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5")
    other = transformers.Gemma3ForConditionalGeneration
    config = small_config(other)
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = False
    save_random(other, config, tmp_path)
    model = built(deferred_init, transformers.Gemma3ForSequenceClassification, config)
    assert materialize(model, tmp_path, init="score").unused == ["language_model.lm_head.weight"]


@pytest.mark.parametrize(
    ("file", "model"), [("SiglipModel", "SiglipTextModel"), ("SamModel", "SamVisionModel")]
)
def test_one_tower_loads_from_the_whole_models_file(saved, tmp_path, file, model):
    import transformers

    saved(file)
    kind = getattr(transformers, model)
    reference = kind.from_pretrained(tmp_path)
    assert differences(loaded(kind, tmp_path, "meta", None), reference) == []


def test_a_head_that_was_trained_apart_is_untied_unless_an_optimizer_holds_it(saved, tmp_path):
    kind, state = saved("T5ForConditionalGeneration")
    save_file(
        state | {"lm_head.weight": state["shared.weight"] + 1}, tmp_path / "model.safetensors"
    )
    reference = kind.from_pretrained(tmp_path)
    for build in "meta", "deferred":
        assert differences(model := loaded(kind, tmp_path, build, None), reference) == []
        assert model.all_tied_weights_keys == reference.all_tied_weights_keys
    model = built(on_meta, kind, reference.config)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(MaterializeError, match="trained untied"):
        materialize(model, tmp_path)
    assert optimizer.param_groups[0]["params"][0] is model.lm_head.weight


@pytest.mark.parametrize("name", ["bert", "backbone"])
def test_a_tagger_of_ones_own_takes_a_pretraining_file(saved, tmp_path, name):
    import transformers

    kind, state = saved("BertForPreTraining")
    with deferred_init():
        body = transformers.BertModel(kind.config_class.from_pretrained(tmp_path), False)
        model = torch.nn.ModuleDict({name: body, "classifier": torch.nn.Linear(32, 3)})
    materialize(model, tmp_path, init="classifier")
    key = "bert.embeddings.word_embeddings.weight"
    assert torch.equal(body.get_input_embeddings().weight, state[key])


def test_only_a_meta_model_that_is_loaded_for_inference_ends_in_eval_mode(saved, tmp_path):
    kind, _ = saved("GPT2LMHeadModel")
    config = kind.config_class.from_pretrained(tmp_path)

    def modes(model, *source, **options):
        materialize(model, *source, **options)
        return {module.training for module in model.modules()}

    def empty():
        return built(deferred_init, kind, config)

    assert modes(empty(), tmp_path) == {False}
    (checkpointed := empty()).gradient_checkpointing_enable()
    for model in kind(config), checkpointed, torch.nn.ModuleDict({"net": empty()}):
        assert modes(model, tmp_path) == {True}
    assert modes(empty()) == modes(empty(), tmp_path, dry_run=True) == {True}
    assert modes(empty(), tmp_path, init="transformer.ln_f") == {True}


def test_the_folders_generation_config_lies_under_the_users_own_settings(saved, tmp_path):
    kind, _ = saved("GPT2LMHeadModel")
    config, path = kind.config_class.from_pretrained(tmp_path), tmp_path / "generation_config.json"
    path.write_text('{"num_beams": 3, "max_length": 7, "eos_token_id": [1, 2]}')
    model = built(on_meta, kind, config)
    model.generation_config.max_length = 9
    materialize(model, tmp_path)
    found = model.generation_config
    assert (found.num_beams, found.max_length, found.eos_token_id) == (3, 9, [1, 2])
    path.write_text('{"num_beams": 3,}')
    with pytest.raises(MaterializeError, match=r"generation_config.json cannot be read"):
        materialize(model, tmp_path)
    path.unlink()
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | {"num_beams": 4}))
    assert loaded(kind, tmp_path, "meta", None).generation_config.num_beams == 4


def test_a_generation_config_that_the_user_assigned_stays(saved, tmp_path):
    kind, _ = saved("GPT2LMHeadModel")
    (tmp_path / "generation_config.json").write_text('{"num_beams": 3}')
    model = built(on_meta, kind, kind.config_class.from_pretrained(tmp_path))
    model.generation_config = type(model.generation_config)(max_new_tokens=5)
    materialize(model, tmp_path)
    assert (model.generation_config.num_beams, model.generation_config.max_new_tokens) == (3, 5)


def test_a_second_checkpoint_replaces_the_firsts_generation_config(saved, tmp_path):
    kind, _ = saved("GPT2LMHeadModel")
    path = tmp_path / "generation_config.json"
    path.write_text('{"num_beams": 3, "_from_model_config": true}')
    model = loaded(kind, tmp_path, "meta", None)
    path.write_text('{"num_beams": 2}')
    materialize(model, tmp_path)
    assert model.generation_config.num_beams == 2


def test_advice_to_pass_init_says_that_dropout_then_stays_on(saved, tmp_path):
    kind, _ = saved("GPT2LMHeadModel")
    state = kind.from_pretrained(tmp_path).state_dict()
    del state["transformer.ln_f.bias"]
    with pytest.raises(MaterializeError, match=r"init='transformer.ln_f.bias'.*model.eval\(\)"):
        materialize(built(on_meta, kind, kind.config_class.from_pretrained(tmp_path)), state)


def test_a_mark_that_the_library_no_longer_reads_is_an_error(saved, tmp_path, monkeypatch):
    kind, _ = saved("GPT2LMHeadModel")
    model = built(on_meta, kind, kind.config_class.from_pretrained(tmp_path))
    names = libraries._names_used_by(sys.modules["transformers"].PreTrainedModel)
    monkeypatch.setattr(libraries, "_names_used_by", lambda _: names - {"_is_hf_initialized"})
    with pytest.raises(MaterializeError, match="needs _is_hf_initialized from"):
        materialize(model, tmp_path)
    assert all(x.is_meta for x in model.parameters())


def test_finding_the_dtypes_does_not_hide_a_name_that_torch_has_lost(saved, tmp_path, monkeypatch):
    kind, _ = saved("GPT2LMHeadModel")
    model = built(on_meta, kind, kind.config_class.from_pretrained(tmp_path))
    monkeypatch.setattr(default_dtype, "own_draws", private("_lost"))
    with pytest.raises(RuntimeError, match=r"needs torch._lost"):
        materialize(model, tmp_path, dtype=torch.float16)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("T5ForConditionalGeneration", "modeling_utils.PreTrainedModel._get_dtype_plan"),
        ("T5ForConditionalGeneration", "core_model_loading.build_glob_alternation"),
        ("MixtralForCausalLM", "conversion_mapping.get_model_conversion_mapping"),
    ],
)
def test_a_name_that_the_library_has_lost_is_an_error(saved, tmp_path, monkeypatch, name, path):
    kind, _ = saved(name)
    module, *classes, lost = path.split(".")
    owner = functools.reduce(getattr, classes, sys.modules[f"transformers.{module}"])
    monkeypatch.delattr(owner, lost)
    with pytest.raises(MaterializeError, match=f"needs {lost} from"):
        loaded(kind, tmp_path, "meta", torch.float16)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("google-t5/t5-small", "T5ForConditionalGeneration"),
        ("openai/whisper-tiny", "WhisperForConditionalGeneration"),
    ],
)
def test_a_pretrained_model_generates_as_from_pretrained(name, architecture):
    kind = getattr(pytest.importorskip("transformers"), architecture)
    model, reference = loaded(kind, name, "meta", None, f"hf://{name}"), kind.from_pretrained(name)
    tokens = torch.tensor([[13959, 1566, 12, 2968, 10, 8774, 1]])
    x = tokens if "t5" in name else torch.randn(1, 80, 3000)
    assert model.generation_config == reference.generation_config
    with torch.no_grad():
        assert torch.equal(*(m(x, decoder_input_ids=tokens).logits for m in (model, reference)))
    assert torch.equal(*(m.generate(x, max_new_tokens=4) for m in (model, reference)))
