"""`explain` on a call that works and has a mask."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import shapesafe
from shapesafe._explain.leaks import explain_batch
from tests.models.batch_invariant.nets import (
    LENGTHS,
    Net,
    Tagger,
    conv_net,
    from_config,
    ids_of,
    images,
    masked_mean,
    over_time,
    speech_model,
    vectors,
    waveforms,
)

SOUND_TEXT = "The results do not depend on the batch"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def call(model, batch):
    return model, batch[:1], {"attention_mask": batch[1]}


def text(name, side="right", **options):
    return call(from_config(name, **options), ids_of(side=side))


def speech(name, **options):
    return call(speech_model(name, **options), waveforms())


def own(body, side="right", **modules):
    return call(Net(body, **modules).eval(), vectors(side=side))


def vision(backbone, body=lambda net, x, real: net.backbone(x)):
    return call(Net(body, backbone=backbone).eval(), images())


def tagger(**options):
    ids = ids_of()[0]
    ids = ids if options.get("batch_first", True) else ids.T
    return Tagger(**options).eval(), (ids, torch.tensor(LENGTHS)), {}


def linear(inputs=6):
    return nn.Linear(inputs, 6)


def conv(**options):
    return nn.Conv1d(6, 6, 3, **{"padding": 1, **options})


def resnet():
    import torchvision

    return torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4)


def mobilenet():
    import timm

    return timm.create_model("mobilenetv3_small_050", num_classes=4)


def conformer():
    model = from_config(
        "wav2vec2-bert", feature_projection_input_dim=6, conv_depthwise_kernel_size=3
    )
    return call(model, vectors(side="left"))


def encoder(**options):
    layer = nn.TransformerEncoderLayer(6, 2, 8, **options)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    x, real = vectors()
    x = x if options.get("batch_first") else x.transpose(0, 1)
    return model, (x,), {"src_key_padding_mask": ~real}


def causal(net, x, real):
    return over_time(net.causal, x)[:, : x.shape[1]]


def sorted_and_packed(net, x, real):
    lengths, order = real.sum(1).sort(descending=True)
    packed = net.gru(pack_padded_sequence(net.first(x[order]), lengths, True))[0]
    return net.last(pad_packed_sequence(packed, True)[0])[order.argsort()]


def decoded(net, x, real):
    return net.crf.decode(net.emit(x) * 9, real)


def crf(emit):
    import torchcrf

    return own(decoded, emit=emit, crf=torchcrf.CRF(6, batch_first=True))


def with_class_token(net, x, real):
    x = torch.cat([torch.ones_like(x[:, :1]), x], 1)
    return net.attend(x, x, x, key_padding_mask=~F.pad(real, (1, 0), value=True))[0]


def attention():
    return nn.MultiheadAttention(6, 2, batch_first=True)


def gru(**options):
    return nn.GRU(6, 6, batch_first=True, **options)


LAYER_NORM = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
GROUP_NORM = "feature_extractor.conv_layers.0.layer_norm"

# Each has the module that reads the padding. The model's own name is empty.
LEAKY = {
    "wav2vec2": (lambda: speech("wav2vec2"), GROUP_NORM),
    "HuBERT": (lambda: speech("hubert", head="AutoModelForCTC"), f"hubert.{GROUP_NORM}"),
    "Conformer": (
        lambda: speech("wav2vec2-conformer", conv_depthwise_kernel_size=3, **LAYER_NORM),
        "encoder.layers.0.conv_module.depthwise_conv",
    ),
    "data2vec": (
        lambda: speech("data2vec-audio", conv_pos_kernel_size=3),
        "encoder.pos_conv_embed.layers.1.conv",
    ),
    "GPT-2, left": (lambda: text("gpt2", "left"), "wpe"),
    "BERT, left": (lambda: text("bert", "left"), "embeddings.position_embeddings"),
    "ConvBERT": (
        lambda: text("convbert", embedding_size=16),
        "encoder.layer.0.attention.self.key_conv_attn_layer.depthwise",
    ),
    "MobileBERT": (
        lambda: text("mobilebert", embedding_size=8, intra_bottleneck_size=8, pad_token_id=1),
        "embeddings",
    ),
    "ResNet": (lambda: vision(resnet()), "backbone.maxpool"),
    "MobileNet": (lambda: vision(mobilenet()), "backbone.blocks.0.0.se"),
    "BiLSTM": (tagger, "lstm"),
    "BiLSTM, time first": (lambda: tagger(batch_first=False), "lstm"),
    "mean": (lambda: own(lambda n, x, real: n.b(n.a(x).mean(1)), a=linear(), b=linear()), ""),
    "last state": (lambda: own(lambda n, x, real: n.gru(x)[1], gru=gru()), "gru"),
    "no mask": (lambda: own(lambda n, x, _: n.attend(x, x, x)[0], attend=attention()), "attend"),
    "second convolution": (
        lambda: own(
            lambda n, x, r: over_time(n.b, over_time(n.a, x * r[..., None])), a=conv(), b=conv()
        ),
        "b",
    ),
    "norm after a causal convolution": (
        lambda: own(
            lambda n, x, real: over_time(n.norm, causal(n, x, real)),
            causal=conv(padding=2),
            norm=nn.InstanceNorm1d(6),
        ),
        "norm",
    ),
    "convolution after sorting": (
        lambda: own(
            lambda n, x, real: over_time(n.conv, sorted_and_packed(n, x, real)),
            first=linear(),
            gru=gru(),
            last=linear(),
            conv=conv(),
        ),
        "conv",
    ),
    "stride on odd lengths": (
        lambda: own(lambda n, x, real: over_time(n.conv, x), conv=conv(stride=2)),
        "conv",
    ),
    "pool after rotary positions": (
        lambda: call(
            Net(
                lambda n, x, real: over_time(n.pool, n.llama(x, real)[0]),
                llama=from_config("llama"),
                pool=nn.AdaptiveMaxPool1d(1),
            ),
            ids_of(side="left"),
        ),
        "pool",
    ),
    "CRF": (lambda: crf(Net(lambda n, x, _: over_time(n.conv, x), conv=conv())), "emit.conv"),
}
SOUND = {
    "BERT": lambda: text("bert", head="AutoModelForTokenClassification"),
    "RoBERTa, left": lambda: text("roberta", "left", head="AutoModelForMaskedLM", pad_token_id=0),
    "GPT-2": lambda: text("gpt2"),
    "Llama, left": lambda: text("llama", "left", head="AutoModelForCausalLM"),
    "T5": lambda: text("t5", head="AutoModelForTextEncoding", d_kv=8, d_ff=24),
    "DeBERTa": lambda: text("deberta-v2", relative_attention=True),
    "MPNet": lambda: text("mpnet"),
    "wav2vec2, layer norm": lambda: speech("wav2vec2", **LAYER_NORM),
    "WavLM, layer norm": lambda: speech("wavlm", **LAYER_NORM),
    "w2v-BERT": conformer,
    "encoder": lambda: encoder(batch_first=True),
    "encoder, time first": encoder,
    "packed BiLSTM": lambda: tagger(packs=True),
    "masked mean": lambda: own(lambda n, x, real: masked_mean(n.a(x), real), a=linear()),
    "masked convolution": lambda: own(lambda n, x, r: over_time(n.a, x * r[..., None]), a=conv()),
    "causal convolution": lambda: own(causal, causal=conv(padding=2)),
    "sorted GRU": lambda: own(sorted_and_packed, first=linear(), gru=gru(), last=linear()),
    "class token, left": lambda: own(with_class_token, "left", attend=attention()),
    "flattened tags": lambda: own(lambda n, x, real: n.a(x.flatten(0, 1)), a=linear()),
    "flattened patches": lambda: vision(nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Flatten(2))),
    "patches": lambda: vision(nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4))),
    "CRF": lambda: crf(linear()),
}


def blamed(found):
    (cause,) = re.findall(r"^Cause: (?:`(.+?)` )?", found, re.M)
    return cause


def apply_fix(found, model, **names):
    (line,) = re.findall(r"^Fix: after the model is built, add (.+)$", found, re.M)
    exec(line, {"shapesafe": shapesafe, "model": model, **names})


@pytest.mark.parametrize("name", LEAKY)
def test_names_the_first_module_that_reads_the_padding(name):
    build, module = LEAKY[name]
    model, args, kwargs = build()
    found = explain_batch(model, args, kwargs)
    assert blamed(found) == module, found
    apply_fix(found, model)
    assert explain_batch(model, args, kwargs).startswith(SOUND_TEXT)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_gets_no_cause_and_no_fix(name):
    found = explain_batch(*SOUND[name]())
    assert found.startswith(SOUND_TEXT) and "Cause:" not in found and "Fix:" not in found


def test_a_call_with_no_mask_is_left_to_the_other_explanations():
    assert explain_batch(conv_net(), vectors()[:1], {}) is None


def nonzero(x):
    return x[..., 0] != 0


@pytest.mark.parametrize("mask", [nonzero, lambda x: LENGTHS])
def test_it_takes_the_mask_function_that_the_model_was_given(mask):
    x, real = vectors()
    x, model = x * real[..., None], nn.Sequential(linear(), conv_net())
    assert SOUND_TEXT not in shapesafe.explain(model, x)
    found = shapesafe.explain(shapesafe.skip_padding(model, mask=mask), x)
    assert blamed(found) == "1.conv"
    apply_fix(found, model, mask=mask, nonzero=nonzero)
    assert SOUND_TEXT in shapesafe.explain(model, x)


def test_it_takes_the_dims_that_batch_invariant_was_given():
    model = shapesafe.batch_invariant(Net(lambda net, x, real: x.flip(1).cumsum(1)), dims=1)
    assert shapesafe.explain(model, *vectors([6, 3], channels=6)).startswith(SOUND_TEXT)


def test_says_how_far_the_result_is_off():
    x, real = torch.ones(2, 4, 1), torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]])
    found = explain_batch(Net(lambda n, x, r: {"mean": (x * r[..., None]).mean(1)}), (x, real), {})
    assert "Sample 1 has 3 real positions of 4" in found
    assert "`mean` differs from its result alone by 25%" in found


@pytest.mark.parametrize("name", ["wav2vec2", "GPT-2, left", "BiLSTM"])
@pytest.mark.parametrize("mode", ["bfloat16", "train", "inference_mode", "autocast"])
def test_precision_and_mode_change_nothing_and_the_model_stays_as_it_was(name, mode):
    build, module = LEAKY[name]
    model, args, kwargs = build()
    if mode == "bfloat16":
        model, args = model.bfloat16(), [x.bfloat16() if x.is_floating_point() else x for x in args]
    model.train(mode in ("train", "inference_mode"))
    before, generator = copy.deepcopy(model), torch.get_rng_state()
    with (
        torch.inference_mode(mode == "inference_mode"),
        torch.autocast("cpu", enabled=mode == "autocast"),
    ):
        assert blamed(explain_batch(model, args, kwargs)) == module
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    for ours, theirs in zip(model.modules(), before.modules(), strict=True):
        assert (type(ours), ours.training) == (type(theirs), theirs.training)
        assert not ours._forward_hooks and not ours._forward_pre_hooks
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("name", ["BERT", "wav2vec2, layer norm", "encoder", "packed BiLSTM"])
def test_dropout_and_rounding_are_no_leak(name):
    model, args, kwargs = SOUND[name]()
    args = [x.bfloat16() if x.is_floating_point() else x for x in args]
    assert explain_batch(model.bfloat16().train(), args, kwargs).startswith(SOUND_TEXT)


def test_noise_for_each_sample_is_no_leak():
    from timm.layers import DropPath

    model, *rest = own(lambda n, x, real: n.path(x) + torch.randn_like(x), path=DropPath(0.5))
    assert explain_batch(model.train(), *rest).startswith(SOUND_TEXT)


@pytest.mark.parametrize(
    "body", [lambda n, x, r: over_time(n.norm, x), lambda n, x, r: n.norm(x[:, 0])]
)
def test_a_batch_norm_in_training_is_the_cause_and_keeps_its_statistics(body):
    model, *rest = own(body, norm=nn.BatchNorm1d(6))
    found = explain_batch(model.train(), *rest)
    assert "Cause: `norm` (BatchNorm1d) is in training mode" in found
    assert model.norm.num_batches_tracked == 0
    apply_fix(found, model)
    assert explain_batch(model, *rest).startswith(SOUND_TEXT)


def test_a_model_that_returns_a_loss_gets_a_fix_for_its_encoder():
    model, args, kwargs = speech("wav2vec2", head="AutoModelForCTC")
    kwargs["labels"] = torch.randint(1, 50, (4, 3))
    found = explain_batch(model, args, kwargs)
    assert found.endswith("shapesafe.batch_invariant(model.wav2vec2)")
    apply_fix(found, model)
    assert "not compared: `loss`" in explain_batch(model, args, kwargs)


def test_a_loss_alone_is_compared_and_gets_no_fix_that_would_raise():
    def body(net, x, real):
        return masked_mean(over_time(net.conv, x), real).square().mean()

    found = explain_batch(*own(body, conv=conv()))
    assert blamed(found) == "conv" and "Fix:" not in found and "no batch axis" in found
    found = explain_batch(*own(body, conv=nn.Conv1d(6, 6, 1)))
    assert found.startswith(SOUND_TEXT)


def test_a_method_is_explained_too():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList([conv_net()])

        def encode(self, x, attention_mask):
            return self.parts[0](x, attention_mask)

    model, batch = Outer(), vectors()
    found = explain_batch(model.encode, batch, {})
    assert blamed(found) == "parts.0.conv"
    apply_fix(found, model)
    assert explain_batch(model.encode, batch, {}).startswith(SOUND_TEXT)


def test_the_fix_fits_a_parallel_model_and_keeps_dims():
    model = nn.DataParallel(Net(lambda net, x, real: x.flip(1).cumsum(1)))
    batch = vectors([6, 3], channels=6)
    assert "in doubt" in explain_batch(model, batch, {})
    apply_fix(explain_batch(model, batch, {}, dims=1), model)
    assert explain_batch(model, batch, {}, dims=1).startswith(SOUND_TEXT)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_leak_after_torchs_fast_path_is_found():
    def body(net, x, real):
        return over_time(net.conv, net.first(net.encoder(x, src_key_padding_mask=~real)))

    fast = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 1)
    assert blamed(explain_batch(*own(body, encoder=fast, first=linear(), conv=conv()))) == "conv"


def test_a_batch_with_no_padding_or_with_holes_proves_nothing_and_says_so():
    x, real = vectors()
    found = explain_batch(conv_net(), (x, torch.ones_like(real)), {})
    assert "has no padding" in found and SOUND_TEXT not in found
    real[0, 3] = False
    found = explain_batch(conv_net(), (x, real), {})
    assert "hole in row 0" in found and "Cause:" not in found and SOUND_TEXT not in found


def test_explain_says_what_skip_padding_skips_and_keeps_its_fix_last():
    layer = shapesafe.skip_padding(nn.TransformerEncoderLayer(32, 4, batch_first=True).eval())
    pads = shapesafe.length_mask([60, 12, 7, 20], 60, invert=True)
    text = shapesafe.explain(layer, torch.rand(4, 60, 32), src_key_padding_mask=pads)
    assert re.search(r"skips [56]\d% of the multiplications.*\n.*do not depend on the batch", text)
