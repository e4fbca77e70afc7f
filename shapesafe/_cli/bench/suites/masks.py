"""Times masks against hand-written `arange` comparisons, eager and compiled."""

import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...._masks import AttentionMask, Packing, attention_mask, document_mask, length_mask
from ..case import DTYPES, Case, Contest, Settings, TimedCall, Timing, WrongResult, assert_equal
from ..first_calls import first_call_case
from ..harness import compiled, race

_SIZES = [(16, 214), (32, 512), (16, 2048), (8, 4096)]
_GPU_SIZES = [(32, 4096)]  # Four times the L2 of an L20, even as bool.
_COMPILED = [(16, 214, "bool"), (32, 512, "bool"), (32, 512, "fp16")]
_FIRST = [(16, 2048, "bool"), (8, 2048, "fp32")]
_SMALL = [(8, 47), (16, 64), (32, 100), (64, 128)]  # A tagger's batches.
_MEDIUM = [  # From 1 to 16 MB.
    *((16, 256, dtype) for dtype in ("bool", "fp16", "fp32")),
    *((16, 500, dtype) for dtype in ("bool", "fp32")),
    *((32, 500, dtype) for dtype in ("bool", "fp16")),
]
_WINDOW, _DOCUMENTS = 128, 8


def cases(settings: Settings) -> Iterator[Case]:
    if settings.shapes:
        for batch, width in settings.shapes:
            yield _per_query_case(settings, "causal", batch, width, "bool")
            yield _per_query_case(settings, "causal", batch, width, settings.dtype)
        return
    sizes = _SIZES[:2] if settings.quick else _SIZES
    on_gpu = settings.device.type == "cuda"
    for batch, width in sizes + (_GPU_SIZES if on_gpu else []):
        for dtype in "bool", "fp16", "fp32":
            yield _per_query_case(settings, "causal", batch, width, dtype)
    for batch, width, dtype in [] if settings.quick else _MEDIUM:
        case = _per_query_case(settings, "causal", batch, width, dtype)
        yield replace(case, group="causal, 1 to 16 MB")
    for batch, width in sizes[1::2]:
        yield _per_query_case(settings, "window", batch, width, "bool")
        yield _per_query_case(settings, "documents", batch, width, "fp16")
    for batch, width in sizes[::3]:
        for form in "length_mask", "sdpa", "additive":
            moved = batch * width * (4 if form == "additive" else 1)
            measure = partial(race, settings, partial(_padding, settings, form, batch, width))
            yield Case(f"{form} {batch}x{width}", "padding masks", moved, measure)
    for batch, width in _SMALL[::3] if settings.quick else _SMALL:
        for form in "length_mask", "sdpa", "key_padding", "additive":
            measure = partial(race, settings, partial(_padding, settings, form, batch, width))
            yield Case(f"{form} {batch}x{width}", "small padding masks", 0, measure)
    for (batch, width), dtype in itertools.product(sizes[:3], ["bool", "fp32"]):
        moved = batch * width * width * DTYPES[dtype].itemsize
        measure = partial(race, settings, partial(_holes, settings, batch, width, DTYPES[dtype]))
        yield Case(f"causal with holes {batch}x{width} {dtype}", "holes", moved, measure, 6 * moved)
    for form in "length_mask", "causal bool", "causal fp32":
        measure = partial(race, settings, partial(_new_widths, settings, form))
        yield Case(f"{form} 16x32 to 16x351", "new widths", 0, measure)
    if not settings.quick:
        for how, (batch, width, dtype) in itertools.product(["static", "dynamic"], _COMPILED):
            yield _per_query_case(settings, "causal", batch, width, dtype, how)
        for batch, width, dtype in [] if on_gpu else _FIRST:
            build = partial(contest, settings, "causal", batch, width, DTYPES[dtype], "once")
            size = batch * width * width * DTYPES[dtype].itemsize
            yield first_call_case(settings, f"causal {batch}x{width} {dtype}", build, size)
    if not settings.quick:  # FlexAttention's module takes seconds to import.
        for pattern in "causal", "documents":
            measure = partial(race, settings, partial(_flex, settings, pattern, 8192))
            yield Case(f"flex {pattern} 2x8192", "block masks", 0, measure, 3 << 30)
    for count in [10_000] if settings.quick else [10_000, 100_000]:
        yield Case(f"Packing {count:,}", "packing", 0, partial(_packing, settings, count))


def _lengths(batch: int, width: int, device: torch.device | str) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(max(width // 4, 1), width + 1, (batch,), generator=generator).to(device)


def _documents(batch: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return full rows, as lengths and as each token's document, which the peers get free."""
    generator = torch.Generator().manual_seed(0)
    cuts = torch.randint(width, (batch, _DOCUMENTS - 1), generator=generator).sort().values
    lengths = cuts.diff(prepend=cuts.new_zeros(batch, 1), append=cuts.new_full((batch, 1), width))
    ids = (torch.arange(width)[:, None] >= cuts[:, None]).sum(-1)
    return lengths.to(device), ids.to(device)


def _as_bias(seen: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bool:
        return seen
    zero = torch.zeros((), dtype=dtype, device=seen.device)
    return torch.where(seen, zero, torch.finfo(dtype).min)


def _by_hand(pattern: str, given: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    key = torch.arange(width, device=given.device)
    seen = key <= key[:, None]
    if pattern == "documents":
        return _as_bias(seen & (given[:, None, :, None] == given[:, None, None, :]), dtype)
    if pattern == "window":
        seen = seen & (key >= key[:, None] - _WINDOW)
    return _as_bias(seen & (key < given[:, None, None, None]), dtype)


def _describe(pattern: str, lengths: Tensor, width: int) -> AttentionMask:
    if pattern == "documents":
        return document_mask(lengths, width, causal=True)
    window = (_WINDOW, 0) if pattern == "window" else None
    return attention_mask(lengths, width, causal=True, window=window)


def _inputs(pattern: str, batch: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the input that we are given, and the one that the peers are given."""
    if pattern == "documents":
        return _documents(batch, width, device)
    lengths = _lengths(batch, width, device)
    return lengths, lengths


def _peers(settings: Settings, function: Callable[..., Any], given: Tensor) -> dict[str, TimedCall]:
    peers: dict[str, TimedCall] = {"eager": partial(function, given)}
    if not settings.quick:
        peers["compiled"] = partial(compiled(function), given)
    return peers


def _per_query_case(
    settings: Settings, pattern: str, batch: int, width: int, name: str, how: str = "eager"
) -> Case:
    build = partial(contest, settings, pattern, batch, width, DTYPES[name], how)
    moved = batch * width * width * DTYPES[name].itemsize
    group = "per-query masks" if how == "eager" else f"compiled, {how}"
    title, headline = f"{pattern} {batch}x{width} {name}", (batch, width) in _GPU_SIZES
    return Case(title, group, moved, partial(race, settings, build), 6 * moved, headline=headline)


def _with_shapesafe(pattern: str, lengths: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    mask = _describe(pattern, lengths, width)
    return mask.sdpa() if dtype == torch.bool else mask.additive(dtype)


def contest(
    settings: Settings, pattern: str, batch: int, width: int, dtype: torch.dtype, how: str
) -> Contest:
    """Build one contest. `how` is "eager", "static", "dynamic" or "once"."""
    device, shape = settings.device, (batch, 1, width, width)
    lengths, given = _inputs(pattern, batch, width, device)
    ours = partial(_with_shapesafe, pattern, lengths, width, dtype)
    common: dict[str, Any] = {
        "check": _assert_same_mask,
        "output_bytes": math.prod(shape) * dtype.itemsize,
    }
    if how == "once":
        return Contest(ours, {"eager": partial(_by_hand, pattern, given, width, dtype)}, **common)
    if how != "eager":
        ours, peer = (
            partial(compiled(function, how == "dynamic"), pattern, x, width, dtype)
            for function, x in [(_with_shapesafe, lengths), (_by_hand, given)]
        )
        return Contest(ours, {"compiled": peer}, backend="best", launches_kernel=False, **common)
    return Contest(
        ours,
        _peers(settings, lambda given: _by_hand(pattern, given, width, dtype), given),
        limit=lambda: torch.empty(shape, dtype=dtype, device=device).fill_(1),
        asides=_transformers(settings, pattern, lengths, width, dtype),
        **common,
    )


def _holes(settings: Settings, batch: int, width: int, dtype: torch.dtype) -> Contest:
    """Time two padded runs of tokens, one after the other, as a tokenizer's integer mask."""
    halves = [_length_mask_by_hand(_lengths(batch, width // 2, settings.device), width // 2)] * 2
    keep = torch.cat(halves, 1).long()

    def ours() -> Tensor:
        mask = attention_mask(keep=keep, causal=True)
        return mask.sdpa() if dtype == torch.bool else mask.additive(dtype)

    def by_hand(keep: Tensor) -> Tensor:
        key = torch.arange(keep.shape[1], device=keep.device)
        return _as_bias((key <= key[:, None]) & keep.bool()[:, None, None], dtype)

    size = batch * width * width * dtype.itemsize
    return Contest(
        ours,
        _peers(settings, by_hand, keep),
        check=_assert_same_mask,
        backend="best",
        output_bytes=size,
    )


def _new_widths(settings: Settings, form: str) -> Contest:
    """Time a new width in each call, as batches padded to their longest sequence have."""
    inputs = [(_lengths(16, width, settings.device), width) for width in range(32, 352)]
    ours: Callable[..., Tensor] = length_mask
    theirs: Callable[..., Tensor] = _length_mask_by_hand
    if form != "length_mask":
        dtype = DTYPES[form.split()[1]]
        ours, theirs = (partial(f, "causal", dtype=dtype) for f in (_with_shapesafe, _by_hand))

    def over_all(function: Callable[..., Tensor]) -> Tensor:
        for lengths, width in inputs[:-1]:
            function(lengths, width)
        return function(*inputs[-1])

    peers: dict[str, TimedCall] = {"eager": partial(over_all, theirs)}
    if not settings.quick:
        peers["compiled"] = partial(over_all, compiled(theirs, dynamic=True))
    return Contest(partial(over_all, ours), peers, backend="best", calls=len(inputs))


def _length_mask_by_hand(lengths: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def _assert_same_mask(result: Tensor, expected: Tensor) -> None:
    """Compare two masks without the several copies that `assert_close` takes."""
    if result.dtype == expected.dtype == torch.bool:  # By hand, a padded query may have no key.
        result = result & expected.any(-1, keepdim=True)
    if result.dtype != expected.dtype or not torch.equal(result, expected):
        raise AssertionError("the masks differ")


def _transformers(
    settings: Settings, pattern: str, lengths: Tensor, width: int, dtype: torch.dtype
) -> dict[str, TimedCall]:
    """Return transformers' own builder, given a ready mask. Importing it takes seconds."""
    if settings.quick or pattern == "documents" or not importlib.util.find_spec("transformers"):
        return {}
    try:
        from transformers import masking_utils as masking

        window = masking.sliding_window_causal_mask_function(_WINDOW + 1)
        call = partial(
            masking.sdpa_mask if dtype == torch.bool else masking.eager_mask,
            batch_size=len(lengths),
            q_length=width,
            kv_length=width,
            mask_function=window if pattern == "window" else masking.causal_mask_function,
            attention_mask=length_mask(lengths, width),
            allow_is_causal_skip=False,
            dtype=dtype,
            device=lengths.device,
        )
        result = call()
    except (ImportError, AttributeError, TypeError):  # A release with another signature.
        return {}
    if result is None or not torch.equal(result, _by_hand(pattern, lengths, width, dtype)):
        raise WrongResult("transformers built another mask")
    return {"transformers": call}


def _padding(settings: Settings, form: str, batch: int, width: int) -> Contest:
    device = settings.device
    lengths, lowest = _lengths(batch, width, device), torch.finfo(torch.float32).min
    ours, by_hand = {
        "length_mask": (
            lambda: length_mask(lengths, width),
            lambda n: torch.arange(width, device=device) < n[:, None],
        ),
        "sdpa": (
            lambda: attention_mask(lengths, width).sdpa(),
            lambda n: torch.arange(width, device=device) < n[:, None, None, None],
        ),
        "key_padding": (
            lambda: attention_mask(lengths, width).key_padding(),
            lambda n: torch.arange(width, device=device) >= n[:, None],
        ),
        "additive": (
            lambda: attention_mask(lengths, width).additive(torch.float32),
            lambda n: torch.where(
                torch.arange(width, device=device) < n[:, None, None, None], 0.0, lowest
            ),
        ),
    }[form]
    return Contest(ours, _peers(settings, by_hand, lengths))


def _flex(settings: Settings, pattern: str, width: int) -> Contest:
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    lengths, given = _inputs(pattern, 2, width, settings.device)

    def by_torch(given: Tensor) -> BlockMask:
        def sees(b: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            real = given[b, query] == given[b, key] if pattern == "documents" else key < given[b]
            return real & (key <= query)

        return create_block_mask(sees, 2, None, width, width, given.device)

    def check(result: BlockMask, expected: BlockMask) -> None:
        for axis in "kv", "full_kv", "q", "full_q":
            for table in f"{axis}_num_blocks", f"{axis}_indices":
                assert_equal(getattr(result, table), getattr(expected, table))

    return Contest(
        lambda: _describe(pattern, lengths, width).flex(),
        _peers(settings, by_torch, given),
        check=check,
        backend="best",
        launches_kernel=False,
    )


def _packing(settings: Settings, count: int) -> list[Timing]:
    lengths = _lengths(count, 256, "cpu") - 60
    tokens = Packing(lengths, 512).mask.varlen()[0][-1]
    if tokens != lengths.sum():
        raise WrongResult("Packing lost or repeated a sequence")
    on_host = replace(settings, device=lengths.device)
    return race(
        on_host,
        lambda: Contest(lambda: Packing(lengths, 512), {}, backend="best", launches_kernel=False),
    )
