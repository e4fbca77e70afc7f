"""The methods of AttentionMask that no kernel serves, and the object itself."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, create_mask

from shapesafe import attention_mask, document_mask, length_mask
from shapesafe._kernels.span.plan import constants_of
from tests.masks.oracle import random_spec
from tests.support.tensors import assert_identical


def test_position_ids_match_the_predicates_spans():
    for seed in range(200):
        spec, offset = random_spec(seed), seed % 3
        assert_identical(spec.build().position_ids(offset), spec.position_ids(offset))


def test_position_ids_need_the_queries_positions():
    with pytest.raises(ValueError, match="Pass q_start"):
        attention_mask([2], 3, q_size=1).position_ids()


def test_flex_has_the_predicate_as_its_mask_mod():
    for seed in range(40):
        spec = random_spec(seed)
        blocks = spec.build().flex()
        dense = create_mask(blocks.mask_mod, spec.batch, 1, spec.q_size, spec.size, "cpu")
        assert_identical(dense[:, 0], spec.dense())


def test_flex_has_the_tables_that_torch_derives_from_the_dense_mask():
    for seed in range(40):
        spec = random_spec(seed, sizes=(100, 128, 129, 384, 700))
        mask = spec.build()
        dense = create_mask(mask.flex().mask_mod, spec.batch, 1, spec.q_size, spec.size, "cpu")[
            :, 0
        ]
        expected = create_block_mask(
            lambda b, h, q, k, dense=dense: dense[b, q, k],
            *(spec.batch, 1, spec.q_size, spec.size, "cpu"),
        )
        ours = mask.flex()
        assert (ours.shape, ours.BLOCK_SIZE) == (expected.shape, expected.BLOCK_SIZE)
        for axis in "kv", "full_kv", "q", "full_q":
            for name in f"{axis}_num_blocks", f"{axis}_indices":
                assert_identical(getattr(ours, name), getattr(expected, name))


def test_flex_never_makes_the_dense_mask():
    blocks = attention_mask([100_000], 2**17, causal=True).flex()  # Dense, it would be 16 GB.
    assert blocks.full_kv_num_blocks[0, 0, -1] == 100_000 // 128


def test_varlen_indexes_the_real_tokens():
    offsets, bound = attention_mask([3, 0, 2], 7, side="left", causal=True, window=(2, 0)).varlen()
    assert (offsets.tolist(), offsets.dtype, bound) == ([0, 3, 3, 5], torch.int32, 7)
    assert document_mask([[3, 2], [4, 0]], 6).varlen()[0].tolist() == [0, 3, 5, 9, 9]
    assert attention_mask(like=torch.ones(2, 4)).varlen()[0].tolist() == [0, 4, 8]
    with pytest.raises(RuntimeError, match="too many tokens"):
        attention_mask([2**30] * 2, 2**30).varlen()


@pytest.mark.parametrize(
    "options",
    [
        {"chunk": 2},
        {"causal": True, "prefix_length": 1},
        {"causal": True, "prefix_length": [1]},
        {"q_size": 2},
        {"causal": True, "q_start": 1},
    ],
    ids=str,
)
def test_varlen_refuses_what_its_kernels_cannot_express(options):
    with pytest.raises(ValueError, match="would drop"):
        attention_mask([3], 4, **options).varlen()


def test_key_padding_refuses_unless_all_queries_see_the_same_keys():
    masks = [
        attention_mask([3], 4, **o) for o in ({"causal": True}, {"window": (1, 1)}, {"chunk": 2})
    ]
    for mask in [*masks, document_mask([[2, 2]], 4)]:
        with pytest.raises(ValueError, match=r"\.mha\(num_heads\)"):
            mask.key_padding()
    one_query = attention_mask([3], 4, causal=True, q_size=1, q_start=1)
    assert one_query.key_padding().tolist() == [[False, False, True, True]]


def test_additive_takes_the_argument_then_autocast_then_like_then_the_default():
    mask = attention_mask([1], like=torch.ones(1, 2, dtype=torch.half))
    with torch.autocast("cpu", torch.bfloat16):
        assert mask.additive(torch.float64).dtype == torch.float64
        assert mask.additive().tolist() == [[[[0, torch.finfo(torch.bfloat16).min]]]]
    assert mask.additive().dtype == mask.to("meta").additive().dtype == torch.half
    assert attention_mask([1], like=torch.ones(1, 2).long()).additive().dtype == torch.float32


def test_methods_refuse_bad_arguments():
    mask = attention_mask([1], 2)
    with pytest.raises(TypeError, match=r"\.sdpa\(\)"):
        mask.additive(torch.bool)
    with pytest.raises(ValueError, match="num_heads must be at least 1"):
        mask.mha(0)
    with pytest.raises(TypeError, match="offset must be an int"):
        mask.position_ids(0.5)
    with pytest.raises(TypeError, match="takes a device"):
        mask.to(torch.half)


@pytest.mark.parametrize("batch", [2, 200])
def test_a_mask_outlives_changes_to_its_lengths_and_to_its_results(batch):
    for same in copy.copy, copy.deepcopy, lambda m: m, lambda m: m.to("cpu"):
        lengths = torch.tensor([2, 1]).repeat(batch // 2)
        mask = attention_mask(lengths, 3, causal=True)
        seen, ids = mask.sdpa().clone(), mask.position_ids()
        lengths += 1
        mask.sdpa().zero_()
        assert_identical(same(mask).position_ids(), ids)
        assert_identical(same(mask).sdpa(), seen)
    assert_identical(pickle.loads(pickle.dumps(mask)).sdpa(), seen)


def test_printing_shows_the_pattern():
    assert str(document_mask([[2, 2], [3, 0]], 4, causal=True)).splitlines() == [
        "AttentionMask(batch=2, queries=4, keys=4, documents, causal, device=cpu)",
        "#...  #...",
        "##..  ##..",
        "..#.  ###.",
        "..##  ....",
    ]


def test_a_large_mask_prints_small():
    lines = str(attention_mask([2**16] * 50, 2**16, causal=True)).splitlines()
    assert len(lines) == 18
    assert lines[2].split() == ["##++" + "." * 28] * 2
    assert lines[-1] == "(the first 2 of 50 rows; each character is 4096 by 2048)"


def test_threads_share_masks_and_plans():
    def check(seed):
        spec = random_spec(seed % 20)
        return torch.equal(spec.build().mha(2), ~spec.rescued(spec.dense()).repeat_interleave(2, 0))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(80)))


def test_a_new_width_needs_no_new_entry_in_the_cache():
    length_mask([1], 1)
    misses = constants_of.cache_info().misses
    for width in range(2, 50):
        length_mask([1], width)
    assert constants_of.cache_info().misses == misses
