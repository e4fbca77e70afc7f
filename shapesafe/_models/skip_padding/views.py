"""Rules for views. They follow the batch and the time by what the view does, never by size."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.trees import map_nested
from .places import Place, after_reshape, packed_shape
from .rules import rule
from .tokens import Tokens
from .tokenwise import alone


def _outline(x: Tokens) -> Tensor:
    """A tensor of the padded shape, in no memory, of which every view is possible."""
    return torch.empty((), device="cpu").expand(x.shape)


def _new_shape(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return func(*map_nested(_outline, Tokens, args), **kwargs)


@rule("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze")
def _reshape(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = args[0]
    if func.__name__.endswith("_") or isinstance(args[-1], torch.dtype) or "dtype" in kwargs:
        return None
    outline = _new_shape(func, args, kwargs)
    if type(x) is not Tokens:
        return outline
    if (places := after_reshape(x.places, x.shape, outline.shape)) is None:
        return None
    shape = packed_shape(outline.shape, places, x.batch.layout.count)
    return x.like(x.packed().reshape(shape), places)


@rule("expand expand_as broadcast_to")
def _expand(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, outline = args[0], _new_shape(func, args, kwargs)
    if type(x) is not Tokens:
        return outline
    return x.like(x.packed().expand(packed_shape(outline.shape, x.places, x.batch.layout.count)))


@rule("permute transpose swapaxes swapdims movedim moveaxis t T mT")
def _permute(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = alone(args, kwargs)
    if x is None or (func.__name__.endswith("_") and func.__name__ != "__get__"):
        return None
    rank = len(x.shape)
    numbered = torch.empty_strided([0] * rank, list(range(rank)), device="cpu")
    order = func(numbered, *args[1:], **kwargs).stride()
    places = tuple(Place(order.index(axis + rank) - rank, *rest) for axis, *rest in x.places)
    return x.like(x.packed().permute(order), places)


@rule("__getitem__")
def _index(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Ints, slices and new axes, which leave the batch and the time complete."""
    x, index = args[0], list(args[1]) if type(args[1]) is tuple else [args[1]]
    if type(x) is not Tokens or not all(
        type(i) in (int, slice) or i is None or i is ... for i in index
    ):
        return None
    rest = len(x.shape) - sum(type(i) in (int, slice) for i in index)
    if rest < 0 or index.count(...) > 1:
        return None
    at = index.index(...) if ... in index else len(index)
    index[at : at + 1] = [slice(None)] * rest
    reading = [at for at, i in enumerate(index) if i is not None]  # For each axis, its entry.
    places = []
    for place in x.places:
        at, size = reading[place.axis], x.shape[place.axis]
        if type(index[at]) is not slice or index[at].indices(size) != (0, size, 1):
            return None
        index[at] = slice(None)
        places.append(place._replace(axis=-sum(type(i) is not int for i in index[at:])))
    return x.like(x.packed()[tuple(index)], tuple(places))
