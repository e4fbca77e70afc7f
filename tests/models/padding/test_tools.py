"""It works inside the tools that people run transformers with."""

import copy
import runpy

import pytest
import torch
import torch.distributed as dist

from shapesafe import skip_padding
from tests.models.padding.nets import Tagger, tagging
from tests.models.padding.proof import (
    assert_same_step,
    assert_skips,
    close,
    ids_for,
    real_tokens,
    work_of,
)
from tests.models.padding.test_zoo import GROUPED, T5, built, with_labels
from tests.support.host_build import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:skip_padding")]
REAL = real_tokens("right")
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("lora", [True, False])
def test_checkpointing_with_and_without_lora(reentrant, lora):
    model = built("CausalLM", "llama", GROUPED | {"use_cache": False})
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    assert_skips(model.train(), with_labels(REAL))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_repeats_the_dropout_of_forward(reentrant):
    plain = skip_padding(built("TokenClassification", "bert", {}).train())
    checkpointed = copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(
        checkpointed, plain, lambda m: torch.manual_seed(0) and with_labels(REAL, 2)(m)
    )


def test_hidden_states_keep_their_gradients_from_the_first_call():
    def gradients(model):
        output = model(ids_for(REAL), attention_mask=REAL, output_hidden_states=True)
        for state in output.hidden_states:
            state.retain_grad()
        output.logits[REAL].square().sum().backward()
        return torch.stack([state.grad for state in output.hidden_states])

    padded = built("TokenClassification", "bert", {})
    ours = skip_padding(copy.deepcopy(padded))
    for _ in range(2):
        close(gradients(ours), gradients(padded))


@pytest.mark.parametrize(
    ("head", "name", "options", "kind"),
    [
        ("CausalLM", "gpt2", {}, "left"),
        ("CausalLM", "mistral", GROUPED | {"sliding_window": 8}, "left"),
        ("Seq2SeqLM", "t5", T5, "right"),
    ],
)
def test_generate(head, name, options, kind):
    padded, real = built(head, name, options), real_tokens(kind)
    ours = skip_padding(copy.deepcopy(padded))

    def generate(model):
        return model.generate(
            ids_for(real), attention_mask=real.long(), max_new_tokens=4, num_beams=2
        )

    assert torch.equal(generate(ours), generate(padded))
    assert work_of(lambda: generate(ours)) < 0.9 * work_of(lambda: generate(padded))


def test_trainer_and_save_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    padded = built("TokenClassification", "bert", NO_DROPOUT)
    ours, ids = skip_padding(copy.deepcopy(padded)), ids_for(REAL)
    rows = zip(ids, REAL.long(), (ids % 2).masked_fill(~REAL, -100), strict=True)
    data = [dict(zip(["input_ids", "attention_mask", "labels"], row, strict=True)) for row in rows]
    for model in ours, padded:
        settings = {
            "max_steps": 3,
            "optim": "sgd",
            "learning_rate": 0.1,
            "use_cpu": True,
            "report_to": [],
        }
        trainer = transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, **settings), train_dataset=data
        )
        trainer.train()
        model.loss = trainer.evaluate(data)["eval_loss"]
    assert ours.loss == pytest.approx(padded.loss, abs=1e-5)
    run = with_labels(REAL, 2)
    run(ours)  # The check.
    assert work_of(lambda: run(ours)) < work_of(lambda: run(padded))
    ours.save_pretrained(tmp_path / "saved")
    loaded = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(loaded.state_dict(), padded.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.hub
def test_pipeline():
    pipeline = pytest.importorskip("transformers").pipeline(
        "ner", "dslim/bert-base-NER", device="cpu"
    )
    lines = (ROOT / "examples/ner_sample.txt").read_text().splitlines()[:8]

    def tags():
        return [[(t["word"], t["entity"]) for t in line] for line in pipeline(lines, batch_size=8)]

    expected, work = tags(), work_of(tags)
    skip_padding(pipeline.model)
    assert tags() == expected and any(expected) and work_of(tags) < 0.8 * work


def test_replicas_as_data_parallel_makes_them():
    run_in_shards = runpy.run_path(str(ROOT / "examples/lattice_ner.py"))["run_in_shards"]
    real = REAL.repeat(2, 1)

    def run(model):
        logits = run_in_shards(model, ids_for(real), real)[real]
        return logits, logits.square().mean()

    assert_skips(Tagger(), run)


def summed(model, x, real):
    dist.all_reduce(count := real.sum())
    return x / count


def on_a_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    parallel = torch.nn.parallel.DistributedDataParallel
    # The ranks meet new kinds of padding at different times.
    batches = [[REAL, REAL.flip(1), REAL], [torch.ones_like(REAL), REAL, REAL.flip(1)]][rank]
    for ours in parallel(skip_padding(Tagger())), skip_padding(parallel(Tagger())):
        padded = parallel(Tagger())
        for real in batches:
            assert_same_step(ours, padded, tagging(real))
        assert work_of(lambda: tagging()(ours.module)) < work_of(lambda: tagging()(padded.module))  # noqa: B023
    ours, padded = skip_padding(Tagger(summed)), Tagger(summed)
    with pytest.warns(UserWarning, match="calls a collective"):
        for real in batches:
            assert_same_step(ours, padded, tagging(real), tolerance=0)
    dist.destroy_process_group()


def test_ddp_and_a_collective_in_forward_on_two_ranks(tmp_path):
    torch.multiprocessing.spawn(on_a_rank, (tmp_path / "store",), nprocs=2)
