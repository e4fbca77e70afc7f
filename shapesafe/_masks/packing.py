"""Packs many short sequences into few full rows, and takes them out again."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy
import torch
from torch import Tensor, nn

from .._runtime.errors import ShapeError
from .._runtime.fills import as_number, fill_for
from .._runtime.symbolic import known
from .._runtime.tensors import require_storage
from .._runtime.torch_private.tracing import is_tracing
from .._runtime.trees import tensors_of
from .api import document_mask, length_mask
from .arguments import (
    Integers,
    Window,
    as_int,
    as_integers,
    as_tensor,
    padding_pattern,
    window_reach,
)
from .attention_mask import AttentionMask
from .binning import bin_sequences
from .model_inputs import Arguments, MaskSetting, library_model, setting_for
from .spans import CPU, as_keep, out_of_range, real_of, send

_IGNORED = -100  # By torch's losses.


class Packing:
    """Bins sequences of these lengths into rows of width `size`, with little padding left.

    It takes the longest first, and puts each into the fullest row with room. `pack` and `unpack`
    are differentiable, and raise for a `fill` that the dtype cannot hold.

    Binning reads the lengths on the host, so it waits for a GPU. Under `torch.compile` it is a
    graph break, unless the lengths and the size are constant ints. `mask`, `pack` and `unpack` can
    be traced. `pack` and `unpack` raise during CUDA graph capture.

    Args:
        lengths: One for each sequence.
        size: The width of a packed row. With `keep`, it defaults to the width of that.
        side: Where the padding is in the padded tensors that `pack` takes and `unpack` gives.
        keep: A tokenizer's 0/1 mask, in place of `lengths` and `side`. Its padding may lie
            between real tokens.
        causal: In `mask`, a query sees no later key.
        window: In `mask`, the greatest distance seen on each side, as `(left, right)`. It counts
            real tokens.

    Attributes:
        mask: The rows' `document_mask`, for attention that you write yourself. It is on the
            lengths' device, so with a list of lengths use `.mask.to(device)`.

    Raises:
        ShapeError: A sequence is longer than `size`.

    Examples:
        >>> packing = Packing([1, 3, 2], 3)
        >>> packed = packing.pack(torch.tensor([[1, 0, 0], [2, 3, 4], [5, 6, 0]]))
        >>> packed
        tensor([[2, 3, 4],
                [5, 6, 1]])
        >>> packing.unpack(packed, fill=-1)
        tensor([[ 1, -1, -1],
                [ 2,  3,  4],
                [ 5,  6, -1]])
    """

    mask: AttentionMask
    _real: Tensor | None = None  # From `keep`, on the host.
    _causal = False
    _width: int | None

    def __init__(
        self,
        lengths: Integers | None = None,
        size: int | None = None,
        *,
        side: str = "right",
        keep: Integers | None = None,
        causal: bool = False,
        window: Window | None = None,
    ) -> None:
        self._causal, self._window = window_reach(causal, window)[1] == 0, window
        if keep is not None:
            if lengths is not None or side != "right":
                raise ValueError("keep says which tokens are real: drop lengths and side.")
            real = real_of(as_keep(keep))
            lengths, size = real.sum(1), real.shape[1] if size is None else size
        if lengths is None or size is None:
            raise TypeError("Pass the lengths and the width of a row, or a 0/1 mask as keep=.")
        if not torch.compiler.is_dynamo_compiling():
            self._bin(lengths, size, side)
        elif _are_constant(lengths, size):
            # Only the compiler may import this module, whose decorator would import the compiler.
            from .compile_op import constant_bins

            tables = constant_bins(tuple(lengths), size)
            values, first_slots, doc_lengths = (torch.tensor(x, device="cpu") for x in tables)
            self._set_up(list(lengths), size, side, values, first_slots, doc_lengths)
        else:
            torch.compiler.disable(self._bin)(lengths, size, side)
        if keep is not None:
            self._real, self._width = real.to("cpu", copy=True), real.shape[1]

    @property
    def doc_lengths(self) -> Tensor:
        """Return the `(rows, documents)` lengths, padded with zeros, for `document_mask`."""
        return cast(Tensor, self.mask._rows.lengths).clone()

    def _bin(self, lengths: Integers, size: int, side: str) -> None:
        size = as_int(size, "size")
        listed, device = _read_lengths(lengths)
        if (longest := max(listed, default=0)) > size:
            raise ShapeError(
                f"lengths[{listed.index(longest)}] is {longest}, which no "
                f"row of width {size} can hold. Pass a larger size, or split that sequence."
            )
        values = numpy.array(listed, numpy.int64)
        doc_lengths, first_slots = map(torch.from_numpy, bin_sequences(values, size))
        doc_lengths = send(doc_lengths, device)
        self._set_up(listed, size, side, torch.from_numpy(values), first_slots, doc_lengths)

    def _set_up(
        self,
        listed: list[int],
        size: int,
        side: str,
        lengths: Tensor,
        first_slots: Tensor,
        doc_lengths: Tensor,
    ) -> None:
        self._pad_left = padding_pattern(side).pad_left
        self._side = side
        self._size = size
        self._length_list = listed
        self._longest = max([0, *listed])
        self._rows = doc_lengths.shape[0]
        self._lengths = lengths
        self._first_slots = first_slots
        self._width = None
        self.mask = document_mask(doc_lengths, size, causal=self._causal, window=self._window)

    def pack(self, padded_or_list: Tensor | Sequence[Any], fill: float = 0) -> Tensor:
        """Return `(rows, size, ...)`, from a padded batch or a list of unpadded sequences.

        Slots that hold no token get `fill`.
        """
        slot_count = self._rows * self._size
        if isinstance(padded_or_list, (list, tuple)):
            tokens = self._join(padded_or_list)
            slots, features = self._slots_of_tokens(tokens), tokens.shape[1:]
            width = self._longest if self._width is None else self._width
        else:
            tokens = as_tensor(padded_or_list, "The padded batch")
            if tokens.ndim < 2 or known(tokens.shape[0] != len(self._length_list)):
                raise ShapeError(
                    f"This packing is for {len(self._length_list)} sequences, but the padded batch "
                    f"has shape {tuple(tokens.shape)}. Pass (batch, width, ...), batch first."
                )
            width, features = tokens.shape[1], tokens.shape[2:]
            slots, padding = self._slots_of_padded(width, tokens.device)
            # Padding goes to a spare slot, so that no shape depends on the lengths' values.
            slots = slots.masked_fill(padding, slot_count)
        dtype = tokens.dtype
        fill = _checked_fill(fill, dtype)
        tokens, fill = _indexable(tokens, fill)
        packed = tokens.new_full((slot_count + 1, *features), fill).index_put_((slots,), tokens)
        self._width = width
        return packed[:slot_count].view(self._rows, self._size, *features).to(dtype)

    def pack_labels(self, labels: Tensor | Sequence[Any]) -> Tensor:
        """Pack labels as `pack` does, with -100 in the slots that hold no token.

        A causal packing also gives -100 to each sequence's first label. The model shifts its
        labels, and would predict that one from the sequence before.

        Examples:
            >>> Packing([2, 3], 6, causal=True).pack_labels([[1, 2], [3, 4, 5]])
            tensor([[-100,    4,    5, -100,    2, -100]])
        """
        return self._labels(labels, self._causal)

    def inputs(self, model: nn.Module, /, **padded: Any) -> dict[str, Any]:
        """Return the arguments that run a model of transformers on the packed rows.

        Each `(batch, width, ...)` argument is packed, and the mask and the positions are added.
        The first call for a model finds its offset of positions, `causal` and its window, by
        comparing packed sequences with sequences run alone, on a copy. It compares again when a
        sequence is first longer than the window. It waits for a GPU.

        `unpack` takes the outputs that have a value for each token. A further pooled output, such
        as BERT's `pooler_output`, has one value for each packed row.

        Args:
            model: It does not change.
            **padded: The padded batch, as the model would take it.

        Raises:
            ValueError: No mask gives each sequence its own result, as for LFM2, or for Gemma 2 and
                ModernBERT past their windows. Or the first output is pooled, as a classifier's is.
                Or a label on the padding is not -100.
            ShapeError: An argument does not fit this packing.
        """
        model = library_model(model)
        tokens, others = self._split_arguments(padded)
        padding = self._slots_of_padded(next(iter(tokens.values())).shape[1], CPU)[1]
        mask = padded.get("attention_mask")
        if mask is not None and not torch.equal(real_of(as_keep(mask)).cpu(), ~padding):
            raise ShapeError(
                "attention_mask marks other tokens than this packing holds. Make the packing from "
                'this batch: Packing(keep=batch["attention_mask"]).'
            )
        if not self._longest:
            raise ShapeError("The batch has no real token, so there is nothing to pack.")
        if "labels" in tokens and (tokens["labels"][padding] != _IGNORED).any():
            raise ValueError(
                "Some labels on the padding are not -100. The padded batch's loss counts them, but "
                "packed rows have no padding, so the loss would change.\nIgnore them first: "
                "labels = labels.masked_fill(attention_mask == 0, -100). To train on a final token "
                "that equals the pad token, set its attention_mask to 1."
            )
        dtype = next(x.dtype for x in model.parameters() if x.is_floating_point())
        pack = functools.partial(_pack_probe, dtype)
        setting = setting_for(model, tokens, ~padding, others, self._longest, pack)
        return others | self._arguments(tokens, setting, dtype)

    def _split_arguments(self, padded: dict[str, Any]) -> tuple[Arguments, Arguments]:
        """Return the arguments that have a value for each token, and those that have no tensor."""
        given = {k: x for k, x in padded.items() if k != "attention_mask" and x is not None}
        tokens = {name: x for name, x in given.items() if tensors_of(x)}
        first = next((x for x in tokens.values() if isinstance(x, Tensor) and x.ndim > 1), None)
        if first is None or all("label" in name or name == "position_ids" for name in tokens):
            raise TypeError("Pass the padded batch as tensors: packing.inputs(model, **batch).")
        sizes = len(self._length_list), first.shape[1]
        for name, x in tokens.items():
            if not isinstance(x, Tensor) or x.shape[:2] != sizes:
                has = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else "tensors inside"
                raise ShapeError(
                    f"{name} has {has}, but only arguments with a value for each token can be "
                    f"packed: {sizes} and any further axes. A label for each sequence needs a "
                    "pooled output, which packed rows do not give."
                )
        return tokens, {name: x for name, x in given.items() if name not in tokens}

    def _arguments(self, tokens: Arguments, setting: MaskSetting, dtype: torch.dtype) -> Arguments:
        packed = {
            name: self._labels(x, setting.shifts_labels and name == "labels")
            if "label" in name
            else self.pack(x)
            for name, x in tokens.items()
        }
        like = next(iter(packed.values()))
        mask = document_mask(
            self.doc_lengths, like=like, causal=setting.causal, window=setting.window
        )
        is_autocast = torch.is_autocast_enabled(like.device.type)
        return {
            "attention_mask": mask.additive(None if is_autocast else dtype),
            "position_ids": mask.position_ids(setting.offset),
            **packed,
        }

    def _labels(self, labels: Tensor | Sequence[Any], are_shifted: bool) -> Tensor:
        packed = self.pack(labels, fill=_IGNORED)
        if not are_shifted:
            return packed
        is_first = send(self.mask.position_ids(), packed.device) == 0
        return packed.masked_fill(
            is_first.view(*is_first.shape, *[1] * (packed.ndim - 2)), _IGNORED
        )

    def unpack(self, packed: Tensor, size: int | None = None, fill: float = 0) -> Tensor:
        """Return `(batch, size, ...)` in the original order, with `fill` as the padding.

        `size` defaults to the width that `pack` was last given; after lists alone, the longest.
        """
        if not isinstance(packed, Tensor):
            raise TypeError(f"unpack takes a tensor, not {type(packed).__name__}.")
        shape = require_storage(packed).shape
        if len(shape) < 2 or known(shape[0] != self._rows) or known(shape[1] != self._size):
            raise ShapeError(
                f"This packing has {self._rows} rows of {self._size}, but unpack got shape "
                f"{tuple(shape)}. Pass (rows, size, ...), made by this packing's pack."
            )
        fill = _checked_fill(fill, packed.dtype)
        if size is None:
            size = self._width
            # A tracer leaves its symbolic width behind, which means nothing outside its graph.
            if size is None or not (isinstance(size, int) or is_tracing()):
                raise ValueError("unpack needs size, the padded width, since pack has not set one.")
        slots, padding = self._slots_of_padded(as_int(size, "size"), packed.device)
        tokens, fill = _indexable(packed.flatten(0, 1), fill)
        if not self._rows:
            return tokens.new_full((*slots.shape, *shape[2:]), fill).to(packed.dtype)
        padded = tokens[slots.masked_fill(padding, 0)]
        padded.masked_fill_(padding.view(*slots.shape, *[1] * (len(shape) - 2)), fill)
        return padded.to(packed.dtype)

    def __repr__(self) -> str:
        full = sum(self._length_list) / max(self._rows * self._size, 1)
        count = len(self._length_list)
        return f"Packing({count} sequences in {self._rows} rows of {self._size}, {full:.0%} full)"

    def _slots_of_padded(self, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the slot of each position of a padded batch, and which positions are padding."""
        if self._real is not None:
            if known(width != self._real.shape[1]):
                raise ShapeError(
                    f"The padded width is {width}, but keep has {self._real.shape[1]} columns. "
                    "Make the packing from this batch's own mask."
                )
            real, first = send(self._real, device), send(self._first_slots, device)
            return first[:, None] + real.cumsum(1) - 1, ~real
        if known(width < self._longest):
            raise ShapeError(
                f"The padded width is {width}, but the longest sequence has {self._longest} "
                "tokens. Make the packing from this batch's own lengths, or use a larger width."
            )
        lengths, first = send(self._lengths, device), send(self._first_slots, device)
        if self._pad_left:
            first = first - (width - lengths)
        padding = length_mask(lengths, width, side=self._side, invert=True)
        return first[:, None] + torch.arange(width, device=device), padding

    def _slots_of_tokens(self, tokens: Tensor) -> Tensor:
        """Return the slot of each token of the sequences laid end to end."""
        lengths, first = send(self._lengths, tokens.device), send(self._first_slots, tokens.device)
        shift, count = first - (lengths.cumsum(0) - lengths), tokens.shape[0]
        shifts = shift.repeat_interleave(lengths, output_size=count)
        return shifts + torch.arange(count, device=tokens.device)

    def _join(self, sequences: Sequence[Any]) -> Tensor:
        if len(sequences) != len(self._length_list):
            raise ShapeError(
                f"This packing is for {len(self._length_list)} sequences, not {len(sequences)}."
            )
        tensors = [as_tensor(x, "Each sequence") for x in sequences]
        for i, (x, length) in enumerate(zip(tensors, self._length_list, strict=True)):
            if x.ndim == 0 or known(x.shape[0] != length):
                raise ShapeError(
                    f"Sequence {i} has shape {tuple(x.shape)}, but its given length is {length}. "
                    "A list holds unpadded sequences, time first. Pass a padded batch as a tensor."
                )
        # An empty list has no dtype or features of its own to match the others'.
        real = [x for x, length in zip(tensors, self._length_list, strict=True) if length]
        for x in real[1:]:
            if x.ndim != real[0].ndim or any(
                known(a != b) for a, b in zip(x.shape[1:], real[0].shape[1:], strict=True)
            ):
                raise ShapeError(
                    f"Sequences have shapes {tuple(real[0].shape)} and {tuple(x.shape)}, but may "
                    "differ only in their first axis, which is time."
                )
        return torch.cat(real or tensors[:1] or [torch.zeros(0)])


def _pack_probe(
    dtype: torch.dtype, sequences: list[Arguments], setting: MaskSetting
) -> tuple[Arguments, Callable[[Tensor], Tensor]]:
    lengths = [len(next(iter(x.values()))) for x in sequences]
    packing = Packing(lengths, sum(lengths) + 1)
    tokens = {name: [x[name] for x in sequences] for name in sequences[0]}
    with torch.autocast(next(iter(sequences[0].values())).device.type, enabled=False):
        return packing._arguments(tokens, setting, dtype), packing.unpack


def _are_constant(lengths: Any, size: Any) -> bool:
    """Return True if the lengths are valid, and the same in every run of the compiled graph.

    Ints that change between calls become symbolic, so new batches do not each get a graph.
    """
    if not isinstance(lengths, (list, tuple)):
        return False
    for n in (size, *lengths):
        # A symbolic int passes for an int here, but its parity is unknown.
        if type(n) is not int or not (known(n % 2 == 0) or known(n % 2 == 1)):
            return False
    return len(lengths) > 0 and min(lengths) >= 0 and 0 < max(lengths) <= size


def _read_lengths(lengths: Integers) -> tuple[list[int], torch.device]:
    tensor = as_integers(lengths, "lengths")
    if is_tracing() and not isinstance(lengths, Tensor):
        values = numpy.asarray(lengths).tolist()
    elif tensor.is_meta or (is_tracing() and _is_recording()):
        raise TypeError(
            "Packing needs the lengths' values, which a meta or a traced tensor does not give. "
            "Make it outside the traced code: its mask, pack and unpack can all be traced."
        )
    else:
        values = tensor.tolist()
    if min(values, default=0) < 0:
        raise out_of_range(f"lengths[{values.index(min(values))}]", min(values), 0)
    return values, tensor.device


def _is_recording() -> bool:
    """Return True if a graph is being made, which would keep one batch's bins for every batch."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return torch.jit.is_tracing() or get_proxy_mode() is not None


def _indexable(tokens: Tensor, fill: float) -> tuple[Tensor, float]:
    """Return the tokens and the fill in a dtype that torch can index and fill, with no loss."""
    if tokens.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return tokens.long(), (int(fill) + 2**63) % 2**64 - 2**63
    if tokens.dtype.is_floating_point and tokens.dtype.itemsize == 1:
        return tokens.bfloat16(), fill
    return tokens, fill


def _checked_fill(fill: Any, dtype: torch.dtype) -> Any:
    fill = fill if (number := as_number(fill)) is None else number
    if not isinstance(fill, (int, float, complex)) and not hasattr(fill, "__float__"):
        raise TypeError(f"fill must be a number, not {fill!r}.")
    if dtype.is_complex:
        return fill
    if isinstance(fill, complex):
        raise ValueError(f"{dtype} cannot hold fill={fill}. Pass a real number.")
    if fill != 0:  # The default must serve float8_e8m0fnu too, which has no zero.
        fill_for(dtype, fill)
    return fill
