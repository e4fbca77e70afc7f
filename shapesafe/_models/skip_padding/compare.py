"""Compares what two passes gave: their outputs on real tokens, and the state that they left."""

import collections
import itertools
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._runtime.model_copy import has_storage
from ..._runtime.torch_private.tensor_objects import storage_identity
from ..._runtime.trees import tensors_of, values_of
from .layout import Layout, Place, Places, plain_places, spread
from .packed_tensor import Packed

_CHUNK = 1 << 22
# Larger values are masks, and would hide every error if they set the scale.
_LARGEST_SCALE = 5000
_UNSEARCHED = (str, bool, type, types.ModuleType, types.FunctionType, types.MethodType)
_CONTAINERS = frozenset({dict, collections.OrderedDict, set})
_TABLES = ("_modules", "_buffers", "_parameters")


class PassOutput(NamedTuple):
    value: Tensor
    where: tuple[Layout, Places] | None = None  # If it is known to be tokens.

    def readings(self, layouts: Sequence[Layout]) -> Iterator[tuple[Layout, Places]]:
        """Yield where its batch and time are. If that was lost on the way, yield all that fit."""
        if self.where:
            yield self.where
            return
        shape = self.value.shape
        for layout in layouts:
            batch, width = layout.batch, layout.width
            for axes in itertools.permutations(range(len(shape)), 2):
                if (shape[axes[0]], shape[axes[1]]) == (batch, width):
                    yield layout, plain_places(shape, *axes)
            for axis, size in enumerate(shape, -len(shape)):
                if size == batch * width:
                    yield layout, (Place(axis, width), Place(axis, batch, width))[: 1 + (batch > 1)]

    def real_masks(self, layouts: Sequence[Layout]) -> list[Tensor]:
        """Return a mask of its real tokens, for each way to read its axes."""
        x, readings = self.value, self.readings(layouts)
        return [spread(layout.real, places, x.shape).to(x.device) for layout, places in readings]


Outputs = Mapping[str, PassOutput]  # By path.


def outputs_of(result: object, known: Mapping[int, tuple[Layout, Places]]) -> dict[str, PassOutput]:
    """Return each output by its path. A cache is left out, since it agrees if the tokens do."""
    parts = result if isinstance(result, tuple) else ()
    if isinstance(result, Mapping):
        parts = tuple(result.values())
    cached = set(map(id, tensors_of([x for x in parts if "Cache" in type(x).__name__]).values()))
    return {
        path: PassOutput(torch.as_tensor(x).detach(), known.get(id(x)))
        for path, x in values_of(result).items()
        if id(x) not in cached and getattr(getattr(x, "dtype", None), "kind", "f") in "biuf"
    }


def has_values(outputs: Outputs) -> bool:
    return any(bool(x.isfinite().any()) for x, _ in outputs.values())


def first_difference(
    expected: Outputs, found: Outputs, layouts: Sequence[Layout], tolerance: float
) -> str | None:
    """Return the path of an output that differs by more than `tolerance` of its largest value."""
    for path in [*expected, *found]:
        if path not in expected or path not in found:
            return path
        a, b = expected[path].value, found[path].value
        if a.shape != b.shape or a.dtype != b.dtype:
            return path
        wrong, readings = differences(a, b, tolerance), found[path].readings(layouts)
        if wrong.any() and all(layout.is_on_real_tokens(wrong, at) for layout, at in readings):
            return path
    return None


def skipped_positions(wrong: Tensor, x: PassOutput, layouts: Sequence[Layout]) -> Tensor:
    """Return a mask of the output's skipped pads if `wrong` lies within its padding, or `wrong`."""
    for layout, places in x.readings(layouts):
        if not layout.is_on_real_tokens(wrong, places):
            return spread(layout.skipped, places, wrong.shape).to(wrong.device)
    return wrong


def first_drift(
    expected: Outputs, found: Outputs, layouts: Sequence[Layout], tolerance: float
) -> str | None:
    """Return the path of an output whose real tokens differ by more than `tolerance` in norm.

    In half precision, a leak that moves every value can hide below the rounding of the largest.
    """
    for path, output in found.items():
        a, b = expected[path].value, output.value
        if not a.is_floating_point() or a.itemsize > 4 or a.is_sparse or a.numel() < 2:
            continue
        masks, are_values = output.real_masks(layouts), a.abs() <= _LARGEST_SCALE
        if all(_drifts(a, b, are_values & real, tolerance) for real in masks or [are_values]):
            return path
    return None


def _drifts(a: Tensor, b: Tensor, where: Tensor, tolerance: float) -> bool:
    norms = (torch.linalg.vector_norm(x.where(where, 0), dtype=torch.float32) for x in (b - a, a))
    return bool(next(norms) > tolerance * next(norms))


def without_flips(
    plain: Outputs, packed: Outputs, layouts: Sequence[Layout]
) -> dict[str, PassOutput]:
    """Return `plain`, with the packed pass's integers where only a few real ones differ.

    In half precision, rounding flips an argmax between two close scores. A fault would show in
    most rows, and a leak shows under noise, where integers must be equal.
    """
    merged, most = dict(plain), max([1, *(layout.batch // 4 for layout in layouts)])
    for path in plain.keys() & packed.keys():
        a, b = plain[path].value, packed[path].value
        if a.is_floating_point() or a.is_complex() or not a.ndim or a.shape != b.shape:
            continue
        masks = packed[path].real_masks(layouts)
        flips = min([(a != b) & real for real in masks] or [a != b], key=lambda x: int(x.sum()))
        if flips.sum() <= most:
            merged[path] = PassOutput(torch.where(flips, b, a), plain[path].where)
    return merged


def differences(a: Tensor, b: Tensor, tolerance: float) -> Tensor:
    """Return True where `b` is off by more than `tolerance` of the largest value of `a`."""
    a, b = (x.to_dense() if x.is_sparse else x for x in (a, b))
    if not (a.is_floating_point() or a.is_complex()) or not a.numel():
        return a != b
    pieces = [x.reshape(-1).split(_CHUNK) for x in (a, b)]
    sizes = (piece.abs().nan_to_num_(0) for piece in pieces[0])
    scale = max(float(x.masked_fill_(x > _LARGEST_SCALE, 0).max()) for x in sizes)
    scale = max(scale, a.ndim == 0)  # A loss near zero keeps the rounding of its logits.
    close = [
        torch.isclose(x, y, tolerance, tolerance * scale, equal_nan=True)
        for x, y in zip(*pieces, strict=True)
    ]
    return ~torch.cat(close).view(a.shape)


def state_of(model: nn.Module) -> dict[str, object]:
    """Return each tensor and number in the model's modules and their attributes, by path."""
    found: dict[str, object] = {}
    seen: set[int] = set()

    def search(value: object, path: str, depth: int) -> None:
        if value is None or isinstance(value, _UNSEARCHED) or id(value) in seen:
            return
        if isinstance(value, (Tensor, int, float)):
            found[path] = value
            return
        seen.add(id(value))
        if isinstance(value, dict):
            for key, item in [*value.items()]:
                is_empty = type(item) in _CONTAINERS and not item  # As most tables of hooks are.
                if not is_empty and key != "_shapesafe_layers":
                    search(item, path if key in _TABLES else f"{path}.{key}".lstrip("."), depth)
        elif isinstance(value, (list, tuple, collections.deque)):
            for key, item in enumerate(value):
                search(item, f"{path}.{key}", depth)
        elif isinstance(value, nn.Module):
            search(vars(value), path, depth)
        elif depth and isinstance(getattr(value, "__dict__", None), dict):
            search(vars(value), path, depth - 1)

    search(model, "", depth=1)
    return found


def changes(before: Mapping[str, object], after: Mapping[str, object]) -> dict[str, object]:
    """Return the values of a copy's state that are not those of the model it was made from."""
    return {path: x for path, x in after.items() if not _is_same(before.get(path), x)}


def _is_same(old: object, new: object) -> bool:
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return type(old) is type(new) and (old is new or old == new)
    if type(new) is Packed or (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    if not (has_storage(old) and has_storage(new)):
        return has_storage(old) == has_storage(new)
    return storage_identity(old) == storage_identity(new) or torch.equal(old, new.to(old.device))
