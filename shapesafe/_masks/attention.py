"""A mask's description, and its form for each consumer."""

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from .._runtime.eligibility import is_tracing
from .._runtime.symbolic import known
from .._runtime.torch_private import version_of
from .arguments import as_int
from .blocks import block_mask
from .dense import build_dense
from .kernels import reference
from .picture import draw
from .placement import admit
from .plan import PAD_RIGHT, UNLIMITED, ListedRows, Pattern, Rows, with_tensors

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_BIAS_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class AttentionMask:
    """Which keys each query sees. `attention_mask` and `document_mask` make one.

    Name the consumer, and the method gives its shape and polarity. Only keys are masked.

    >>> attention_mask([4, 2], 4, causal=True)
    AttentionMask(batch=2, queries=4, keys=4, causal, device=cpu)
    #...  #...
    ##..  ##..
    ###.  ##..
    ####  ##..
    """

    __module__ = "shapesafe"

    _aligned = False  # Whether the rows of a 4-D mask are padded, as GPU attention wants them.
    _versions: tuple[tuple[int, int], ...] = ()  # Of the columns that are held uncopied.

    def __init__(
        self,
        rows: Rows,
        pattern: Pattern,
        batch: int,
        q_size: int | None,
        keys: int,
        device: torch.device,
        like: Tensor | None,
        plain: bool,
        placed: bool,
        listed: ListedRows | None,
    ) -> None:
        self._rows = rows
        self._listed = listed
        if listed is None:
            self._guard_rows(plain)
            self._aligned = device.type == "cuda"
        self._pattern = pattern
        self._batch = batch
        self._q_size = q_size
        self._queries = keys if q_size is None else q_size
        self._keys = keys
        self._device = device
        self._dtype = None if like is None else like.dtype
        self._plain = plain
        self._placed = placed  # Whether the queries' positions among the keys are known.

    def sdpa(self) -> Tensor:
        """For `scaled_dot_product_attention`: bool, True attends.

        `(batch, 1, queries, keys)`, or `(batch, 1, 1, keys)` when all queries see the same keys.
        """
        return self._four_axes(torch.bool, True, False, False)

    def additive(self, dtype: torch.dtype | None = None) -> Tensor:
        """To add to attention scores, and for transformers: 0 or `finfo(dtype).min`.

        Shaped as `sdpa()`. `dtype` defaults to autocast's, else `like`'s, else torch's default.
        """
        if dtype is None:
            dtype = self._float_dtype()
        elif dtype not in _BIAS_DTYPES:
            raise TypeError(
                f"An additive mask is float16, bfloat16, float32 or float64, not {dtype!r}. "
                "For a bool mask, call .sdpa()."
            )
        return self._four_axes(dtype, 0, torch.finfo(dtype).min, True)

    def mha(self, num_heads: int) -> Tensor:
        """For `nn.MultiheadAttention`'s `attn_mask`: bool, True ignores.

        `(batch * num_heads, queries, keys)`, with each sequence's heads together.
        """
        heads = as_int(num_heads, "num_heads", least=1)
        shape = self._batch * heads, self._queries, self._keys
        return self._ignored(shape, heads, self._queries)

    def key_padding(self) -> Tensor:
        """For torch's `key_padding_mask` arguments: bool, True ignores, `(batch, keys)`."""
        if not (self._is_uniform() or known(self._q_size == 1)):
            raise ValueError(
                "key_padding() gives every query the same keys, so it would drop this mask's "
                f"pattern ({self._options()}). Pass .mha(num_heads) as the attention mask instead."
            )
        return self._ignored((self._batch, self._keys), 1, 1)

    def flex(self) -> "BlockMask":
        """For `flex_attention`'s `block_mask`. The dense mask is never made."""
        rows = self._checked_rows()
        shape = self._batch, self._queries
        lo, hi = reference.intervals(rows, self._pattern, shape[1], self._keys, self._device)
        return block_mask(lo.expand(shape), hi.expand(shape), self._keys)

    def varlen(self) -> tuple[Tensor, int]:
        """For variable-length kernels: `(cu_seqlens, max_len)`.

        The int32 offsets index the real tokens with the padding removed, and `max_len` is the
        width. Pass `causal` and `window` to the kernel itself.
        """
        if self._pattern.chunk is not None or self._is_set(3):
            raise ValueError(
                "varlen() kernels know only causal and window, so they would drop this mask's "
                f"pattern ({self._options()}). Use .flex() or .sdpa()."
            )
        if self._is_set(2) or not (self._q_size is None or known(self._q_size == self._keys)):
            raise ValueError(
                "varlen() gives one set of offsets for queries and keys, so it would drop q_size "
                "and q_start. Call it on one mask for each, or use .flex() or .sdpa()."
            )
        lengths = reference.as_int64(self._checked_rows()[0], self._device).expand(self._batch, -1)
        offsets = torch.cat([lengths.new_zeros(1), lengths.flatten().cumsum(0)])
        if not known(self._batch * self._keys < 2**31):
            reference.assert_all(offsets[-1] < 2**31, "too many tokens for int32 offsets")
        return offsets.int(), self._keys

    def position_ids(self, offset: int = 0) -> Tensor:
        """int64 `(batch, queries)`, from `offset` at each sequence's or document's first token.

        Padding gets `offset`.
        """
        offset = as_int(offset, "offset", least=None)
        if known(offset > UNLIMITED) and known(offset + self._keys > 2**63):
            raise ValueError(f"offset is {offset}, so the positions would not fit in int64.")
        self._require_positions()
        rows = self._checked_rows()
        position = reference.positions(rows, self._queries, self._device)
        first, end = reference.real_spans(rows, self._pattern, position, self._keys)
        ids = (position - first).masked_fill((position < first) | (position >= end), 0) + offset
        return ids.expand(self._batch, self._queries).contiguous()

    def to(self, device: torch.device | str | int) -> "AttentionMask":
        """The same mask on another device."""
        if device is None or isinstance(device, (torch.dtype, Tensor)):
            raise TypeError("to() takes a device, as x.device. Pass a dtype to .additive().")
        there = torch.empty(0, device=device)
        rows, device, plain = admit(self._rows_as_made(), self._keys, there)
        sizes = self._batch, self._q_size, self._keys
        moved = AttentionMask(rows, self._pattern, *sizes, device, None, plain, self._placed, None)
        moved._dtype = self._dtype
        return moved

    def __repr__(self) -> str:
        sizes = f"batch={self._batch}, queries={self._queries}, keys={self._keys}"
        title = f"AttentionMask({sizes}, {self._options()}, device={self._device})"
        if not self._plain or is_tracing() or 0 in (self._batch, self._queries, self._keys):
            return title
        rows = self._rows_as_made()
        return f"{title}\n{draw(rows, self._pattern, self._batch, self._queries, self._keys)}"

    def __getstate__(self) -> dict:
        """A copy has tensors of its own, whose versions start again."""
        rows = tuple(x.clone() if isinstance(x, Tensor) else x for x in self._rows_as_made())
        return {**self.__dict__, "_rows": rows, "_versions": ()}

    def _four_axes(self, dtype: torch.dtype, inside: float, outside: float, rescue: bool) -> Tensor:
        batch, pattern = self._batch, self._pattern
        queries = 1 if pattern is PAD_RIGHT or self._is_uniform() else self._queries
        shape = batch, 1, queries, self._keys
        request = shape, batch, 1, queries, pattern, dtype, inside, outside, rescue
        if not is_tracing() and self._listed:
            return build_dense(request, self._listed, self._device, True, self._aligned)
        return self._build(request, self._aligned)

    def _ignored(self, shape: tuple[int, ...], heads: int, queries: int) -> Tensor:
        request = shape, self._batch, heads, queries, self._pattern, torch.bool, False, True, True
        if not is_tracing() and self._listed:
            return build_dense(request, self._listed, self._device, True)
        return self._build(request, False)

    def _build(self, request: tuple, aligned: bool) -> Tensor:
        plain = self._plain and not is_tracing()
        rows = self._rows_as_made() if plain else self._checked_rows()
        return build_dense(request, rows, self._device, plain, aligned)

    def _is_uniform(self) -> bool:
        _, left, right, chunk, _, documents = self._pattern
        return left is None and right is None and chunk is None and documents is None

    def _is_set(self, column: int) -> bool:
        value = self._rows[column]
        return isinstance(value, Tensor) or not known(value == 0)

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
            "prefix": self._is_set(3),
        }
        return ", ".join(name for name, used in options.items() if used) or "padding only"

    def _require_positions(self) -> None:
        if self._placed:
            return
        if not is_tracing() or known(self._queries != self._keys):
            raise ValueError(
                f"With {self._queries} queries and {self._keys} keys, the queries' positions are "
                "unknown. Pass q_start: the number of keys before the first query, as in a cache."
            )
        same = reference.as_int64(self._queries, self._device) == self._keys
        reference.assert_all(same, "q_size differs from the width, so pass q_start")

    def _checked_rows(self) -> Rows:
        """Only plain rows on a GPU are still unchecked, having been left to the kernel."""
        rows = self._rows_as_made()
        if self._plain and self._device.type != "cpu":
            reference.assert_rows_fit(rows, self._keys, self._device)
        return rows

    def _guard_rows(self, plain: bool) -> None:
        """The caller may go on to change the lengths in place, as a generation loop does.

        On a GPU a copy would be a second launch, so there the change is noticed instead.
        """
        kept = list(self._rows)
        for i, x in enumerate(kept):
            if isinstance(x, Tensor):
                if x.is_cpu or not plain or x.is_inference():
                    kept[i] = x.clone()
                else:
                    self._versions += ((i, version_of(x)),)
        self._rows = kept[0], kept[1], kept[2], kept[3]

    def _rows_as_made(self) -> Rows:
        """The only way to the rows' values, which the caller's tensors may no longer hold."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self._rows  # The listed values would be fixed in the graph.
        if self._listed and (
            is_tracing() or cast(Tensor, self._rows[0]).tolist() != self._listed[0]
        ):
            return with_tensors(self._listed)
        for column, version in self._versions:
            if version_of(cast(Tensor, self._rows[column])) != version:
                raise RuntimeError(
                    "The lengths or starts of this mask were changed in place after it was made. "
                    "Make a new mask, or give this one a clone."
                )
        return self._rows
