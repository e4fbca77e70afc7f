"""Against `from_pretrained`, on every parameter, buffer, dtype and tie."""

import pytest
import torch
from safetensors.torch import load_file

from shapesafe import LoadWarning, MaterializeError, deferred_init, materialize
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
    with pytest.warns(LoadWarning, match=r"bert.encoder.layer.1.\*.*too few layers"):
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
    with pytest.raises(LoadWarning, match=r"(?s)classifier.*new head, name it in init="):
        materialize(model, tmp_path)
    assert materialize(model, tmp_path, init="classifier").initialized[-1] == "classifier.bias"
