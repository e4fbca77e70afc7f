"""Defines length_mask, attention_mask and document_mask."""

from typing import Any

import torch
from torch import Tensor

from .._kernels.span.plan import Pattern, Rows, Values
from .._runtime.errors import ShapeError
from .._runtime.symbolic import known
from .arguments import (
    PAD_RIGHT,
    Integers,
    Window,
    as_column,
    as_flag,
    as_int,
    as_integers,
    axes_of,
    chunk_reach,
    padding_pattern,
    resolve_width,
    window_reach,
)
from .attention_mask import AttentionMask
from .dense import build_dense, length_mask_at_once
from .spans import (
    Spans,
    admit,
    as_keep,
    copied,
    is_readable,
    send,
    spans_at_once,
    spans_of_keep,
)

_CAUSAL = Pattern(right=0), Pattern(pad_left=True, right=0)
_REAL_TOKENS = Values(torch.bool, inside=True, outside=False, rescue=False)
_QUANTIZED = (torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4)


def length_mask(
    lengths: Integers,
    size: int | None = None,
    *,
    like: Tensor | None = None,
    dim: int = 1,
    side: str = "right",
    start: int | Integers | None = None,
    dtype: torch.dtype = torch.bool,
    invert: bool = False,
    keepdim: bool = False,
) -> Tensor:
    """Return a `(batch, size)` mask that is True, or 1, on real tokens.

    Args:
        lengths: One for each sequence: a list, an array or a tensor of integers, or a `range` of
            up to 4,194,304.
        size: The width. A zero batch or width gives an empty mask.
        like: A tensor that gives the width and the device. Its first other axis must be the batch,
            or 1. Without it, the mask is on the lengths' device.
        dim: The axis of `like` that is the width.
        side: Where the padding is: "right" or "left".
        start: An int, or one for each row. The real tokens are `[start, start + length)`.
        dtype: The mask's dtype.
        invert: Mark the padding instead of the real tokens.
        keepdim: Shape the mask to broadcast against `like`.

    Raises:
        ShapeError: A sequence does not fit in the width, or `like` has another batch.
        TypeError: The lengths are not integers, or no width is given.

    Examples:
        >>> length_mask([3, 1], 4, dtype=torch.int64)
        tensor([[1, 1, 1, 0],
                [1, 0, 0, 0]])
    """
    pattern = PAD_RIGHT if side == "right" else padding_pattern(side, start)
    if lengths is None:
        raise TypeError("lengths must be a list, an array or a tensor, not None.")
    values = _REAL_TOKENS if dtype is torch.bool and invert is False else _values(dtype, invert)
    if type(lengths) is list:
        lengths = as_integers(lengths, "lengths")
    mask = length_mask_at_once(lengths, size, like, dim, pattern, values) if start is None else None
    if mask is None:
        spans = spans_at_once(lengths, size, like, dim, False) if start is None else None
        if spans is None:
            spans = _resolve_spans(lengths, size, like, dim, start)
        mask = build_dense(spans, pattern, values, (spans.batch, spans.keys))
    return mask if keepdim is False else _broadcastable(mask, like, dim, keepdim)


def attention_mask(
    lengths: Integers | None = None,
    size: int | None = None,
    *,
    like: Tensor | None = None,
    dim: int = 1,
    side: str = "right",
    start: int | Integers | None = None,
    keep: Integers | None = None,
    causal: bool = False,
    window: Window | None = None,
    chunk: int | None = None,
    left_chunks: int | None = None,
    prefix_length: int | Integers | None = None,
    q_size: int | None = None,
    q_start: int | Integers | None = None,
) -> AttentionMask:
    """Describe which keys each query sees. The result has a method for each attention function.

    Args:
        lengths: One for each sequence. With neither this nor `keep`, every token is real. The
            batch size then comes from `like` or from an argument for each row, or else is 1.
        size: The width: the number of keys. With `like`, its axis must equal this or `q_size`.
        like: A tensor that gives the width, the device and the dtype of `additive()`.
        dim: The axis of `like` that is the width.
        side: Where the padding is: "right" or "left".
        start: An int, or one for each row. The real tokens are `[start, start + length)`.
        keep: A tokenizer's 0/1 mask, in place of `lengths`, `start` and `side`. Its padding may lie
            between real tokens. Then `window`, `chunk` and `prefix_length` raise, since they could
            count a hole or not.
        causal: A query sees no later key.
        window: `(left, right)`, the greatest distance seen on each side. None leaves a side open.
            The last `n` tokens are `(n - 1, 0)`.
        chunk: A query sees its own chunk of this size, and `left_chunks` before it. Chunks and
            prefixes count from a row's first real token.
        left_chunks: By default, all earlier chunks.
        prefix_length: Every query of a causal mask sees this many first tokens: an int, or one for
            each row. Not with a chunk or a left window.
        q_size: The number of queries, if it is not the width.
        q_start: The first query's position among the keys: an int, or one for each row. It is
            required if `q_size` is not the width and position matters, as in a step of generation.

    Raises:
        ShapeError: A sequence does not fit in the width, or `like` has another batch.
        TypeError: The lengths are not integers, or no width is given.
        ValueError: Two options contradict each other.

    Examples:
        >>> attention_mask([2], 3, causal=True).sdpa().int()
        tensor([[[[1, 0, 0],
                  [1, 1, 0],
                  [1, 1, 0]]]], dtype=torch.int32)
    """
    pattern = PAD_RIGHT if side == "right" else padding_pattern(side, start)
    if window is chunk is left_chunks is prefix_length is None and type(causal) is bool:
        pattern = _CAUSAL[pattern.pad_left] if causal else pattern
    else:
        left, right = window_reach(causal, window)
        pattern = Pattern(pattern.pad_left, left, right, *chunk_reach(chunk, left_chunks))
        if prefix_length is not None:
            _check_prefix_is_possible(causal, pattern)
    if q_size is not None:
        q_size = as_int(q_size, "q_size")
    if keep is not None:
        if lengths is not None or start is not None or side != "right":
            raise ValueError("keep says which tokens are real: drop lengths, start and side.")
        spans, holes = _resolve_keep(
            as_keep(keep), pattern, size, like, dim, q_size, q_start, prefix_length
        )
    elif lengths is None and start is not None:
        raise ValueError("start says where the real tokens begin, so it needs their lengths.")
    else:
        if type(lengths) is list:
            lengths = as_integers(lengths, "lengths")
        is_plain = start is q_start is prefix_length is None
        found = spans_at_once(lengths, size, like, dim, True) if is_plain else None
        if found is None:
            found = copied(
                _resolve_spans(lengths, size, like, dim, start, q_size, q_start, prefix_length)
            )
        spans, holes = found, None
    placed = q_size is None or q_start is not None or known(q_size == spans.keys)
    mask = AttentionMask(
        spans, pattern, None if like is None else like.dtype, q_size, placed, holes
    )
    if not placed and not mask._is_uniform():
        mask._rows = mask._with_positions(mask._rows)
    return mask


def document_mask(
    doc_lengths: Integers,
    size: int | None = None,
    *,
    like: Tensor | None = None,
    dim: int = 1,
    causal: bool = False,
    window: Window | None = None,
) -> AttentionMask:
    """Describe rows of packed documents, in which a query sees its own document only.

    Args:
        doc_lengths: `(rows, documents)`, padded with zeros.
        size: The width.
        like: A tensor that gives the width, the device and the dtype of `additive()`.
        dim: The axis of `like` that is the width.
        causal: A query sees no later key.
        window: `(left, right)`, the greatest distance seen on each side.

    Raises:
        ShapeError: A row's documents do not fit in the width.
        TypeError: The lengths are not integers, or no width is given.

    Examples:
        >>> document_mask([[2, 3], [4, 0]], 5).position_ids()
        tensor([[0, 1, 0, 1, 2],
                [0, 1, 2, 3, 0]])
    """
    left, right = window_reach(causal, window)
    lengths = as_integers(doc_lengths, "doc_lengths", rank=2)
    batch, documents = lengths.shape
    width = resolve_width(size, like, dim, batch)
    spans = copied(admit(Rows(lengths), batch, width, like))
    pattern = Pattern(left=left, right=right, documents=documents)
    return AttentionMask(spans, pattern, None if like is None else like.dtype)


def _values(dtype: torch.dtype, invert: bool) -> Values:
    if type(dtype) is not torch.dtype or dtype in _QUANTIZED:
        raise TypeError(f"dtype must be a torch.dtype that is not quantized, not {dtype!r}.")
    invert = as_flag(invert, "invert")
    return Values(dtype, inside=not invert, outside=invert, rescue=False)


def _resolve_spans(
    lengths: Integers | None,
    size: int | None,
    like: Tensor | None,
    dim: int,
    start: int | Integers | None,
    q_size: int | None = None,
    q_start: int | Integers | None = None,
    prefix_length: int | Integers | None = None,
) -> Spans:
    """Return the spans for any arguments, and raise where they are wrong."""
    batch = 1
    if lengths is not None:
        lengths = as_integers(lengths, "lengths")
        batch = lengths.shape[0]
    elif like is not None and (batch_axis := axes_of(like, dim)[0]) is not None:
        batch = like.shape[batch_axis]
    width = resolve_width(size, like, dim, batch, q_size)
    given = (start, "start"), (q_start, "q_start"), (prefix_length, "prefix_length")
    if lengths is None and known(batch == 1):
        batch = _batch_of_columns(given)
    columns = [0 if value is None else as_column(value, name, batch) for value, name in given]
    return admit(Rows(width if lengths is None else lengths, *columns), batch, width, like)


def _resolve_keep(
    keep: Tensor,
    pattern: Pattern,
    size: int | None,
    like: Tensor | None,
    dim: int,
    q_size: int | None,
    q_start: int | Integers | None,
    prefix_length: int | Integers | None,
) -> tuple[Spans, Tensor | None]:
    """Return the spans of a 0/1 mask, and the holes in them."""
    batch, width = keep.shape
    if size is not None and known(resolve_width(size, None, dim, None) != width):
        raise ShapeError(
            f"The width is {size}, but keep has {width} columns. It needs one for each key, those "
            "of a cache too: pad it with zeros, or drop size."
        )
    lengths, start, holes = spans_of_keep(keep, _counting_option(pattern, prefix_length))
    if q_start is prefix_length is None and is_readable(keep):
        width = resolve_width(width, like, dim, batch, q_size)
        if like is None or like.is_cpu:  # What was read from `keep` fits, and needs no check.
            return Spans(Rows(lengths, start), batch, width, keep.device, for_kernel=True), holes
    spans = _resolve_spans(lengths, width, like, dim, start, q_size, q_start, prefix_length)
    return copied(spans), None if holes is None else send(holes, spans.device)


def _batch_of_columns(given: tuple[tuple[Any, str], ...]) -> int:
    """Return the size of the first column that has a value for each row, or else 1."""
    for value, name in given:
        if isinstance(value, (list, tuple, range)) or getattr(value, "ndim", 0) > 0:
            return as_integers(value, name).shape[0]
    return 1


def _counting_option(pattern: Pattern, prefix_length: int | Integers | None) -> str | None:
    """Return the name of the option that counts tokens, if there is one."""
    if prefix_length is not None:
        return "prefix_length"
    if pattern.chunk is not None:
        return "chunk"
    return "window" if pattern.left is not None or pattern.right not in (None, 0) else None


def _check_prefix_is_possible(causal: bool, pattern: Pattern) -> None:
    if not causal:
        raise ValueError("prefix_length needs causal=True: without it every query sees the prefix.")
    if pattern.left is not None or pattern.chunk is not None:
        raise ValueError(
            "prefix_length shows the prefix to every query, and a window or a chunk hides it from "
            "some. Pass one of them."
        )


def _broadcastable(mask: Tensor, like: Tensor | None, dim: int, keepdim: bool) -> Tensor:
    if not as_flag(keepdim, "keepdim"):
        return mask
    if like is None or like.ndim < 2:
        raise ValueError(
            "keepdim shapes the mask for like=, a tensor with a batch and a time axis."
        )
    batch_axis, dim = axes_of(like, dim)
    if batch_axis:
        mask = mask.t()
    for axis in range(like.ndim):
        if axis != batch_axis and axis != dim:
            mask = mask.unsqueeze(axis)
    return mask
