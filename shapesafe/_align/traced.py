"""The align functions for tensors that no kernel may take: traced, transformed or subclassed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.fills import fill_for
from .._runtime.symbolic import known
from . import refusals
from .options import Options, Rule
from .plain import concatenate, remap
from .target import Request, aligned_shapes
from .torch_private import torch_cat


def cat(
    tensors: Sequence[Tensor], dim: int, like: Tensor | None, options: Options, out: Tensor | None
) -> Tensor | None:
    """None if nothing needs mending."""
    if any(x.is_nested or x.dim() == 0 for x in tensors):
        return None
    places = [i for i, x in enumerate(tensors) if not (x.dim() == 1 and _is_zero(x.shape[0]))]
    if not places or not -tensors[places[0]].dim() <= dim < tensors[places[0]].dim():
        return None
    dim %= tensors[places[0]].dim()
    given = [tensors[i] for i in places]
    mended = _mend("cat", given, dim, like, options, _common_dtype(tensors))
    if all(x is y for x, y in zip(given, mended, strict=True)):
        return None
    parts = list(tensors)
    for i, x in zip(places, mended, strict=True):
        parts[i] = x
    return concatenate(parts, dim) if out is None else torch_cat(parts, dim, out=out)


def add(a: Tensor, b: Tensor, like: Tensor | None, options: Options) -> Tensor:
    if not (a.is_nested or b.is_nested):
        a, b = _mend("add", [a, b], None, like, options, _common_dtype([a, b]))
    return torch.add(a, b)


def each(
    function: str, tensors: Sequence[Tensor], like: Tensor | None, options: Options
) -> tuple[Tensor, ...]:
    mended = _mend(function, tensors, None, like, options, None)
    # A crop is a view, and the kernel's result never is.
    return tuple([y if y is x else y.clone() for x, y in zip(tensors, mended, strict=True)])


def _mend(
    function: str,
    tensors: Sequence[Tensor],
    dim: int | None,
    like: Tensor | None,
    options: Options,
    dtype: torch.dtype | None,
) -> list[Tensor]:
    shapes = tuple([tuple(x.shape) for x in tensors])
    request = Request(function, shapes, dim, None if like is None else tuple(like.shape), options)
    mended = []
    for x, old, new in zip(tensors, shapes, aligned_shapes(request), strict=True):
        rule = options.rule
        if rule.mode == "constant":
            rule = Rule(rule.anchor, rule.mode, fill_for(dtype or x.dtype, rule.value))
        if not all(known(n == m) for n, m in zip(old, new, strict=True)):
            if x.layout != torch.strided or x.is_quantized:
                raise refusals.not_dense(old)
            x = remap(x.to(dtype or x.dtype), new, rule)
        mended.append(x)
    return mended


def _common_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    dtype = tensors[0].dtype
    for x in tensors[1:]:
        dtype = dtype if x.dtype == dtype else torch.promote_types(dtype, x.dtype)
    return dtype


def _is_zero(size: int | Tensor) -> bool:
    return int(size) == 0 if isinstance(size, Tensor) else known(size == 0)
