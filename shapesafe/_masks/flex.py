"""Computes FlexAttention's block tables from each query's interval of keys."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._runtime.symbolic import known

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_BLOCK = 128


def block_mask(lo: Tensor, hi: Tensor, keys: int, holes: Tensor | None) -> "BlockMask":
    """Return the `BlockMask`. `lo` and `hi` are `(batch, queries)`, and `holes` `(batch, keys)`."""
    # This import brings in torch's compiler, which takes seconds.
    from torch.nn.attention.flex_attention import BlockMask

    batch, queries = lo.shape
    q_blocks, key_blocks = ((n + _BLOCK - 1) // _BLOCK for n in (queries, keys))
    # The kernel asks about whole blocks, so the queries that fill the last one see nothing.
    lo, hi = (pad(x.int(), (0, q_blocks * _BLOCK - queries)) for x in (lo, hi))
    empty = hi <= lo
    lo, hi = lo.masked_fill(empty, keys), hi.masked_fill(empty, 0)

    block_lo, block_hi = (x.view(batch, 1, q_blocks, _BLOCK) for x in (lo, hi))
    first_key = torch.arange(key_blocks, dtype=torch.int32, device=lo.device) * _BLOCK
    end_key = first_key + _BLOCK
    # Neighbouring queries' intervals touch, so a block of queries sees one interval too.
    seen = (block_lo.amin(-1, True) < end_key) & (block_hi.amax(-1, True) > first_key)
    full = (block_lo.amax(-1, True) <= first_key) & (block_hi.amin(-1, True) >= end_key)
    if holes is not None:
        holes = pad(holes, (0, key_blocks * _BLOCK - keys))
        in_blocks = holes.view(batch, 1, 1, key_blocks, _BLOCK)
        seen, full = seen & ~in_blocks.all(-1), full & ~in_blocks.any(-1)
    partial = seen & ~full

    def per_sequence(b: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        inside = (key >= lo[b, query]) & (key < hi[b, query])
        return inside if holes is None else inside & ~holes[b, key]

    only_lo, only_hi = lo.flatten(), hi.flatten()  # Torch 2.6 cannot vmap `lo[0, query]`.
    only_holes = None if holes is None else holes.flatten()

    def for_any_batch(b: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        inside = (key >= only_lo[query]) & (key < only_hi[query])
        return inside if only_holes is None else inside & ~only_holes[key]

    return BlockMask(
        (queries, keys),
        *_listed(partial),
        *_listed(full),
        *_listed(partial.mT),
        *_listed(full.mT),
        BLOCK_SIZE=(_BLOCK, _BLOCK),
        mask_mod=for_any_batch if known(batch == 1) else per_sequence,
    )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many blocks each row has, and the row's columns with those blocks first."""
    blocks = blocks.contiguous()
    counts = blocks.sum(-1, dtype=torch.int32)
    # A stable partition by counting: several times faster than a sort.
    before = blocks.cumsum(-1)
    column = torch.arange(blocks.shape[-1], device=blocks.device)
    place = torch.where(blocks, before - 1, column - before + counts[..., None])
    columns = column.int().expand_as(blocks)
    return counts, torch.empty_like(blocks, dtype=torch.int32).scatter_(-1, place, columns)
