"""Makes a pass on the meta device several times quicker.

Torch works out many meta results in Python, and takes milliseconds for one batch norm. A model
repeats its operators and shapes, so each result is remembered. An operator that treats every size
alike is remembered without its sizes.
"""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.torch_private import dispatch

_aten = torch.ops.aten
# Their first result has the input's shape, and no other depends on the sizes that probes change.
_NORMS = (_aten.native_batch_norm.default, _aten.native_group_norm.default)


class _Outline(NamedTuple):
    shape: tuple[int, ...] | None  # None for that of the operands, broadcast.
    stride: tuple[int, ...]
    dtype: torch.dtype


class _NotMeta(Exception):
    """An operand has values, or cannot be part of a key."""


class QuickMeta(dispatch.QuietMode):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Hashable, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _makes_new_tensors(func):
            return func(*args, **kwargs)
        full = _operand_of_results_shape(func, args)
        described = (args[:3], full.shape[1]) if full is not None and func in _NORMS else args
        try:
            key = func, full is None, _key((described, *kwargs.items()), full is None)
        except _NotMeta:
            return func(*args, **kwargs)
        if key not in self._known:
            result = func(*args, **kwargs)
            results = [result] if isinstance(result, Tensor) else result
            if isinstance(results, (list, tuple)) and all(map(_is_meta, results)):
                outlines = [_Outline(x.shape, x.stride(), x.dtype) for x in results]
                if full is not None:
                    outlines[0] = outlines[0]._replace(shape=None)
                if full is None or results[0].is_contiguous():
                    self._known[key] = type(result), outlines
            return result
        kind, outlines = self._known[key]
        made = [_made(outline, full) for outline in outlines]
        return made[0] if kind is Tensor else kind(made)


def _is_meta(x: Any) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.is_meta and x.layout == torch.strided


@functools.cache
def _makes_new_tensors(func: Any) -> bool:
    schema = dispatch.schema_of(func)
    return func.namespace == "aten" and not any(x.alias_info for x in schema.arguments)


def _operand_of_results_shape(func: Any, args: Any) -> Tensor | None:
    """If it shows without running the operator, and shows that the operator takes these sizes."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    if func not in _NORMS and not (tensors and torch.Tag.pointwise in func.tags):
        return None
    first = tensors[0]
    others = () if func in _NORMS else tensors[1:]
    is_full = all(_broadcasts(x.shape, first.shape) for x in others)
    return first if is_full and _is_meta(first) and first.is_contiguous() else None


def _broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, other) for size, other in pairs)


def _key(value: Any, with_sizes: bool) -> Hashable:
    if isinstance(value, Tensor):
        if not _is_meta(value):
            raise _NotMeta
        return (
            (value.shape, value.stride(), value.dtype)
            if with_sizes
            else (not value.ndim, value.dtype)
        )
    if isinstance(value, (list, tuple)):
        return tuple([_key(item, with_sizes) for item in value])
    if not isinstance(value, Hashable):
        raise _NotMeta
    return type(value), value


def _made(outline: _Outline, full: Tensor | None) -> Tensor:
    shape, stride, dtype = outline
    if shape is None:
        assert full is not None
        shape, stride = full.shape, full.stride()
    return torch.empty_strided(shape, stride, dtype=dtype, device="meta")
