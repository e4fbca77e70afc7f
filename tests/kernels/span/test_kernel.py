"""Every backend against the predicate."""

import random
import sys

import pytest
import torch

import shapesafe
from shapesafe._kernels.span import SPAN, reference
from shapesafe._kernels.span.plan import Pattern, Rows, SpanPlan, Values
from shapesafe._runtime.launch import launch
from tests.masks.oracle import INTEGER_DTYPES, column, random_spec
from tests.support.tensors import Fenced, assert_identical

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SEEN = Values(torch.bool, inside=1, outside=0, rescue=False)


def seeds(backend, count):
    return range(
        1 + count // 12 if backend.variant == "triton-interpreted" else backend.draws(count)
    )


def bias(seen, dtype):
    return torch.zeros(seen.shape, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)


def assert_matches(spec, backend, seed):
    mask, dense = spec.build(backend.device), spec.dense()
    shown = dense[:, :1] if spec.uniform else dense
    rescued = spec.rescued(shown)
    dtype, heads = FLOATS[seed % 4], seed % 3 + 1
    with backend.must_run():
        assert_identical(mask.sdpa(), spec.for_sdpa(shown)[:, None])
    assert_identical(mask.additive(dtype), bias(rescued, dtype)[:, None])
    assert_identical(mask.mha(heads), ~spec.rescued(dense).repeat_interleave(heads, 0))
    if spec.uniform:
        assert_identical(mask.key_padding(), ~rescued[:, 0])


def test_every_dense_form_matches_the_predicate(backend):
    for seed in seeds(backend, 400):
        assert_matches(random_spec(seed), backend, seed)


def test_masks_of_many_blocks_and_threads_match_the_predicate(backend):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for seed in seeds(backend, 8):
            assert_matches(random_spec(seed, sizes=(131, 160), most_rows=3), backend, seed + 2)
    finally:
        torch.set_num_threads(threads)


def test_rows_aligned_as_for_a_gpu_hold_the_same_mask(backend, monkeypatch):
    monkeypatch.setattr(shapesafe.AttentionMask, "_pads_rows", lambda self: True)
    monkeypatch.setattr(
        sys.modules["shapesafe._masks.attention_mask"], "dense_on_cpu", lambda *_: None
    )
    for seed in seeds(backend, 64):
        assert_matches(random_spec(seed), backend, seed)
    mask = shapesafe.attention_mask([700, 3], 700, causal=True, q_size=3, q_start=5)
    mask = mask.to(backend.device)
    assert mask.additive(torch.bfloat16).stride() == (3 * 704, 3 * 704, 704, 1)
    assert mask.sdpa().stride(2) == 704
    small = shapesafe.attention_mask([1], 9, causal=True).to(backend.device)
    assert (small.sdpa().stride(2), small.additive(torch.float64).stride(2)) == (16, 16)


def test_length_mask_matches_the_predicate_in_every_dtype(backend):
    dtypes = [torch.bool, *INTEGER_DTYPES, *FLOATS, torch.complex64, torch.complex128]
    for seed, dtype in enumerate([*dtypes, torch.float8_e4m3fn] * 2):
        rng = random.Random(seed)
        size = rng.choice([1, 2, 3, 15, 17, 64, 214, 300])
        lengths = [rng.randint(0, size) for _ in range(rng.choice([1, 5, 140]))]
        starts = [rng.randint(0, size - n) for n in lengths]
        invert = seed % 2 == 1
        real = [[s <= k < s + n for k in range(size)] for s, n in zip(starts, lengths, strict=True)]
        given, start = (column(rng, x).to(backend.device) for x in (lengths, starts))
        with backend.falls_back(dtype == torch.complex128):
            mask = shapesafe.length_mask(given, size, start=start, dtype=dtype, invert=invert)
        assert_identical(mask, (torch.tensor(real) != invert).to(dtype))
        assert mask.is_contiguous()


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float64], ids=str)
def test_writes_all_of_the_output_and_nothing_else(backend, dtype):
    for batch, keys in (1, 1), (3, 5), (7, 16), (2, 61), (5, 3301):
        lengths = torch.arange(batch, device=backend.device) * keys // batch + 1
        plan = SpanPlan(batch, 1, 1, keys, keys, Pattern(), Values(dtype, 1, 0, False))
        fenced = Fenced((batch, keys), dtype, backend.device)
        launch(SPAN, backend.device, plan, Rows(lengths), fenced.tensor)
        fenced.assert_intact()
        assert_identical(fenced.tensor, (torch.arange(keys) < lengths.cpu()[:, None]).to(dtype))


def test_reads_lengths_at_offsets_past_two_to_the_31(backend):
    stride = 2**30 + 1
    memory = torch.empty(3 * stride + 1, dtype=torch.uint8, device=backend.device)
    lengths = memory[::stride]  # Only these four pages are ever touched.
    lengths.copy_(torch.tensor([1, 4, 0, 3]))
    with backend.must_run():
        mask = shapesafe.length_mask(lengths, 4)
    assert mask.sum(1).tolist() == [1, 4, 0, 3]
    for table in lengths[None], lengths[:, None]:
        shape = len(table), 8, 8
        pattern = Pattern(documents=table.shape[1])
        plan = SpanPlan(len(table), 1, 8, 8, 8, pattern, SEEN)
        out = torch.zeros(shape, dtype=torch.bool, device=backend.device)
        launch(SPAN, backend.device, plan, Rows(table), out)
        assert out.sum() == 1 + 16 + 9


def test_a_zero_batch_or_width_gives_an_empty_mask(backend):
    none = torch.zeros(0, dtype=torch.int64, device=backend.device)
    zeros = torch.zeros(2, dtype=torch.int64, device=backend.device)
    assert shapesafe.length_mask(none, 4).shape == (0, 4)
    assert shapesafe.length_mask(zeros, 0).shape == (2, 0)
    for lengths, size in (none, 4), (zeros, 0):
        batch = len(lengths)
        for mask in (
            shapesafe.attention_mask(lengths, size, causal=True),
            shapesafe.document_mask(lengths[:, None], size),
        ):
            assert mask.sdpa().shape == mask.additive().shape == (batch, 1, size, size)
            assert mask.mha(3).shape == (3 * batch, size, size)
            assert mask.position_ids().shape == (batch, size)
            assert mask.varlen()[0].tolist() == [0] * (batch + 1)
            assert "\n" not in repr(mask)
    no_documents = shapesafe.document_mask(zeros[:, None][:, :0], 3)
    assert no_documents.sdpa().sum(-1).eq(1).all()  # Each pad sees itself.


def test_the_self_check_passes_this_backend_and_fails_a_wrong_one(backend):
    assert SPAN.passes_self_check(backend.name, backend.device)

    def never_rescues(plan, rows, out):
        reference.run(plan._replace(values=plan.values._replace(rescue=False)), rows, out)

    assert not SPAN.agree(
        *(SPAN.sample(run, backend.device) for run in (never_rescues, reference.run))
    )


BAD_ROWS = {
    "long": ([2, 9], 0, 0, 0),
    "negative": ([2, -1], 0, 0, 0),
    "start past the end": ([2, 3], [0, 6], 0, 0),
    "negative start": ([2, 3], [0, -1], 0, 0),
    "overflowing start": ([2, 2**63 - 1], [0, 2**63 - 1], 0, 0),
    "q_start": ([2, 3], 0, [0, 9], 0),
    "prefix": ([2, 3], 0, 0, [0, -1]),
    "documents": ([[2, 3], [5, 4]], 0, 0, 0),
    "negative document": ([[2, 3], [5, -1]], 0, 0, 0),
    "documents that wrap round": ([[2**62] * 4], 0, 0, 0),
    "last of many": ([1] * 700 + [9], 0, 0, 0),
}


@pytest.mark.parametrize("rows", BAD_ROWS.values(), ids=BAD_ROWS)
def test_the_kernel_itself_refuses_a_bad_row(backend, rows, monkeypatch):
    if backend.device.type == "cuda":
        pytest.skip("a device-side assert ends the process: test_gpu.py uses a subprocess")
    if backend.name == "triton":
        from triton.runtime.interpreter import InterpreterOptions, interpreter_builder

        options = InterpreterOptions(debug=True, sanitize_overflow=False)
        monkeypatch.setattr(interpreter_builder, "options", options)

        def check(condition, message):
            assert condition.data.all(), message

        monkeypatch.setattr(interpreter_builder, "create_assert", check)
    rows = Rows(*(x if isinstance(x, int) else torch.tensor(x) for x in rows))
    batch, documents = len(rows[0]), rows[0].shape[1] if rows[0].ndim == 2 else None
    plan = SpanPlan(batch, 1, 1, 8, 8, Pattern(documents=documents), SEEN)
    out = torch.zeros(batch, 8, dtype=torch.bool)
    with pytest.raises(Exception, match=r"does not fit the mask\\*'s width"):
        launch(SPAN, backend.device, plan, rows, out)
