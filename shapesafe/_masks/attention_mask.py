"""Defines `AttentionMask`, which gives one mask in the form of each attention function."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._kernels.span import reference
from .._kernels.span.plan import UNLIMITED, Column, Pattern, Rows, Values
from .._runtime.symbolic import known
from .._runtime.torch_private.tracing import is_tracing
from .arguments import as_int
from .dense import build_dense, dense_on_cpu
from .flex import block_mask
from .picture import draw
from .spans import CPU, Spans, admit, send

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_ATTENDS = Values(torch.bool, inside=True, outside=False, rescue=False)
_ATTENDS_SOMEWHERE = _ATTENDS._replace(rescue=True)
_IGNORES = Values(torch.bool, inside=False, outside=True, rescue=True)
_BIAS_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class AttentionMask:
    """Describes the keys that each query sees. `attention_mask` and `document_mask` make one.

    Name the consumer, and the method gives its shape and polarity. Only keys are masked.

    Examples:
        >>> attention_mask([4, 2], 4, causal=True)
        AttentionMask(batch=2, queries=4, keys=4, causal, device=cpu)
        #...  #...
        ##..  ##..
        ###.  ##..
        ####  ##..
    """

    _holes: Tensor | None = None  # `(batch, keys)`: the pads inside the rows' spans.

    def __init__(
        self,
        spans: Spans,
        pattern: Pattern,
        dtype: torch.dtype | None,
        q_size: int | None = None,
        placed: bool = True,
        holes: Tensor | None = None,
    ) -> None:
        self._rows, self._batch, self._keys, self._device, self._for_kernel = spans
        self._pattern = pattern
        self._dtype = dtype  # Of `like`.
        self._q_size = q_size
        self._queries = self._keys if q_size is None else q_size
        self._placed = placed  # Whether the queries' positions among the keys are known.
        self._holes = holes

    def sdpa(self) -> Tensor:
        """Return the mask for `scaled_dot_product_attention`: bool, and True attends.

        `(batch, 1, queries, keys)`, or `(batch, 1, 1, keys)` when all queries see the same keys.
        A padded query that has no key sees its own position. In cross-attention it has none, so an
        empty row stays empty.
        """
        return self._four_axes(_ATTENDS_SOMEWHERE if self._queries_are_keys() else _ATTENDS)

    def additive(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the mask to add to scores, or to give to transformers: 0 or `finfo(dtype).min`.

        Shaped as `sdpa()`. `dtype` defaults to autocast's, else `like`'s, else torch's default.
        """
        if dtype is None:
            dtype = self._float_dtype()
        elif dtype not in _BIAS_DTYPES:
            raise TypeError(
                f"An additive mask is float16, bfloat16, float32 or float64, not {dtype!r}. "
                "For a bool mask, call .sdpa()."
            )
        # Not from a table, whose floats dynamic compilation would make symbolic.
        return self._four_axes(Values(dtype, 0, torch.finfo(dtype).min, rescue=True))

    def mha(self, num_heads: int) -> Tensor:
        """Return the `attn_mask` for `nn.MultiheadAttention`: bool, and True ignores.

        `(batch * num_heads, queries, keys)`, with each sequence's heads together.
        """
        heads = as_int(num_heads, "num_heads", least=1)
        shape = self._batch * heads, self._queries, self._keys
        return self._dense(_IGNORES, shape, heads, self._queries)

    def key_padding(self) -> Tensor:
        """Return torch's `key_padding_mask`: bool `(batch, keys)`, and True ignores.

        It raises unless all queries see the same keys.
        """
        if not (self._is_uniform() or known(self._q_size == 1)):
            raise ValueError(
                "key_padding() gives every query the same keys, so it would drop this mask's "
                f"pattern ({self._options()}). Pass .mha(num_heads) as the attention mask instead."
            )
        return self._dense(_IGNORES, (self._batch, self._keys))

    def flex(self) -> "BlockMask":
        """Return the `block_mask` for `flex_attention`. The dense mask is never made."""
        rows = self._checked_rows()
        shape = self._batch, self._queries
        lo, hi = reference.intervals(rows, self._pattern, shape[1], self._keys, self._device)
        return block_mask(lo.expand(shape), hi.expand(shape), self._keys, self._holes)

    def varlen(self) -> tuple[Tensor, int]:
        """Return `(cu_seqlens, max_len)`, for variable-length kernels.

        The int32 offsets index the real tokens with the padding removed, and `max_len` is the
        width. Pass `causal` and `window` to the kernel itself. An empty sequence repeats an offset.
        Chunks, prefixes, `q_size` and `q_start` raise.
        """
        if self._pattern.chunk is not None or _is_set(self._rows.prefix_length):
            raise ValueError(
                "varlen() kernels know only causal and window, so they would drop this mask's "
                f"pattern ({self._options()}). Use .flex() or .sdpa()."
            )
        if _is_set(self._rows.q_start) or not (
            self._q_size is None or known(self._q_size == self._keys)
        ):
            raise ValueError(
                "varlen() gives one set of offsets for queries and keys, so it would drop q_size "
                "and q_start. Call it on one mask for each, or use .flex() or .sdpa()."
            )
        lengths = reference.as_int64(self._checked_rows().lengths, self._device).expand(
            self._batch, -1
        )
        if self._holes is not None:
            lengths = lengths - self._holes.sum(1, keepdim=True)
        offsets = torch.cat([lengths.new_zeros(1), lengths.flatten().cumsum(0)])
        if not known(self._batch * self._keys < 2**31):
            fits = offsets[-1] < 2**31
            offsets = reference.checked(offsets, fits, "too many tokens for int32 offsets")
        return offsets.int(), self._keys

    def position_ids(self, offset: int = 0) -> Tensor:
        """Return int64 `(batch, queries)`, counting from `offset` in each sequence or document.

        Only real tokens count, and padding gets `offset`.
        """
        offset = as_int(offset, "offset", least=None)
        if known(offset > UNLIMITED) and known(offset + self._keys > 2**63):
            raise ValueError(f"offset is {offset}, so the positions would not fit in int64.")
        rows = self._with_positions(self._checked_rows())
        position = reference.positions(rows, self._queries, self._device)
        first, end = reference.real_spans(rows, self._pattern, position, self._keys)
        ids, is_padding = position - first, (position < first) | (position >= end)
        if self._holes is not None:
            # One more column serves the queries past the last key.
            holes = torch.cat([self._holes, self._holes.new_zeros(self._batch, 1)], 1).long()
            last = reference.as_int64(self._keys, self._device)
            column = torch.minimum(position, last).expand(self._batch, self._queries)
            ids = ids - holes.cumsum(1).gather(1, column)
            is_padding = is_padding | (holes.gather(1, column) > 0)
        ids = ids.masked_fill(is_padding, 0) + offset
        return ids.expand(self._batch, self._queries).contiguous()

    def to(self, device: torch.device | str | int) -> "AttentionMask":
        """Return the same mask on another device."""
        if device is None or isinstance(device, (torch.dtype, Tensor)):
            raise TypeError("to() takes a device, as x.device. Pass a dtype to .additive().")
        there = torch.empty(0, device=device)
        spans = admit(self._rows, self._batch, self._keys, there)
        holes = None if self._holes is None else send(self._holes, spans.device)
        return AttentionMask(spans, self._pattern, self._dtype, self._q_size, self._placed, holes)

    def __repr__(self) -> str:
        counts = f"batch={self._batch}, queries={self._queries}, keys={self._keys}"
        title = f"AttentionMask({counts}, {self._options()}, device={self._device})"
        if not self._for_kernel or is_tracing() or 0 in (self._batch, self._queries, self._keys):
            return title
        picture = draw(
            self._rows, self._pattern, self._batch, self._queries, self._keys, self._holes
        )
        return f"{title}\n{picture}"

    def _four_axes(self, values: Values) -> Tensor:
        queries = 1 if self._is_uniform() else self._queries
        shape = self._batch, 1, queries, self._keys
        return self._dense(values, shape, 1, queries, may_pad=True)

    def _dense(
        self,
        values: Values,
        shape: tuple[int, ...],
        heads: int = 1,
        queries: int = 1,
        may_pad: bool = False,
    ) -> Tensor:
        for_kernel = self._for_kernel and not is_tracing()
        if for_kernel and self._device == CPU:
            sizes = self._batch, heads, queries, self._keys
            mask = dense_on_cpu(self._rows, sizes, self._pattern, values, shape, self._holes)
            if mask is not None:
                return mask
        rows = self._rows if for_kernel else self._checked_rows()
        spans = Spans(rows, self._batch, self._keys, self._device, for_kernel)
        padded = may_pad and self._pads_rows()
        return build_dense(spans, self._pattern, values, shape, heads, queries, padded, self._holes)

    def _pads_rows(self) -> bool:
        """Return True if the rows must be aligned in memory, or GPU attention would copy them."""
        return self._device.type == "cuda"

    def _is_uniform(self) -> bool:
        _, left, right, chunk, _, documents = self._pattern
        return left is None and right is None and chunk is None and documents is None

    def _queries_are_keys(self) -> bool:
        """Return True for self-attention. A mask of the padding alone may serve cross-attention."""
        if self._is_uniform():
            return False
        start = self._rows.q_start
        end = self._queries + (0 if isinstance(start, Tensor) else start)
        return not known(end > self._keys)

    def _float_dtype(self) -> torch.dtype:
        kind = self._device.type
        if kind in _AUTOCAST_DEVICES and torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
        return self._dtype if self._dtype in _BIAS_DTYPES else torch.get_default_dtype()

    def _options(self) -> str:
        _, left, right, chunk, left_chunks, documents = self._pattern
        options = {
            "documents": documents is not None,
            "causal": right == 0,
            f"window=({left}, {right})": left is not None or bool(right),
            f"chunk={chunk}": chunk is not None,
            f"left_chunks={left_chunks}": left_chunks is not None,
            "prefix": _is_set(self._rows.prefix_length),
        }
        return ", ".join(name for name, used in options.items() if used) or "padding only"

    def _with_positions(self, rows: Rows) -> Rows:
        """Return `rows` if the queries' positions among the keys are known."""
        if self._placed:
            return rows
        if not is_tracing() or known(self._queries != self._keys):
            raise ValueError(
                f"With {self._queries} queries and {self._keys} keys, the queries' positions are "
                "unknown. Pass q_start: the number of keys before the first query, as in a cache."
            )
        same = reference.as_int64(self._queries, self._device) == self._keys
        return reference.checked(rows, same, "q_size differs from the width, so pass q_start")

    def _checked_rows(self) -> Rows:
        """Return the rows for use outside a kernel. Those on a GPU have not been checked yet."""
        if self._for_kernel and self._device.type != "cpu":
            return reference.checked_rows(self._rows, self._keys, self._device)
        return self._rows


def _is_set(column: Column) -> bool:
    return isinstance(column, Tensor) or not known(column == 0)
