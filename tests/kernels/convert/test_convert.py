import math
import random

import pytest
import torch

from shapesafe._kernels.convert import CONVERT, reference
from shapesafe._kernels.convert.plan import BlockScale, Job, plans_for
from shapesafe._runtime.kernel import launches
from shapesafe._runtime.launch import launch
from tests.kernels.convert.oracle import (
    FLOATS,
    FP8,
    assert_cast,
    every_value,
    fits,
    name_of,
    spread,
)
from tests.support.tensors import Fenced, as_bytes, assert_identical

CASTS = [(a, b) for a in FLOATS for b in FLOATS if a != b]

# Triton's interpreter multiplies in NumPy, which warns of the overflows that these tests seek.
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in multiply")


def run(device, jobs, kernel=None):
    flags = Fenced([max(job.tag for job in jobs) + 1], torch.int32, device)
    flags.tensor.zero_()
    for plan in plans_for(jobs):
        if kernel is None:
            launch(CONVERT, device, plan, flags.tensor)
        else:
            kernel(plan, flags.tensor)
    flags.assert_intact()
    return flags.tensor.tolist()


def convert(device, source, dtype, scale=None, first=0, kernel=None):
    """The converted values, and whether the kernel flagged them."""
    out = Fenced(source.shape, dtype, device)
    if scale is not None:
        scale = BlockScale(scale[0].to(device), *scale[1:])
    job = Job(source.to(device), 0, source.dtype, out.tensor, 0, source.numel(), 0, scale, first)
    (flag,) = run(device, [job], kernel)
    out.assert_intact()
    return out.tensor.cpu(), bool(flag)


def select(values, keep):
    return as_bytes(values).view(len(values), -1)[keep].flatten().view(values.dtype)


@pytest.fixture(autouse=True)
def long_blocks_in_the_interpreter(request, monkeypatch):
    """The interpreter's time goes by blocks, so the exhaustive tests give it fewer."""
    if "every_value" in request.node.name and "triton-interpreted" in request.node.name:
        pytest.importorskip("triton", reason="needs Triton")
        monkeypatch.setattr("shapesafe._kernels.convert.triton.BLOCK", 1 << 17)


@pytest.mark.parametrize(
    ("source", "dtype"),
    [pytest.param(a, b, marks=[pytest.mark.slow] * (a == torch.float32)) for a, b in CASTS],
    ids=name_of,
)
def test_every_value_is_cast_as_pytorch_casts_it(backend, source, dtype):
    values = every_value(source)
    wide = values.float()
    inside = fits(wide, dtype)
    # Apart, since one value out of range sends its neighbours down the careful path.
    with backend.must_run():
        out, flagged = convert(backend.device, select(values, inside), dtype)
    assert_identical(out, wide[inside].to(dtype))
    assert not flagged

    out, flagged = convert(backend.device, values, dtype)
    assert_cast(out, wide)
    assert flagged == bool((wide.isfinite() & ~inside).any())
    expected, _ = convert(torch.device("cpu"), values, dtype, kernel=reference.run)
    assert_identical(out, expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("source", FP8, ids=name_of)
def test_every_value_of_fp8_is_scaled_in_float32(backend, source, dtype):
    scales = torch.tensor([1, 0.0123, -3.7, 1e-7, 1e-40, 0, 1 / 448, 146.3, 1e37])[:, None]
    values = every_value(source).expand(len(scales), -1).contiguous()
    scale = (scales, 256, 1, 256)
    out, flagged = convert(backend.device, values, dtype, scale)
    assert_cast(out, values.float() * scales)
    assert flagged
    assert_identical(out, convert(torch.device("cpu"), values, dtype, scale, 0, reference.run)[0])


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=name_of)
def test_the_range_ends_at_the_largest_finite_value(backend, dtype):
    largest = torch.tensor(torch.finfo(dtype).max)
    above = torch.nextafter(largest, torch.tensor(math.inf))
    cases = [(largest, 0), (-largest, 0), (above, 1), (-above, 1), (math.inf, 0), (math.nan, 0)]
    jobs, expected = [], []
    for value, flag in cases:
        for position in (0, 21, 36):  # in the first chunk, a later one, and the tail
            source = torch.ones(37, device=backend.device)
            source[position] = value
            out = torch.empty(37, dtype=dtype, device=backend.device)
            jobs.append(Job(source, 0, source.dtype, out, 0, 37, len(jobs)))
            expected.append(flag)
    assert run(backend.device, jobs) == expected


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_a_nan_among_ordinary_e4m3_values_stays_nan(backend, dtype):
    values = torch.ones(64)
    values[9] = math.nan
    scale = (torch.tensor([0.5]), 64, 1, 64)
    out, flagged = convert(backend.device, values.to(torch.float8_e4m3fn), dtype, scale)
    assert_cast(out, values / 2)
    assert not flagged


@pytest.mark.parametrize("dtype", [*FLOATS, torch.bool, torch.int64, torch.complex128], ids=name_of)
def test_a_copy_keeps_every_bit(backend, dtype):
    bits = torch.randint(256, (83 * dtype.itemsize,), generator=torch.Generator().manual_seed(0))
    values = (bits % 2 if dtype == torch.bool else bits).to(torch.uint8).view(dtype)
    with backend.falls_back(backend.name == "triton"):
        out, flagged = convert(backend.device, values, dtype)
    assert_identical(out, values)
    assert not flagged


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((5, 37), (5, 37)),
        ((5, 37), (1, 37)),
        ((5, 37), (5, 1)),
        ((70, 96), (32, 32)),
        ((33, 130), (16, 128)),
        ((9, 1), (1, 1)),
        ((7, 45), (3, 7)),
    ],
    ids=str,
)
def test_each_block_takes_its_own_scale_from_any_start(backend, shape, block):
    generator = torch.Generator().manual_seed(1)
    values = torch.randn(shape, generator=generator).to(torch.float8_e4m3fn)
    grid = torch.rand(
        [math.ceil(n / b) for n, b in zip(shape, block, strict=True)], generator=generator
    )
    expected = (values.float() * spread(grid, shape, *block)).flatten().bfloat16()
    for first, end in [(0, None), (3, None), (shape[1] + 2, -1), (2, 7)]:
        part = values.flatten()[first:end].clone()
        out, flagged = convert(
            backend.device, part, torch.bfloat16, (grid, shape[1], *block), first
        )
        assert_identical(out, expected[first:end])
        assert not flagged


def test_many_jobs_of_any_length_and_alignment_touch_only_their_own_values(backend):
    rng, generator = random.Random(2), torch.Generator().manual_seed(2)
    pairs = [(torch.float32, torch.bfloat16)] * 35 + [(torch.int16, torch.int16)] * 35 + CASTS
    rng.shuffle(pairs)
    jobs, checks = [], []
    for tag, (source, dtype) in enumerate(pairs):
        count = rng.choice([1, 7, 16, 17, 255, 2048, 2049, 4200])
        skip, start = rng.choice([0, 0, 1, 16]), rng.choice([0, 0, 3, 16])
        values = (torch.randn(skip + count, generator=generator) * 20).to(source)
        out = Fenced([start + count], dtype, backend.device)
        expected = out.tensor.cpu().clone()
        expected[start:] = values[skip:].float().to(dtype)
        offset = skip * source.itemsize
        jobs.append(Job(values.to(backend.device), offset, source, out.tensor, start, count, tag))
        checks.append((out, expected))
    with backend.must_run(), backend.falls_back(backend.name == "triton"):  # For the copies.
        assert not any(run(backend.device, jobs))
    for out, expected in checks:
        assert_identical(out.tensor, expected)
        out.assert_intact()


@pytest.mark.parametrize(
    ("values", "source", "dtype", "flag"),
    [
        ([0.1, -3e38], torch.float64, torch.float32, False),
        ([0.1, -4e38], torch.float64, torch.float32, True),
        ([0.1, 7e4], torch.float64, torch.float16, True),
        ([0.1, -math.inf], torch.float16, torch.float64, False),
        ([0.1, 240], torch.float32, torch.float8_e4m3fnuz, False),
        ([0.1, 241], torch.float32, torch.float8_e4m3fnuz, True),
        ([0.1, 240], torch.float8_e4m3fnuz, torch.bfloat16, False),
        ([-(2**31), 2**31 - 1], torch.int64, torch.int32, False),
        ([0, 2**31], torch.int64, torch.int32, True),
        ([-1], torch.int8, torch.uint8, True),
        ([0, 1], torch.uint8, torch.bool, False),
        ([0, 2], torch.uint8, torch.bool, True),
        ([0, 511], torch.float32, torch.int64, False),
        ([0.5], torch.float32, torch.int64, True),
        ([math.nan], torch.float32, torch.int64, True),
        ([2.0**63], torch.float32, torch.int64, True),
        ([2**53 + 2**29 + 1], torch.int64, torch.float32, False),
        ([70000], torch.int32, torch.float16, True),
        ([True, False], torch.bool, torch.float16, False),
        ([1 + 2j], torch.complex128, torch.complex64, False),
        ([1 + 1e39j], torch.complex128, torch.complex64, True),
        ([1.5], torch.float32, torch.complex64, False),
    ],
    ids=name_of,
)
def test_rare_casts_are_checked_too(backend, values, source, dtype, flag):
    values = torch.tensor(values, dtype=source)
    with backend.falls_back():
        out, flagged = convert(backend.device, values, dtype)
    assert flagged == flag
    if not flag:
        assert_identical(out, values.to(dtype))


@pytest.mark.parametrize(
    ("source", "columns", "takers"),
    [
        (torch.float32, None, {"cpu", "cuda", "triton"}),
        (torch.float16, None, {"cpu", "cuda"}),
        (torch.float8_e5m2, 2**31, {"cpu", "cuda"}),
        (torch.float64, None, set()),
    ],
    ids=["cast", "copy", "very wide grid", "rare cast"],
)
def test_a_launch_is_counted_for_the_backend_that_ran(backend, source, columns, takers):
    scale = columns and (torch.tensor([1.0, 2.0]), columns, 1, columns // 2)
    expected = launches("convert")
    expected[backend.name if backend.name in takers else "torch"] += 1
    with backend.falls_back(backend.name not in takers):
        out, _ = convert(backend.device, torch.ones(5).to(source), torch.float16, scale)
    assert launches("convert") == expected
    assert_identical(out, torch.ones(5).half())


def test_offsets_past_2_to_the_31(backend):
    # Only the ends are written, so on a CPU almost none of this becomes resident.
    rows, columns, count = 2**21 + 3, 1024, 2100
    first = rows * columns - count
    source = torch.empty(rows * columns, dtype=torch.float8_e4m3fn, device=backend.device)
    out = torch.empty(rows * columns, dtype=torch.float8_e5m2, device=backend.device)
    generator = torch.Generator().manual_seed(3)
    values = torch.randn(count, generator=generator).to(source.dtype)
    source[first:] = values
    grid = torch.rand(2**14 + 1, 8, generator=generator)
    scale = BlockScale(grid.to(backend.device), columns, 128, 128)
    job = Job(source, first, source.dtype, out, first, count, 0, scale, first)
    assert run(backend.device, [job]) == [0]
    scales = grid[-1].repeat_interleave(128).repeat(3)[-count:]
    assert_identical(out[first:], (values.float() * scales).to(out.dtype))


def test_the_self_check_catches_a_wrong_value_and_a_lost_flag(backend):
    def right(plan, flags):
        CONVERT.load(backend.name).run(plan, flags)

    def wrong_value(plan, flags):
        right(plan, flags)
        plan.jobs[-1].out.view(torch.uint8)[-1] ^= 1

    def lost_flag(plan, flags):
        right(plan, flags.clone())

    verdicts = [
        CONVERT.agree(
            CONVERT.sample(f, backend.device), CONVERT.sample(reference.run, backend.device)
        )
        for f in (right, wrong_value, lost_flag)
    ]
    assert verdicts == [True, False, False]
