"""`Packing.inputs` gives each sequence its own result, or raises."""

import pytest
import torch

from shapesafe import Packing, ShapeError, length_mask

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

LENGTHS = [30, 9, 17, 4, 1]
SMALL = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}


def build(name, task, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SMALL, **options)
    return getattr(transformers, f"AutoModel{task}").from_config(config).eval()


def batch_of(lengths, side="right", classes=99):
    real = length_mask(lengths, max(lengths), side=side)
    ids, labels = torch.randint(3, 99, real.shape), torch.randint(classes, real.shape)
    return {
        "input_ids": ids.masked_fill(~real, 1),
        "attention_mask": real.long(),
        "labels": labels.masked_fill(~real, -100),
    }


def packed(model, batch):
    packing = Packing(keep=batch["attention_mask"])
    arguments = packing.inputs(model, **batch)
    assert len(arguments["input_ids"]) < len(batch["input_ids"])
    output = model(**arguments)
    return packing.unpack(output.logits), output.loss


def assert_each_gets_its_own(model, batch, logits, **tolerance):
    for ids, real, found in zip(
        batch["input_ids"], batch["attention_mask"].bool(), logits, strict=True
    ):
        torch.testing.assert_close(found[real], model(ids[real][None]).logits[0], **tolerance)


@pytest.mark.parametrize(
    ("name", "task", "options"),
    [
        ("bert", "ForMaskedLM", {}),
        ("roberta", "ForMaskedLM", {}),
        ("mpnet", "ForMaskedLM", {}),
        ("gpt2", "ForCausalLM", {}),
        ("gpt2", "ForTokenClassification", {"num_labels": 99}),
        ("mistral", "ForCausalLM", {"sliding_window": 6}),
        ("mistral", "ForCausalLM", {"sliding_window": 29}),
        ("llama", "ForCausalLM", {"attn_implementation": "eager"}),
        ("gemma2", "ForCausalLM", {"sliding_window": 64, "head_dim": 16}),
    ],
)
def test_each_sequence_gets_its_own_result_and_the_batch_its_loss(name, task, options):
    model, batch = build(name, task, **options), batch_of(LENGTHS)
    logits, loss = packed(model, batch)
    assert_each_gets_its_own(model, batch, logits)
    torch.testing.assert_close(loss, model(**batch).loss)


def test_left_padding_and_a_model_in_training():
    model, batch = build("gpt2", "ForCausalLM").train(), batch_of(LENGTHS, "left")
    state = torch.get_rng_state()
    Packing(keep=batch["attention_mask"]).inputs(model, **batch)
    assert model.training and torch.equal(torch.get_rng_state(), state)
    assert_each_gets_its_own(model.eval(), batch, packed(model, batch)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "task", "options"),
    [
        ("gemma2", "ForCausalLM", {"sliding_window": 6, "head_dim": 16}),
        ("modernbert", "ForMaskedLM", {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2}),
        ("lfm2", "ForCausalLM", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_a_model_that_no_mask_suits_raises(name, task, options, dtype):
    with pytest.raises(ValueError, match="skip_padding"):
        packed(build(name, task, **options).to(dtype), batch_of(LENGTHS))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_half_precision_is_no_false_alarm(device):
    model = build("llama", "ForCausalLM").to(device, torch.bfloat16)
    batch = {name: x.to(device) for name, x in batch_of(LENGTHS).items()}
    assert_each_gets_its_own(model, batch, packed(model, batch)[0], rtol=0, atol=1e-2)


def test_it_compares_once_and_again_only_when_a_window_starts_to_matter(monkeypatch):
    model, calls = build("mistral", "ForCausalLM", sliding_window=20), []
    forward = type(model).forward
    monkeypatch.setattr(type(model), "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    for lengths, compares in ([9, 4, 2], True), ([17, 3, 8], False), (LENGTHS, True):
        batch = batch_of(lengths)
        calls.clear()
        logits = packed(model, batch)[0]
        assert (len(calls) > 1) == compares
        assert_each_gets_its_own(model, batch, logits)


def test_a_pooled_output_raises():
    model, batch = build("bert", "ForSequenceClassification"), batch_of(LENGTHS)
    del batch["labels"]
    with pytest.raises(ValueError, match="pooled"):
        packed(model, batch)
    with pytest.raises(ShapeError, match=r"labels has shape \(5,\)"):
        packed(model, {**batch, "labels": torch.zeros(5, dtype=torch.int64)})


def test_labels_on_the_padding_raise():
    model, batch = build("bert", "ForMaskedLM"), batch_of(LENGTHS)
    with pytest.raises(ValueError, match="labels on the padding are not -100"):
        packed(model, {**batch, "labels": batch["input_ids"]})


def test_another_batch_or_another_kind_of_model_raises():
    model, batch = build("bert", "ForMaskedLM"), batch_of(LENGTHS)
    with pytest.raises(ShapeError, match="marks other tokens"):
        Packing(LENGTHS[::-1], 30).inputs(model, **batch)
    with pytest.raises(TypeError, match="model of transformers"):
        Packing(LENGTHS, 30).inputs(torch.nn.Identity(), **batch)
    with pytest.raises(TypeError, match="as tensors"):
        Packing(LENGTHS, 30).inputs(model, input_ids=batch["input_ids"].tolist())
