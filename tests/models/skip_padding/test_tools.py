"""It works inside the tools that people run transformers with."""

import copy
import runpy
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from shapesafe import SizeRule, any_size, patch, skip_padding, unpatch
from tests.models.skip_padding.nets import Meanwhile, Tagger, during_the_check, tagging
from tests.models.skip_padding.proof import (
    assert_same_step,
    assert_skips,
    close,
    ids_for,
    real_tokens,
    work_of,
)
from tests.models.skip_padding.test_zoo import BART, GROUPED, T5, built, with_labels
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


def checkpointed(model, reentrant, **options):
    model = copy.deepcopy(model).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant}, **options)
    return model


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("variant", ["plain", "offloaded", "hooked"])
def test_checkpointing_repeats_the_dropout_of_forward(reentrant, variant):
    plain = skip_padding(built("TokenClassification", "bert", {}).train())
    if variant == "offloaded" and torch.__version__ < "2.7" and not torch.cuda.is_available():
        pytest.skip("this torch cannot offload with no GPU")
    ours = checkpointed(plain, reentrant, offload=variant == "offloaded")
    if variant == "hooked":
        if type(unpatch(copy.deepcopy(ours)).bert.encoder.layer[0]).__call__ != nn.Module.__call__:
            pytest.skip("this transformers checkpoints round the hooks, as the next test does")
        ours.bert.encoder.layer[0].register_forward_hook(lambda *_: None)
    assert_same_step(ours, plain, lambda m: torch.manual_seed(0) and with_labels(REAL, 2)(m))
    assert saved_values(ours, with_labels(REAL, 2)) < 0.5 * saved_values(
        plain, with_labels(REAL, 2)
    )


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_round_a_users_hook_gives_the_padded_gradients(reentrant):
    class Checkpointed(nn.Sequential):
        def __call__(self, x):
            return checkpoint(super().__call__, x, use_reentrant=reentrant)

    inner = Checkpointed(nn.Dropout(), nn.Linear(16, 16))
    padded = Tagger(lambda model, x, real: model.inner(x), inner=inner)
    ours = skip_padding(copy.deepcopy(padded))
    ours.inner.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="inside a checkpoint"):
        ours(ids_for(REAL), REAL)
    assert_same_step(ours, padded, lambda m: torch.manual_seed(0) and tagging(REAL)(m))


def saved_values(model, run):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        run(model)
    return sum(sizes)


def sized(model):
    return any_size(model, SizeRule(multiple=4, dims=(-1,)), uncropped=("loss",))


@pytest.mark.parametrize("wrap", [skip_padding, patch, sized])
@pytest.mark.parametrize(
    ("head", "name", "options"),
    [("CausalLM", "llama", GROUPED | {"use_cache": False}), ("MaskedLM", "bert", NO_DROPOUT)],
)
def test_a_wrapped_model_is_checkpointed_as_its_library_does_it(wrap, head, name, options):
    plain, run = built(head, name, options).train(), with_labels(REAL)
    unwrapped = checkpointed(plain, reentrant=False)
    ours = wrap(copy.deepcopy(unwrapped))
    assert_same_step(ours, plain, run)
    assert saved_values(ours, run) <= saved_values(unwrapped, run) < 0.5 * saved_values(plain, run)
    ours.gradient_checkpointing_disable()
    assert_same_step(ours, plain, run)
    assert saved_values(ours, run) > saved_values(unwrapped, run)


@pytest.mark.filterwarnings("ignore:shapesafe mended")
def test_patch_fixes_a_checkpointed_layer_in_backward_too():
    layers = pytest.importorskip("transformers.modeling_layers")
    calls = []

    class Joining(layers.GradientCheckpointingLayer):
        gradient_checkpointing = True
        _gradient_checkpointing_func = staticmethod(partial(checkpoint, use_reentrant=False))

        def forward(self, x):
            calls.append(1)
            return torch.cat([x, x[..., :-1]], 1).square()

    x = torch.ones(1, 1, 5, requires_grad=True)
    patch(Joining())(x).sum().backward()
    assert len(calls) == 2 and x.grad.tolist() == [[[4, 4, 4, 6, 2]]]  # The edge is repeated.


def test_a_layer_that_had_a_hook_can_be_compiled():
    class Block(pytest.importorskip("transformers.modeling_layers").GradientCheckpointingLayer):
        def forward(self, x):
            return x.sin()

    padded = Tagger(lambda m, x, real: m.block(x), block=Block())
    ours, ids = skip_padding(copy.deepcopy(padded)), ids_for(REAL)
    with ours.block.register_forward_hook(lambda *_: None):
        close(ours(ids, REAL)[REAL], padded(ids, REAL)[REAL])
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert torch.equal(compiled(ids, REAL), padded(ids, REAL))


def test_a_refusal_in_generate_leaves_training_to_skip():
    options = GROUPED | {"layer_types": ["conv", "full_attention"], "conv_L_cache": 4}
    padded, left = built("CausalLM", "lfm2", options | {"conv_bias": True}), real_tokens("left")
    ours = skip_padding(copy.deepcopy(padded))

    def generate(model):
        return model.generate(ids_for(left), attention_mask=left.long(), max_new_tokens=3)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert torch.equal(generate(ours), generate(padded))
    run = with_labels(REAL)
    assert_same_step(ours.train(), padded.train(), run)
    assert work_of(lambda: run(ours)) < 0.9 * work_of(lambda: run(padded))


def test_whisper_is_told_once_that_its_mask_does_not_fit():
    sizes = {"num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 20}
    model = skip_padding(built("SpeechSeq2Seq", "whisper", BART | sizes))
    with pytest.warns(UserWarning, match=r"`attention_mask`, of shape \(6, 40\), does not") as seen:
        for _ in range(12):
            model(torch.randn(6, 8, 40), REAL.long(), decoder_input_ids=ids_for(REAL)[:, :3])
    assert len(seen) == 1


def test_a_first_request_for_hidden_states_during_a_check_stays_right():
    model, ids = skip_padding(built("MaskedLM", "bert", {})), ids_for(REAL)

    def count():
        return len(model(ids[:1], output_hidden_states=True).hidden_states)

    model.cls = nn.Sequential(model.cls, Meanwhile())
    with during_the_check(count) as counts:
        model(ids, attention_mask=REAL, output_hidden_states=True)
    assert [*counts, count()] == [3, 3]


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
    assert work_of(lambda: gradients(ours)) < 0.7 * work_of(lambda: gradients(padded))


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
