"""Tells feature maps, which `patch` may crop or pad, from tensors that it must leave alone.

A *table* is a parameter or a buffer of the model, or a view, copy or sum of such tensors. *Scores*
are attention's products of queries and keys. In these and in masks, a wrong size is a real bug.
A graph cannot read a mask's values, so there a mask is followed as a table is.
"""

from collections.abc import Sequence
from itertools import chain
from operator import methodcaller
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ..._runtime.symbolic import known
from ..._runtime.tensors import is_capturing, kernel_can_take
from ..._runtime.torch_private.modules import tables_of
from ..._runtime.torch_private.tensor_objects import memory_of
from ..._runtime.trees import Args, Kwargs

if TYPE_CHECKING:
    from ..._runtime.torch_private.dynamo import TracedTensor

# Torch's functions and methods, by name. What these make of a table is still a table, unless a
# feature map goes in too.
_REARRANGING = {
    "__get__",  # Any property, such as `.data` and `.mT`.
    *("chunk", "split", "split_with_sizes", "tensor_split", "hsplit", "vsplit", "dsplit", "unbind"),
    *("__getitem__", "getitem", "narrow", "select", "index_select", "gather", "as_strided"),
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "adjoint", "movedim", "moveaxis", "swapaxes", "swapdims"),
    *("expand", "expand_as", "broadcast_to", "repeat", "tile", "repeat_interleave"),
    *("flip", "roll", "rot90", "unfold", "diagonal", "tril", "triu", "neg", "__neg__"),
    *("contiguous", "clone", "detach", "to", "type", "type_as", "cpu", "cuda"),
    *("float", "double", "half", "bfloat16", "dropout", "interpolate"),
}
_COMBINING = {
    *("mul", "__mul__", "__rmul__", "div", "truediv", "__truediv__"),
    *("add", "__add__", "__radd__", "sub", "__sub__", "__rsub__", "embedding"),
    *("cat", "concat", "concatenate", "stack"),
}
_WRITING = {"add_", "__iadd__", "iadd", "mul_", "__imul__", "imul", "copy_", "__setitem__"}
_PRODUCTS = {"matmul", "__matmul__", "bmm", "baddbmm", "einsum"}
# These make a mask, if they are given a masking value.
_FILLING = {
    *("full", "full_like", "new_full", "fill", "fill_", "masked_fill", "masked_fill_", "where"),
    *("mul", "__mul__", "__rmul__", "mul_", "__imul__", "imul", "__setitem__", "setitem"),
}
FOLLOWED = _REARRANGING | _COMBINING | _WRITING | _PRODUCTS | _FILLING

_MARK = "_shapesafe_table"  # The attribute in which a tensor keeps its kind.
_COMPILER_CAN_MARK = torch.__version__ >= "2.11"
# Models mask with -1e4, -1e9, the least float or minus infinity.
_MASKED = -1e4


class TableTracker:
    """Follows the tables and the scores through one call of a patched model."""

    def __init__(self, model: nn.Module, arguments: Sequence[object]) -> None:
        self.model = model
        self._held: set[int] | None = None  # The ids of the model's parameters and buffers.
        # The ids of the call's arguments and unmarked results. Most calls ask about no other
        # tensor, and so never walk the model.
        self.features: set[int] = set() if is_dynamo_compiling() else set(map(id, arguments))

    def kind_of(self, x: object) -> str | None:
        """Return "table", "scores", or None for a feature map."""
        if is_dynamo_compiling():
            from ..._runtime.torch_private.dynamo import at_compile_time

            is_tensor = isinstance(x, Tensor)
            return at_compile_time(_kind_of_memory, x, self.model) if is_tensor else None  # type: ignore[arg-type]
        if (kind := getattr(x, _MARK, None)) or (id(x) in self.features and type(x) is Tensor):
            return kind
        if self._held is None:
            self._held = set(map(id, _held_tensors(self.model)))
        return "table" if id(x) in self._held else None

    def follow(self, name: str, args: Args, kwargs: Kwargs, result: object) -> None:
        """Mark the result of a call of one of `FOLLOWED`, if it is a table or scores."""
        is_eager = not is_compiling()
        if is_eager and name not in _PRODUCTS and self._has_feature(name, args):
            self.features.update(map(id, result) if type(result) is tuple else (id(result),))
            return
        args = args or tuple(kwargs.values())
        if name in _FILLING and not is_eager and _has_masking_value((*args, *kwargs.values())):
            _mark(result if isinstance(result, Tensor) else args[0], "table")
        elif name in _WRITING:
            if self._common_kind(args) is None and self.kind_of(args[0]) == "table":
                _mark(args[0], None)  # A feature map was written into a table's copy.
        elif isinstance(result, Tensor):
            if len(args) == 0 or result is args[0]:
                return
            if kind := self._kind_of_result(name, args, result):
                _mark(result, kind)
            elif name != "__get__" and not is_dynamo_compiling():  # `_base` is no new tensor.
                self.features.add(id(result))
        # The compiler cannot mark a piece of a tuple, but knows each piece by its memory.
        elif type(result) is tuple and not is_dynamo_compiling():
            for piece in result:
                self.follow(name, args, kwargs, piece)

    def _has_feature(self, name: str, args: Args) -> bool:
        """Return True if a known feature map decides the result, as it does in most calls."""
        if name not in _COMBINING:
            args = args[:1]
        elif args and type(args[0]) in (list, tuple):
            args = args[0]
        for x in args:
            if id(x) in self.features and type(x) is Tensor and x.dim() and not hasattr(x, _MARK):
                return True
        return False

    def _kind_of_result(self, name: str, args: Args, result: Tensor) -> str | None:
        if name == "einsum":
            is_scores = _pairs_positions(args[0]) and not any(self.kind_of(x) for x in args[1:])
            return "scores" if is_scores else None
        if name in _PRODUCTS:
            return "scores" if _are_queries_and_keys(args[-2:]) else None
        if name in _COMBINING:
            return self._common_kind(args[0] if isinstance(args[0], (list, tuple)) else args)
        kind = self.kind_of(args[0]) if name in _REARRANGING else None
        # Some attention gives its values by a transposed product too, and then reshapes them.
        return None if kind == "scores" and not _ends_as(result, args[0].shape) else kind

    def _common_kind(self, operands: Sequence[object]) -> str | None:
        """Return the first tensor's kind, or None if any operand is a feature map."""
        first = None
        for x in operands:
            if isinstance(x, Tensor) and x.dim():
                if (kind := self.kind_of(x)) is None:
                    return None
                first = first or kind
        return first


def _held_tensors(model: nn.Module) -> list[Tensor | None]:
    """Return all parameters and buffers. `modules()` would be slow, since it makes names."""
    held: list[Tensor | None] = []
    seen, level, values = {id(None)}, [model], methodcaller("values")
    while level:
        seen.update(map(id, level))
        parameters, buffers, children = zip(*map(tables_of, level), strict=True)
        held += chain.from_iterable(map(values, filter(None, parameters + buffers)))
        below = chain.from_iterable(map(values, filter(None, children)))
        level = [module for module in below if id(module) not in seen]
    return held


def holds_any(model: nn.Module, tensors: Sequence[Tensor]) -> bool:
    """Return True if a tensor lies in the memory of a parameter or a buffer.

    This is slow, but also finds a buffer that this call made or was passed.
    """
    memories = set(map(memory_of, tensors)) - {None}
    return not memories.isdisjoint(map(memory_of, _held_tensors(model)))


def _mark(x: Tensor, kind: str | None) -> None:
    if is_dynamo_compiling():
        from ..._runtime.torch_private.dynamo import at_compile_time

        at_compile_time(_mark_memory, x, kind)
    if _COMPILER_CAN_MARK or not is_dynamo_compiling():
        setattr(x, _MARK, kind)


def _mark_memory(x: "TracedTensor", kind: str | None) -> None:
    x.notes.update(kind=kind, shape=x.fake.shape)


def _kind_of_memory(x: "TracedTensor", model: nn.Module) -> str | None:
    """Return the kind of a tensor that is being compiled, which all of its views have too."""
    if not x.notes:
        kind = None
        if (real := x.real()) is not None:
            is_table = holds_any(model, [real]) or (type(real) is Tensor and _holds_mask([real]))
            kind = "table" if is_table else getattr(real, _MARK, None)  # From before a graph break.
        _mark_memory(x, kind)
    kind = x.notes["kind"]
    return None if kind == "scores" and not _ends_as(x.fake, x.notes["shape"]) else kind


def _has_masking_value(operands: Sequence[object]) -> bool:
    return any(isinstance(x, (int, float)) and known(x <= _MASKED) for x in operands)


def _are_queries_and_keys(operands: Sequence[Tensor]) -> bool:
    """Return True if a product's second operand is a transposed view, as attention's keys are."""
    if len(operands) < 2 or any(not is_dense(x) or x.dim() < 3 for x in operands):
        return False
    return known(operands[0].stride(-1) == 1) and known(operands[1].stride(-2) == 1)


def _pairs_positions(equation: object) -> bool:
    """Return True for an einsum like "bhqd,bhkd->bhqk", which makes attention scores."""
    if not isinstance(equation, str) or equation.count(",") != 1 or "->" not in equation:
        return False
    queries, keys, scores = equation.replace(" ", "").replace("->", ",").split(",")
    if len(scores) < 3 or scores[0] not in queries or scores[0] not in keys:
        return False
    is_summed = queries[-1] == keys[-1] and keys[-1] not in scores
    return is_summed and scores[-2] not in keys and scores[-1] not in queries


def _ends_as(x: Tensor, shape: torch.Size) -> bool:
    """Return True if the last two sizes of `x` are those of `shape`."""
    return x.dim() > 1 and known(x.shape[-1] == shape[-1]) and known(x.shape[-2] == shape[-2])


def is_dense(x: object) -> bool:
    """Return True for a tensor that is neither sparse nor nested."""
    return isinstance(x, Tensor) and not x.is_nested and x.layout == torch.strided


def may_be_masks(tensors: Sequence[Tensor]) -> bool | None:
    """Return True if a tensor holds an attention mask's values, or None if values cannot tell."""
    if not kernel_can_take(*tensors) or is_capturing(tensors[0].device):
        return None
    return _holds_mask(tensors)


def _holds_mask(tensors: Sequence[Tensor]) -> bool | None:
    ranges = [
        torch.stack(x.detach().aminmax()).tolist()
        for x in tensors
        if x.is_floating_point() and x.itemsize > 1 and x.numel() and not x.is_meta
    ]
    if any(
        least <= _MASKED and (most == 0 or least < 6 * _MASKED < most) for least, most in ranges
    ):
        return True
    return None if any(least == most for least, most in ranges) else False
