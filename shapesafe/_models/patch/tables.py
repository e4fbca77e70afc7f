"""Tells feature maps, which `patch` may crop or pad, from tensors that it must leave alone.

Those are the model's parameters and buffers, such as a position table, and attention's masks and
scores. A wrong size there is no matter of rounding.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ..._runtime.symbolic import known
from ..._runtime.tensors import is_capturing, kernel_can_take
from ..._runtime.torch_private.modules import tables_of

# Torch's functions and methods, by name. What these make of a table is still a table, unless a
# feature map goes in too.
_SPLITTING = ("chunk", "split", "unbind")
_RESHAPING = {
    *("__getitem__", "getitem", "narrow", "view", "reshape", "unflatten", "unsqueeze", "permute"),
    *("transpose", "movedim", "expand", "expand_as", "repeat", "tile", "repeat_interleave"),
    *("contiguous", "clone", "detach", "to", "type", "type_as", "cpu", "cuda"),
    *("float", "double", "half", "bfloat16", "flatten", "squeeze", "view_as", "reshape_as"),
    *("t", "swapaxes", "swapdims", "moveaxis", "broadcast_to", "flip", "roll", "index_select"),
    *("dropout", "interpolate", *_SPLITTING),
    "__get__",  # Such as `.data` and `.mT`. The compiler does not report these.
}
_COMBINING = {
    *("mul", "__mul__", "__rmul__", "div", "truediv", "__truediv__"),
    *("add", "__add__", "__radd__", "sub", "__sub__", "__rsub__", "embedding"),
    *("cat", "concat", "concatenate", "stack"),
}
_WRITING = {"add_", "__iadd__", "iadd", "mul_", "__imul__", "imul", "copy_", "__setitem__"}
_PRODUCTS = {"matmul", "__matmul__", "bmm", "baddbmm", "einsum"}
FOLLOWED = _RESHAPING | _COMBINING | _WRITING | _PRODUCTS

_MARK = "_shapesafe_table"
_COMPILER_CAN_MARK = torch.__version__ >= "2.11"
# Models mask with -1e4, -1e9, the least float or minus infinity.
_MASKED = -1e4


class Tables:
    """The tensors of one call of a patched model that are no feature maps."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # The compiler cannot use ids, nor always keep what a later call adds.
        self._buffers = list(model.buffers()) if is_compiling() else None
        self._ids: set[int] | None = None

    def kind_of(self, x: Any) -> str | None:
        """Return "table", "scores", or None for a feature map."""
        return getattr(x, _MARK, None) or ("table" if self._holds(x) else None)

    def follow(self, name: str, args: Sequence[Any], result: Any) -> None:
        """Mark the result of one of `FOLLOWED`, if it is no feature map either."""
        if len(args) == 0 or (name == "__get__" and not isinstance(result, Tensor)):
            return
        if name in _WRITING:
            if getattr(args[0], _MARK, None) == "table" and self._kind_of_all(args) is None:
                _mark(args[0], None)  # A feature map was written into a table's copy.
            return
        # The compiler cannot mark a tensor that came in a tuple.
        if name in _SPLITTING and isinstance(result, tuple) and not is_dynamo_compiling():
            for piece in result:
                self.follow(name, args, piece)
        if not isinstance(result, Tensor) or result is args[0]:
            return
        if name == "einsum":
            is_of_features = all(self.kind_of(x) is None for x in args[1:])
            kind = "scores" if is_of_features and _pairs_positions(args[0]) else None
        elif name in _PRODUCTS:
            kind = "scores" if _are_queries_and_keys(args[-2:]) else None
        elif name in _COMBINING:
            kind = self._kind_of_all(args[0] if isinstance(args[0], (list, tuple)) else args)
        else:
            kind = self.kind_of(args[0])
        if kind == "scores" and name in _RESHAPING and not _ends_alike(args[0], result):
            kind = None  # Some attention gives its values by a transposed product too.
        if kind is not None:
            _mark(result, kind)

    def _kind_of_all(self, operands: Sequence[Any]) -> str | None:
        """Return the first tensor's kind, or None if any of them is a feature map."""
        first = None
        for x in operands:
            if isinstance(x, Tensor) and x.dim():
                if (kind := self.kind_of(x)) is None:
                    return None
                first = first or kind
        return first

    def _holds(self, x: Any) -> bool:
        if is_compiling():
            buffers = self._model.buffers() if self._buffers is None else self._buffers
            held = self._model.parameters() if isinstance(x, nn.Parameter) else buffers
            return any(x is tensor for tensor in held)
        if self._ids is None:
            self._ids = _ids_of_tensors(self._model)
        return id(x) in self._ids


def _ids_of_tensors(model: nn.Module) -> set[int]:
    """Each call needs these, and `modules()` would spend most of its time on their names."""
    ids, seen, pending = set[int](), set[int](), [model]
    while pending:
        if (module := pending.pop()) is not None and id(module) not in seen:
            seen.add(id(module))
            parameters, buffers, children = tables_of(module)
            ids.update(map(id, (*parameters.values(), *buffers.values())))
            pending += children.values()
    return ids


def _mark(x: Tensor, kind: str | None) -> None:
    if _COMPILER_CAN_MARK or not is_dynamo_compiling():
        setattr(x, _MARK, kind)


def _are_queries_and_keys(operands: Sequence[Any]) -> bool:
    """Keys are transposed in place, which the values and weights of other products are not."""
    if len(operands) < 2 or any(not is_dense(x) or x.dim() < 3 for x in operands):
        return False
    return known(operands[0].stride(-1) == 1) and known(operands[1].stride(-2) == 1)


def _pairs_positions(equation: Any) -> bool:
    """True for an einsum like "bhqd,bhkd->bhqk": each operand gives one of the last two axes."""
    if not isinstance(equation, str) or equation.count(",") != 1 or "->" not in equation:
        return False
    queries, keys, scores = equation.replace(" ", "").replace("->", ",").split(",")
    if len(scores) < 3 or scores[0] not in queries or scores[0] not in keys:
        return False
    is_summed = queries[-1] == keys[-1] and keys[-1] not in scores
    return is_summed and scores[-2] not in keys and scores[-1] not in queries


def _ends_alike(a: Tensor, b: Tensor) -> bool:
    return b.dim() > 1 and known(a.shape[-1] == b.shape[-1]) and known(a.shape[-2] == b.shape[-2])


def is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.is_nested and x.layout == torch.strided


def may_be_masks(tensors: Sequence[Tensor]) -> bool | None:
    """True if one of them holds a mask's values. None if their values cannot tell."""
    if not kernel_can_take(*tensors) or is_capturing(tensors[0].device):
        return None
    ranges = [
        torch.stack(x.detach().aminmax()).tolist()
        for x in tensors
        if x.is_floating_point() and x.itemsize > 1 and x.numel()
    ]
    if any(
        least <= _MASKED and (most == 0 or least < 6 * _MASKED < most) for least, most in ranges
    ):
        return True
    return None if any(least == most for least, most in ranges) else False
