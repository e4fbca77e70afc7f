"""Each method in its real consumer: real tokens equal each sequence run alone, with no NaN."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from shapesafe import Packing, attention_mask, document_mask, length_mask

LENGTHS, WIDTH = [5, 3, 1, 0], 6
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}

sides = pytest.mark.parametrize("side", ["right", "left"])
causal_or_not = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def real_parts(side, lengths=LENGTHS, width=WIDTH):
    """An index that takes each sequence out of a padded batch, as a batch of one."""
    spans = [slice(0, n) if side == "right" else slice(width - n, width) for n in lengths]
    return [(slice(b, b + 1), span) for b, span in enumerate(spans) if lengths[b]]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE[actual.dtype])


def assert_finite(out, *leaves):
    assert out.isfinite().all()
    if out.requires_grad:
        gradients = torch.autograd.grad(out.float().square().mean(), leaves)
        assert all(gradient.isfinite().all() for gradient in gradients)


def future(x, causal):
    return torch.ones(x.shape[1], x.shape[1]).triu(1).bool() if causal else None


@sides
@causal_or_not
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("method", ["sdpa", "additive", "by hand"])
def test_scaled_dot_product_attention(side, causal, dtype, method):
    x = torch.randn(4, WIDTH, 8, dtype=dtype, requires_grad=True)
    mask, heads = attention_mask(LENGTHS, like=x, side=side, causal=causal), x[:, None]
    if method == "by hand":
        out = (heads @ heads.mT / 8**0.5 + mask.additive()).softmax(-1) @ heads
    else:
        out = sdpa(heads, heads, heads, getattr(mask, method)())
    assert_finite(out, x)
    for part in real_parts(side):
        assert_close(out[:, 0][part], sdpa(x[part], x[part], x[part], is_causal=causal))


@sides
@pytest.mark.parametrize("options", [{"causal": True}, {"window": (1, 1)}], ids=str)
def test_a_hand_written_softmax_gives_no_nan(side, options):
    x = torch.randn(4, WIDTH, 8, requires_grad=True)
    seen = attention_mask(LENGTHS, like=x, side=side, **options).sdpa()[:, 0]
    assert_finite((x @ x.mT).masked_fill(~seen, -torch.inf).softmax(-1) @ x, x)


@pytest.mark.parametrize(
    "options", [{}, {"q_size": 3}, {"q_size": 9, "q_start": 0, "causal": True}]
)
def test_in_cross_attention_an_empty_row_stays_empty(options):
    assert not attention_mask([0, 2], 5, **options).sdpa()[0].any()


def test_an_empty_row_stays_finite_when_half_precision_scores_overflow_the_bias():
    scores = torch.full((4, 1, WIDTH, WIDTH), -100.0, dtype=torch.half)
    bias = attention_mask(LENGTHS, WIDTH, side="left", causal=True).additive(torch.half)
    assert (scores + bias).softmax(-1).isfinite().all()


@sides
@causal_or_not
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(side, causal, need_weights):
    layer = nn.MultiheadAttention(8, 2, batch_first=True)
    x = torch.randn(4, WIDTH, 8, requires_grad=True)
    mask = attention_mask(LENGTHS, like=x, side=side, causal=causal)
    forms = [{"attn_mask": mask.mha(2)}]
    forms += [] if causal else [{"key_padding_mask": mask.key_padding()}]
    for form in forms:
        out = layer(x, x, x, need_weights=need_weights, **form)[0]
        assert_finite(out, x, *layer.parameters())
        for part in real_parts(side):
            alone = x[part]
            assert_close(out[part], layer(alone, alone, alone, attn_mask=future(alone, causal))[0])


def test_mha_holds_each_sequences_mask_once_for_each_head_in_a_row():
    assert (~attention_mask([3, 1], 3).mha(2))[:, 0].sum(1).tolist() == [3, 3, 1, 1]


@sides
@causal_or_not
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_transformer_encoder(side, causal, training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).train(training)
    x = torch.randn(4, WIDTH, 8, requires_grad=training)
    mask = attention_mask(LENGTHS, like=x, side=side, causal=causal)
    forms = [{"mask": mask.mha(2)}]
    forms += [] if causal else [{"src_key_padding_mask": mask.key_padding()}]
    with torch.set_grad_enabled(training):
        for form in forms:
            out = encoder(x, **form)
            assert_finite(out, x, *encoder.parameters())
            for part in real_parts(side):
                assert_close(out[part], encoder(x[part], future(x[part], causal)))


@sides
@pytest.mark.parametrize("cross", ["mha", "key_padding"])
def test_transformer_decoder(side, cross):
    layer = nn.TransformerDecoderLayer(8, 2, 16, dropout=0, batch_first=True)
    decoder, sources = nn.TransformerDecoder(layer, 2), [2, 4, 3, 0]
    x, memory = (torch.randn(4, n, 8, requires_grad=True) for n in (WIDTH, 4))
    seen = attention_mask(sources, like=memory, side=side, q_size=WIDTH)
    form = {"memory_mask": seen.mha(2)}
    if cross == "key_padding":
        form = {"memory_key_padding_mask": seen.key_padding()}
    out = decoder(x, memory, attention_mask(LENGTHS, like=x, side=side, causal=True).mha(2), **form)
    assert_finite(out, x, memory, *decoder.parameters())
    for part, source in zip(real_parts(side), real_parts(side, sources, 4), strict=True):
        assert_close(out[part], decoder(x[part], memory[source], future(x[part], True)))


@pytest.mark.slow
def test_compiled_flex_attention():
    attend = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    x = torch.randn(2, 2, 400, 16)

    def check(mask, spans, causal):
        with torch.no_grad():
            out = attend(x, x.flip(1), x + 1, block_mask=mask.flex())
        assert_finite(out)
        for b, first, end in spans:
            part = x[b, :, first:end]
            assert_close(out[b, :, first:end], sdpa(part, part.flip(0), part + 1, is_causal=causal))

    check(
        attention_mask([390, 130], 400, side="left", causal=True),
        [(0, 10, 400), (1, 270, 400)],
        True,
    )
    check(attention_mask([300, 0], 400), [(0, 0, 300)], False)
    spans = [(0, 0, 100), (0, 100, 400), (1, 0, 257)]
    check(document_mask([[100, 300], [257, 0]], 400), spans, False)
    check(attention_mask(size=400, causal=True), [(0, 0, 400), (1, 0, 400)], True)


def test_varlen_offsets_in_jagged_attention():
    x = torch.randn(3, WIDTH, 1, 8)
    mask = attention_mask(LENGTHS[:3], like=x, side="left")
    real = length_mask(LENGTHS[:3], like=x, side="left")
    offsets, bound = mask.varlen()
    sequences = x[real].tensor_split(offsets[1:-1].tolist())
    assert max(map(len, sequences)) <= bound
    jagged = torch.cat([sdpa(*[s.transpose(0, 1)] * 3).transpose(0, 1) for s in sequences])
    assert_close(jagged, sdpa(*[x.transpose(1, 2)] * 3, mask.sdpa()).transpose(1, 2)[real])


TINY = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}


def tiny_llama(attention, dtype=torch.float32):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(**TINY, attn_implementation=attention)
    return transformers.LlamaForCausalLM(config).to(dtype).eval()


implementations = pytest.mark.parametrize("attention", ["eager", "sdpa"])


@implementations
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.slow
def test_a_left_padded_causal_transformers_model(attention, dtype):
    model, ids = tiny_llama(attention, dtype), torch.randint(50, (4, WIDTH))
    mask = attention_mask(LENGTHS, like=ids, side="left", causal=True)
    out = model(ids, attention_mask=mask.additive(dtype), position_ids=mask.position_ids()).logits
    assert_finite(out, *model.parameters())
    for part in real_parts("left"):
        assert_close(out[part], model(ids[part]).logits)


@implementations
@pytest.mark.slow
def test_a_transformers_encoder_padded_and_packed(attention):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(**TINY, attn_implementation=attention)
    model = transformers.BertForTokenClassification(config).eval()
    ids = torch.randint(50, (4, WIDTH))
    padded = model(ids, attention_mask=attention_mask(LENGTHS, like=ids).additive()).logits
    packing = Packing(LENGTHS, 7)
    inputs = {
        "attention_mask": packing.mask.additive(),
        "position_ids": packing.mask.position_ids(),
    }
    packed = model(packing.pack(ids), **inputs).logits
    for out in padded, packed:
        assert_finite(out, *model.parameters())
    for part in real_parts("right"):
        alone = model(ids[part]).logits
        assert_close(padded[part], alone)
        assert_close(packing.unpack(packed)[part], alone)


@implementations
@pytest.mark.parametrize("through", ["start", "keep"])
@pytest.mark.slow
@torch.no_grad()
def test_generation_with_a_static_cache(attention, through):
    transformers = pytest.importorskip("transformers")
    model, ids, slots = tiny_llama(attention), torch.randint(50, (3, 8)), 12
    cache = transformers.StaticCache(config=model.config, max_cache_len=slots)
    start, steps = torch.tensor([0, 2, 4]), []
    for first, end in (0, 5), (5, 6), (6, 7), (7, 8):
        real = {"lengths": end - start, "size": slots, "start": start}
        if through == "keep":
            real = {
                "keep": (
                    (torch.arange(slots) >= start[:, None]) & (torch.arange(slots) < end)
                ).long()
            }
        mask = attention_mask(**real, causal=True, q_size=end - first, q_start=first)
        inputs = {"attention_mask": mask.additive(), "position_ids": mask.position_ids()}
        steps.append(model(ids[:, first:end], past_key_values=cache, **inputs).logits)
    out = torch.cat(steps, 1)
    assert_finite(out)
    for b, first in enumerate(start.tolist()):
        assert_close(out[b, first:], model(ids[b : b + 1, first:]).logits[0])


@pytest.mark.parametrize("batch_first", [True, False])
def test_pytorch_crf(batch_first):
    crf = pytest.importorskip("torchcrf").CRF(3, batch_first=batch_first)
    emissions, tags = torch.randn(3, WIDTH, 3, requires_grad=True), torch.randint(3, (3, WIDTH))

    def laid_out(x):
        return x if batch_first else x.transpose(0, 1)

    mask = length_mask(LENGTHS[:3], like=laid_out(tags), dim=int(batch_first), keepdim=True)
    likelihood = crf(laid_out(emissions), laid_out(tags), mask, reduction="none")
    assert_finite(likelihood, emissions, *crf.parameters())
    paths = crf.decode(laid_out(emissions), mask)
    for b, part in enumerate(real_parts("right")):
        assert_close(likelihood[b], crf(laid_out(emissions[part]), laid_out(tags[part])))
        assert paths[b] == crf.decode(laid_out(emissions[part]))[0]
