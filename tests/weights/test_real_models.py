"""Published checkpoints, against their own libraries' loaders."""

import inspect

import pytest
import torch

from shapesafe import materialize
from tests.support.tensors import assert_identical
from tests.weights.models import EMPTY, built, on_meta, refusal, with_accelerate

pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("poisoned_memory")]

TOKENS = torch.arange(100, 112)[None]
SOUND = torch.arange(2000.0).sin()[None]


def weights_of(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(name, "model.safetensors")


def hook_sets(kind, name):
    """In older transformers, only the constructor gives some tensors their values."""
    return name.rpartition(".")[2] in inspect.getsource(kind._init_weights)


@pytest.mark.parametrize(
    ("name", "architecture", "inputs", "absent"),
    [
        ("dslim/bert-base-NER", "BertForTokenClassification", {"input_ids": TOKENS}, []),
        ("distilbert/distilgpt2", "GPT2LMHeadModel", {"input_ids": TOKENS}, []),
        (
            "google-t5/t5-small",
            "T5ForConditionalGeneration",
            {"input_ids": TOKENS, "decoder_input_ids": TOKENS},
            [],
        ),
        (
            "facebook/wav2vec2-base-960h",
            "Wav2Vec2ForCTC",
            {"input_values": SOUND},
            ["wav2vec2.masked_spec_embed"],
        ),
    ],
    ids=["bert", "gpt2", "t5", "wav2vec2"],
)
@torch.no_grad()
def test_transformers_models_give_from_pretraineds_outputs(name, architecture, inputs, absent):
    import transformers

    kind, path = getattr(transformers, architecture), weights_of(name)
    reference = kind.from_pretrained(name).eval()
    expected = reference(**inputs).logits
    for build in EMPTY:
        model = built(build, kind, transformers.AutoConfig.from_pretrained(name)).eval()
        # Its constructor uses `torch.Tensor(n)`, which a default device does not reach.
        if absent and build is not on_meta:
            assert refusal(model, path).report.missing == absent
        if absent and build is with_accelerate and not hook_sets(kind, absent[0]):
            assert refusal(model, path, init=absent).report.missing == absent
            continue
        materialize(model, path, init=absent)
        assert_identical(model(**inputs).logits, expected)
        assert len(list(model.parameters())) == len(list(reference.parameters()))
        for each in map(model.get_parameter, absent):
            assert 0 <= each.min() < each.max() < 1


@torch.no_grad()
def test_timm_resnet_gives_its_own_loaders_outputs():
    import timm

    name, image = "resnet18.a1_in1k", torch.randn(1, 3, 64, 64)
    expected = timm.create_model(name, pretrained=True).eval()(image)
    for build in EMPTY:
        model = built(build, timm.create_model, name).eval()
        materialize(model, weights_of(f"timm/{name}"))
        assert_identical(model(image), expected)
