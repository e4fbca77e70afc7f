"""Unedited models give the padded model's results, for less work."""

import copy
import re
import runpy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shapesafe import skip_padding
from shapesafe._models.skip_padding import work_skipped
from tests.models.skip_padding.proof import (
    KINDS,
    WORDS,
    assert_same_step,
    assert_skips,
    close,
    ids_for,
    real_tokens,
)
from tests.support.host_build import ROOT

SMALL = {
    "vocab_size": WORDS, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "intermediate_size": 48, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2,
}  # fmt: skip
GROUPED = {"num_key_value_heads": 2}
BART = {
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "decoder_layers": 1,
    "decoder_attention_heads": 4,
    "decoder_start_token_id": 0,
}
T5 = {"d_ff": 48, "d_kv": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0}
EAGER = {"attn_implementation": "eager"}

ENCODERS = {
    "bert": {}, "bert, eager": EAGER, "roberta": {}, "xlm-roberta": {}, "mpnet": {}, "electra": {},
    "albert": {}, "distilbert": {"hidden_dim": 48}, "ernie": {}, "roformer": {}, "deberta": {},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"],
                   "position_buckets": 8},
    "modernbert": {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2},
    "megatron-bert": {}, "esm": {"position_embedding_type": "rotary", "mask_token_id": 3},
}  # fmt: skip
DECODERS = {
    "gpt2": {}, "llama": GROUPED, "mistral": GROUPED | {"sliding_window": 8}, "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 8}, "gemma": GROUPED | {"head_dim": 8},
    "phi": {}, "gpt_neox": {}, "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "mixtral": GROUPED | {"num_local_experts": 4, "output_router_logits": True,
                          "intermediate_size": 16},
}  # fmt: skip
TRANSLATORS = {"t5": T5, "mt5": T5, "bart": BART, "pegasus": BART}

# The quick tests leave out what imports transformers' models.
slow = pytest.mark.slow


def built(head, name, options):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name.partition(",")[0], **SMALL | options)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()
    with torch.no_grad():  # At their first values, attention would hardly matter.
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return model


def with_labels(real, classes=WORDS):
    ids = ids_for(real)

    def run(model):
        output = model(
            input_ids=ids,
            attention_mask=real.long(),
            labels=(ids % classes).masked_fill(~real, -100),
        )
        return output.logits[real], output.loss

    return run


@slow
@pytest.mark.parametrize("name", ENCODERS)
def test_encoders(name):
    model = built("TokenClassification", name, ENCODERS[name])
    for kind in KINDS:
        assert_skips(model, with_labels(real_tokens(kind), 2))


@slow
@pytest.mark.parametrize("name", DECODERS)
def test_decoders(name):
    model = built("CausalLM", name, DECODERS[name])
    for kind in KINDS:
        assert_skips(model, with_labels(real_tokens(kind)))


@slow
@pytest.mark.parametrize("name", TRANSLATORS)
@pytest.mark.parametrize("target", ["short", "as wide, and masked"])
def test_encoder_decoders(name, target):
    model = built("Seq2SeqLM", name, TRANSLATORS[name])
    for kind in KINDS:
        source = real_tokens(kind)
        real = torch.arange(source.shape[1]) < source.sum(1).flip(0).clamp(min=1)[:, None]
        real = real[:, :5] if target == "short" else real
        labels = ids_for(real, pad=-100)
        masks = {} if target == "short" else {"decoder_attention_mask": real.long()}

        def run(model):
            output = model(ids_for(source), attention_mask=source.long(), labels=labels, **masks)  # noqa: B023
            return output.logits[real], output.loss  # noqa: B023

        assert_skips(model, run, most=0.8)


@slow
@pytest.mark.parametrize("name", ["bert", "roberta", "gpt2", "llama"])
@pytest.mark.parametrize("kind", ["right", "left", "empty"])
def test_a_class_for_each_sequence(name, kind):
    real = real_tokens(kind)

    def run(model):
        output = model(
            ids_for(real), attention_mask=real.long(), labels=torch.arange(len(real)) % 2
        )
        return output.logits, output.loss

    assert_skips(built("SequenceClassification", name, {}), run)


@slow
@pytest.mark.parametrize("name", ["wav2vec2", "hubert"])
@pytest.mark.parametrize("norm", ["group", "layer"])
def test_speech(name, norm):
    options = {
        "conv_dim": [8, 8], "conv_kernel": [4, 2], "conv_stride": [4, 2], "feat_extract_norm": norm,
        "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2,
        "do_stable_layer_norm": norm == "layer", "ctc_loss_reduction": "mean",
        "ctc_zero_infinity": True,
    }  # fmt: skip
    model = built("CTC", name, options)
    for kind in "right", "square", "single":  # Its frames' mask comes from lengths.
        real = real_tokens(kind)
        heard = real.repeat_interleave(8, 1)
        sound, labels = torch.randn(heard.shape) * heard, torch.full((len(real), 1), 7)

        def run(model):
            output = model(sound, attention_mask=heard.long(), labels=labels)  # noqa: B023
            return output.logits[real], output.loss  # noqa: B023

        assert_skips(model, run)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch_first", [True, False], ids=["batch first", "time first"])
def test_torchs_encoder(kind, batch_first):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(
        16, 2, 32, 0.0, batch_first=batch_first, norm_first=kind == "left"
    )
    real = real_tokens(kind)
    x, weights = torch.randn(*real.shape, 16), torch.randn(16)

    def run(model):
        out = model(x if batch_first else x.transpose(0, 1), src_key_padding_mask=~real)
        out = (out if batch_first else out.transpose(0, 1))[real]
        return out, (out @ weights).mean()

    assert_skips(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), run)


@pytest.mark.parametrize("kind", ["right", "square"])
def test_torchs_transformer_with_a_source_and_a_target_of_one_width(kind):
    torch.manual_seed(0)
    source = real_tokens(kind)
    target, width = source.flip(0), source.shape[1]
    x, y, weights = torch.randn(*source.shape, 16), torch.randn(*source.shape, 16), torch.randn(16)
    masks = {
        "tgt_mask": torch.ones(width, width, dtype=torch.bool).triu(1),
        "src_key_padding_mask": ~source,
        "memory_key_padding_mask": ~source,
        "tgt_key_padding_mask": ~target,
    }

    def run(model):
        out = model(x, y, **masks)[target]
        return out, (out @ weights).mean()

    assert_skips(nn.Transformer(16, 2, 1, 1, 32, 0.0, batch_first=True), run)


@pytest.mark.parametrize("kind", ["right", "left", "holes", "square", "single"])
def test_attention_that_returns_its_weights(kind):
    torch.manual_seed(0)
    real = real_tokens(kind)
    x = torch.randn(*real.shape, 16)

    def run(model):
        out, weights = model(x, x, x, key_padding_mask=~real)
        return torch.cat([out[real], weights[real]], 1), out[real].square().mean()

    assert_skips(nn.MultiheadAttention(16, 2, batch_first=True), run)


class CrfTagger(nn.Module):
    def __init__(self, crf):
        super().__init__()
        self.words, self.emit = nn.Embedding(WORDS, 16), nn.Linear(16, 5)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
        self.crf = crf(5, batch_first=True)

    def forward(self, ids, lengths, tags):
        real = torch.arange(ids.shape[1]) < lengths[:, None]
        scores = self.emit(self.encoder(self.words(ids), src_key_padding_mask=~real))
        return self.crf.decode(scores, real), -self.crf(scores, tags, real, reduction="token_mean")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["right", "square", "single"])  # A CRF needs its first token.
def test_a_crf_tagger(kind):
    torch.manual_seed(0)
    real = real_tokens(kind)

    def run(model):
        paths, loss = model(ids_for(real), real.sum(1), ids_for(real) % 5)
        return torch.tensor([tag for path in paths for tag in path]), loss

    assert_skips(CrfTagger(pytest.importorskip("torchcrf").CRF), run)


@pytest.mark.parametrize("kind", ["right", "empty", "square", "single"])  # It takes lengths.
def test_a_lattice_with_hand_written_attention(kind):
    torch.manual_seed(0)
    model = runpy.run_path(str(ROOT / "examples/lattice_ner.py"))["LatticeTagger"]()
    real = real_tokens(kind)
    words = real.sum(1) // 3

    def run(model):
        logits = model(ids_for(real), real.sum(1) - words, words)[real]
        return logits, F.cross_entropy(logits, ids_for(real)[real] % 9)

    assert_skips(model, run, mask=lambda tokens, characters, words: characters + words)


@slow
@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_experts_get_only_the_kept_tokens(experts):
    if experts == "grouped_mm" and not hasattr(torch, "_grouped_mm"):
        pytest.skip("this torch has no grouped product, whose work the test counts")
    options = DECODERS["mixtral"] | {"experts_implementation": experts, "use_cache": False}
    padded, real = (
        built("CausalLM", "mixtral", options | {"intermediate_size": 256}),
        real_tokens("right"),
    )
    ours = assert_skips(padded, with_labels(real))
    said = work_skipped(ours, (ids_for(real),), {"attention_mask": real})
    assert re.search(r"skips 5\d%", said)
    ours.train().gradient_checkpointing_enable()
    assert_same_step(ours, padded, with_labels(real))


@slow
def test_bloom_and_its_custom_function():
    assert_skips(built("CausalLM", "bloom", {}), with_labels(real_tokens("right")))


@slow
@pytest.mark.parametrize(
    ("name", "culprit"),
    [("convbert", "key_conv_attn_layer.depthwise"), ("mobilebert", "embeddings")],
)
def test_a_library_model_that_reads_its_padding_runs_padded(name, culprit):
    padded = built("TokenClassification", name, {"embedding_size": 16, "intra_bottleneck_size": 32})
    ours = skip_padding(copy.deepcopy(padded))
    with pytest.warns(UserWarning, match=f"reads its padding in `.*{culprit}`") as caught:
        for kind in KINDS:
            assert_same_step(ours, padded, with_labels(real_tokens(kind), 2))
    assert sum("skip_padding" in str(each.message) for each in caught) == 1


@pytest.mark.hub
@pytest.mark.parametrize("name", ["dslim/bert-base-NER", "sentence-transformers/all-MiniLM-L6-v2"])
def test_pretrained_models_pass_the_check(name):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModel.from_pretrained(name)
    lines = (ROOT / "examples/ner_sample.txt").read_text().splitlines()[:8]
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        lines, padding=True, return_tensors="pt"
    )
    real = batch.attention_mask.bool()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "skip_padding")
        expected = model(**batch).last_hidden_state
        found = skip_padding(model)(**batch).last_hidden_state
    close(found[real], expected[real])
    assert not torch.allclose(found[~real], expected[~real], atol=1e-3)


@slow
def test_the_advice_for_left_padding_under_eager_attention_works():
    real, model = real_tokens("left"), built("CausalLM", "llama", EAGER)
    ids = ids_for(real)
    with pytest.warns(UserWarning, match="first real token from a pad"):
        with_labels(real)(skip_padding(copy.deepcopy(model)))

    def run(model):
        labels = ids.masked_fill(~(real & real.roll(1, 1)), -100)
        output = model(ids, attention_mask=real.long(), labels=labels)
        return output.logits[real], output.loss

    assert_skips(model, run)
