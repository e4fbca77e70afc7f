"""Masks with padding between real tokens, and packings made from a mask."""

import pickle

import pytest
import torch
import torch.nn.functional as F

from shapesafe import Packing, ShapeError, attention_mask, document_mask, length_mask, use_backend
from tests.support.tensors import assert_identical

KEEP = torch.tensor([[1, 1, 0, 0, 1, 1], [0, 1, 0, 1, 0, 0], [1, 1, 1, 0, 0, 0], [0] * 6])


def seen_by(keep, causal):
    width = keep.shape[1]
    order = torch.ones(width, width, dtype=torch.bool, device=keep.device)
    return keep.bool()[:, None, None] & (order.tril() if causal else order)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("width", [6, 37, 300])
def test_each_consumer_sees_just_the_real_keys(backend, causal, width):
    keep = torch.rand(5, width, generator=torch.Generator().manual_seed(width)) < 0.6
    keep = (KEEP if width == 6 else keep).to(backend.device)
    mask, seen = attention_mask(keep=keep, causal=causal), seen_by(keep, causal)
    has_key = seen.any(-1)
    own = torch.eye(width, dtype=torch.bool, device=keep.device) & ~has_key[..., None] & causal
    assert_identical(mask.sdpa().expand_as(seen).contiguous(), seen | own)
    forms = [
        ~mask.mha(2).unflatten(0, (-1, 2))[:, 1:],
        *(mask.additive(d) == 0 for d in (torch.half, torch.float)),
    ]
    for form in forms + ([] if causal else [~mask.key_padding()[:, None, None]]):
        assert torch.equal(form.expand_as(seen)[has_key], seen[has_key]) and form.any(-1).all()
    assert set(mask.additive().unique().tolist()) == {0, torch.finfo(torch.float32).min}


@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_that_of_the_real_tokens_alone(causal):
    x, real = torch.randn(1, 2, 6, 4), KEEP[0].bool()
    found = F.scaled_dot_product_attention(
        x, x, x, attention_mask(keep=KEEP[:1], causal=causal).sdpa()
    )
    alone = x[:, :, real]
    torch.testing.assert_close(
        found[:, :, real], F.scaled_dot_product_attention(alone, alone, alone, is_causal=causal)
    )


def test_positions_and_offsets_count_real_tokens():
    mask = attention_mask(keep=KEEP)
    assert mask.position_ids().tolist()[:2] == [[0, 1, 0, 0, 2, 3], [0, 0, 0, 1, 0, 0]]
    assert mask.varlen()[0].tolist() == [0, 4, 6, 9, 9]
    step = attention_mask(keep=KEEP[:1], causal=True, q_size=2, q_start=4)
    assert step.position_ids(10).tolist() == [[12, 13]]
    assert step.sdpa().int().tolist() == [[[[1, 1, 0, 0, 1, 0], [1, 1, 0, 0, 1, 1]]]]


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 2])
def test_flex_attention(batch):
    from torch.nn.attention.flex_attention import create_block_mask

    keep = torch.ones(batch, 600, dtype=torch.bool)
    keep[0, 100:300] = False
    seen, found = seen_by(keep, causal=True), attention_mask(keep=keep, causal=True).flex()
    planes = seen[:, 0]  # Torch 2.6 cannot vmap an index of 0.
    expected = create_block_mask(lambda b, h, q, k: planes[b, q, k], batch, 1, 600, 600, "cpu")
    assert torch.equal(found.to_dense(), expected.to_dense())
    assert (found.full_kv_num_blocks <= expected.full_kv_num_blocks).all()
    index = torch.arange(600)
    assert torch.equal(found.mask_mod(torch.tensor(0), 0, index[:, None], index), seen[0, 0])


@pytest.mark.parametrize("option", [{"window": (2, 0)}, {"chunk": 2}, {"prefix_length": 2}])
def test_a_pattern_that_counts_tokens_refuses_holes(option):
    with pytest.raises(ValueError, match=f"a hole in row 0.* {next(iter(option))} could count"):
        attention_mask(keep=KEEP, causal=True, **option)


def test_holes_are_drawn_copied_and_not_shared_with_the_caller():
    keep = KEEP[:1].bool()
    mask = attention_mask(keep=keep)
    keep.fill_(True)
    assert repr(mask).splitlines()[1] == "##..##"
    for other in mask, mask.to("cpu"), pickle.loads(pickle.dumps(mask)):
        assert other.sdpa().int().flatten().tolist() == KEEP[0].tolist()


def test_a_small_picture_does_not_show_a_real_key_that_the_query_cannot_see():
    keep = [[int(key in (0, 33, 63)) for key in range(64)]]
    mask = attention_mask(keep=keep, causal=True, q_size=1, q_start=32)
    assert repr(mask).splitlines()[1] == "+" + "." * 31


@pytest.mark.slow
def test_one_compiled_graph_serves_masks_with_and_without_holes():
    def forms(keep):
        mask = attention_mask(keep=keep, causal=True)
        return mask.sdpa(), mask.additive(), mask.mha(2), mask.position_ids()

    compiled = torch.compile(forms, fullgraph=True, dynamic=True, backend="aot_eager")
    for keep in KEEP, KEEP[2:, :5].contiguous():
        torch.testing.assert_close(compiled(keep), forms(keep), rtol=0, atol=0)


def test_the_advice_for_a_mask_given_as_lengths_keeps_its_side():
    left = torch.tensor([[0, 0, 1], [1, 1, 1]])
    with pytest.raises(ShapeError, match=r"keep=mask.*mask\.bool\(\)") as error:
        length_mask(left, 3)
    assert "sum" not in str(error.value)
    assert torch.equal(~attention_mask(keep=left).key_padding(), left.bool())


@pytest.mark.parametrize("keep", [KEEP, KEEP.flip(1).bool(), KEEP.tolist()])
def test_a_packing_from_a_mask_keeps_every_real_token(keep):
    real = torch.as_tensor(keep).bool()
    ids, packing = torch.arange(1, 25).view(4, 6), Packing(keep=keep)
    packed = packing.pack(ids)
    assert packing.doc_lengths.tolist() == [[4, 2], [3, 0]]
    assert packed[0, :4].tolist() == ids[0][real[0]].tolist()
    assert torch.equal(packing.unpack(packed), ids * real)
    with pytest.raises(ShapeError, match="keep has 6 columns"):
        packing.pack(ids[:, :5])


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"lengths": [1]},
        {"lengths": [1], "keep": [[1]]},
        {"keep": [[1]], "side": "left"},
        {"keep": [[2]]},
    ],
)
def test_a_packing_needs_lengths_and_a_size_or_a_mask(arguments):
    with pytest.raises((TypeError, ValueError), match="keep"):
        Packing(**arguments)


def test_a_packings_mask_has_its_pattern_and_its_labels_their_blanks():
    packing, labels = Packing([3, 2], 6, causal=True, window=(1, 0)), [[1, 2, 3], [4, 5]]
    assert_identical(
        packing.mask.sdpa(), document_mask([[3, 2]], 6, causal=True, window=(1, 0)).sdpa()
    )
    assert packing.pack_labels(labels).tolist() == [[-100, 2, 3, -100, 5, -100]]
    assert Packing([3, 2], 6).pack_labels(labels).tolist() == [[1, 2, 3, 4, 5, -100]]


@pytest.mark.slow
def test_packed_documents_give_gpt2_the_padded_batchs_loss():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5
    )
    model, real = transformers.GPT2LMHeadModel(config).eval(), length_mask([8, 3, 4, 5], 8)
    ids, packing = torch.randint(50, (4, 8)), Packing(keep=real, causal=True)
    expected = model(ids, attention_mask=real, labels=ids.masked_fill(~real, -100)).loss
    given = {
        "attention_mask": packing.mask.additive(model.dtype),
        "position_ids": packing.mask.position_ids(),
    }
    torch.testing.assert_close(
        model(packing.pack(ids), labels=packing.pack_labels(ids), **given).loss, expected
    )


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int8, torch.int16, torch.int32, torch.int64], ids=str
)
@pytest.mark.parametrize("share", [0.02, 0.5, 0.98])
def test_the_extension_reads_and_writes_holes_as_plain_pytorch_does(dtype, share):
    keep = (torch.rand(157, 7, generator=torch.Generator().manual_seed(0)) < share).T
    keep[2] = False
    options = {"causal": True, "q_size": 150, "q_start": torch.arange(7) * 26}
    ours = attention_mask(keep=keep.to(dtype), **options)
    plain = attention_mask(keep=keep.float(), **options)  # The extension reads no floats.
    forms = [lambda m: m.sdpa(), lambda m: m.mha(3), lambda m: m.position_ids()]
    forms += [lambda m, d=d: m.additive(d) for d in (torch.half, torch.float, torch.double)]
    for form in forms:
        with use_backend("torch"):
            expected = form(plain)
        assert_identical(form(ours), expected)


@pytest.mark.parametrize("stray", [2, -1, 256])
def test_a_value_other_than_0_or_1_is_named(stray):
    with pytest.raises(ValueError, match=f"but it holds {stray}"):
        attention_mask(keep=torch.tensor([[1, 0, 1], [0, 0, stray]]))
