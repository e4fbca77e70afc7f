"""Runs `scaled_dot_product_attention` on packed tokens: on a CPU, one call for each sequence.

A key is left out only if the model's own mask hides it. Attention that reads its padding gets the
stand-ins there, as any other operator does, so the guards can see it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.trees import Args, Function, Kwargs
from .layout import Layout
from .tokens import Snapshot, Tokens, as_padded

_NAMES = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
# A key whose bias is this far below the query's best has a weight of exactly 0. Masks use -1e4.
_HIDDEN = 5000


class _Visible(NamedTuple):
    """Lists the keys that each sequence attends to, and its mask over them."""

    spans: list[slice] | None  # Of each sequence's padded keys. None if its kept keys will do.
    masks: list[Tensor | None]
    sizes: Sequence[int] = ()  # Of each sequence's kept keys: those used, and those left out.


def attend(func: Function, args: Args, kwargs: Kwargs) -> Tokens | None:
    options = dict(zip(_NAMES, args, strict=False)) | kwargs
    query, key, value = (options.pop(name) for name in _NAMES[:3])
    if type(query) is not Tokens or not _is_sequences(query):
        return None
    query.batch.has_drawn |= bool(options.get("dropout_p"))
    layout, rank = query.batch.layout, len(query.shape)
    mask = as_padded(options.pop("attn_mask", None))
    if len(key.shape) != rank or len(value.shape) != rank:
        return None
    if (
        query.is_still_padded
        or not layout.by_sequence
        or not query.shape[0] == key.shape[0] == value.shape[0]
        or (mask is not None and options.get("is_causal"))
    ):
        padded = func(*as_padded((query, key, value)), mask, **options)
        return Tokens(query.batch, padded, query.places, is_still_padded=True)

    keys = _shared_layout(query, key, value)
    visible = _cached_visible(query, keys, key.shape[-2], mask, options.pop("is_causal", False))
    if visible.spans is None:
        key, value = (x.packed().split(visible.sizes, -2)[::2] for x in (key, value))
    else:
        key, value = (_within(visible.spans, x) for x in as_padded((key, value)))
    sequences = zip(query.packed().split(layout.counts, -2), key, value, visible.masks, strict=True)
    # Token by token in memory, as torch's own result is.
    outputs = [func(*sequence, **options).transpose(-2, -3) for sequence in sequences]
    return query.like(torch.cat(outputs, -3).transpose(-2, -3))


def _within(spans: list[slice], x: Tensor) -> list[Tensor]:
    """Return each sequence's span of padded keys or values."""
    return [row[..., span, :] for row, span in zip(x.chunk(len(spans)), spans, strict=True)]


def _is_sequences(x: Tokens) -> bool:
    """Return True for `(batch, ..., time, features)`. Heads may share the batch's axis."""
    time, *batch = x.places
    return (
        len(x.shape) > 2
        and (time.axis, time.size) == (-2, x.shape[-2])
        and all((b.axis, b.size * b.inner) == (-len(x.shape), x.shape[0]) for b in batch)
    )


def _shared_layout(query: Tokens, key: object, value: object) -> Layout | None:
    if type(key) is not Tokens or type(value) is not Tokens or key.batch is not value.batch:
        return None
    is_one_batch = key.places[1:] == value.places[1:] == query.places[1:]
    are_sequences = _is_sequences(key) and _is_sequences(value)
    return key.batch.layout if is_one_batch and are_sequences else None


def _cached_visible(
    query: Tokens, keys: Layout | None, width: int, mask: Tensor | None, causal: bool
) -> _Visible:
    """Find the visible keys once for each mask, since a model's layers share a few masks."""
    if mask is not None and mask.requires_grad:
        return _find_visible(query, keys, width, mask, causal)
    cache = query.batch.layout.visible_keys
    name = id(mask), id(keys), width, causal, query.places
    visible, snapshot = cache.get(name, (None, None))
    if visible is None or (snapshot and snapshot.is_stale()):
        if len(cache) > 3:
            cache.clear()
        visible = _find_visible(query, keys, width, mask, causal)
        cache[name] = visible, None if mask is None else Snapshot(mask)  # It keeps the mask's id.
    return visible


def _find_visible(
    query: Tokens, keys: Layout | None, width: int, mask: Tensor | None, causal: bool
) -> _Visible:
    layout = query.batch.layout
    if mask is None and not causal:
        return _Visible([slice(None)] * layout.batch, [None] * layout.batch)
    if mask is None:
        rows = torch.arange(width, device="cpu") <= layout.columns[:, None]
    else:
        rows = layout.pack(mask.expand(*mask.shape[:-1], width), query.places)
    rows = rows.expand(*rows.shape[:-2], layout.count, width)
    # A query whose biases are all `finfo.min` sees every key.
    visible = rows if rows.dtype == torch.bool else rows >= rows.amax(-1, keepdim=True) - _HIDDEN
    visible = visible.reshape(-1, layout.count, width).view(torch.uint8).amax(0)
    visible[layout.stand_ins] = 0
    seen = torch.stack([each.amax(0) for each in visible.split(layout.counts)])

    columns: list[Any]
    sizes: list[int] = []
    if keys is not None and not (seen.bool() & keys.skipped).any():
        # A stand-in that ends its row is left out, so that right padding needs no mask.
        lasts = torch.tensor(keys.counts, device="cpu").cumsum(0) - 1
        unused = torch.isin(lasts, keys.stand_ins).tolist()
        for count, is_unused in zip(keys.counts, unused, strict=True):
            sizes += [count - 1, 1] if is_unused else [count, 0]
        spans, columns = None, [_as_slice(each) for each in keys.columns.split(sizes)[::2]]
    else:
        starts, ends = seen.argmax(1).tolist(), (width - seen.flip(1).argmax(1)).tolist()
        spans = columns = list(map(slice, starts, ends))
    masks = [x[..., kept] for x, kept in zip(rows.split(layout.counts, -2), columns, strict=True)]
    return _Visible(spans, [None if _hides_nothing(each) else each for each in masks], sizes)


def _as_slice(columns: Tensor) -> Tensor | slice:
    """Return kept columns, which start at 0, as a slice if they have no gap."""
    return slice(len(columns)) if int(columns[-1]) == len(columns) - 1 else columns


def _hides_nothing(mask: Tensor) -> bool:
    return not mask.requires_grad and bool(mask.all() if mask.dtype == torch.bool else ~mask.any())
