"""Explains the crashes of masks: a width taken from the longest row, and its two neighbours."""

import ast
import re
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._models.any_size import Arguments
from .._runtime.text import printable
from .._runtime.trees import nested, tensors_of
from .crash import Crash, Site, is_users
from .history import Clash, frames_of_replay
from .replay import ModelCall

_COMPARISONS = {"lt", "le", "gt", "ge", "less", "greater", "less_equal", "greater_equal"}


class _Scope(NamedTuple):
    """A frame of the user's, as it was when the mask was made."""

    frame: FrameType
    site: Site
    tensors: dict[str, Tensor]


class _Mask(NamedTuple):
    """A mask that is as wide as its longest row."""

    value: Tensor
    lengths: Tensor
    scopes: list[_Scope]  # Innermost first.


def explain_width(call: ModelCall, clash: Clash, crash: Crash) -> Iterator[str]:
    """Yield the cause and the fix if a mask took its width from its longest row."""
    sizes = sorted({origin.size for origin in clash.origins})
    if len(sizes) < 2:
        return
    narrow, wide = sizes[-2:]
    widening = _Widening(narrow, wide)
    mask, (_, error) = None, call.replay(widening.begin)
    if widening.found is not None:
        mask = widening.found
    elif (given := _given_mask(call, crash, narrow)) is not None:
        path, mask = given
        arguments = call.arguments.with_tensors({path: _widened(mask, wide)})
        error = call._replace(arguments=arguments).replay()[1]
    if mask is None:
        return
    place = f" at {mask.scopes[0].site}" if widening.found and mask.scopes else ""
    seen = f"mask{place} takes its width, {narrow}, from the longest of its lengths"
    is_shard = _is_shard_of_full_batch(mask.lengths, wide, crash)
    if error is not None or not (is_shard or _rest_is_padding(call, mask.lengths, wide)):
        yield f"The {seen}, and the other tensor is {wide} wide."
        yield (
            "Either the batch is padded past its longest row, or the lengths are wrong: they may "
            "omit special tokens, or count frames at another stride."
        )
        return
    why = (
        "This replica's rows are all shorter than the batch" if is_shard else "The batch is padded"
    )
    yield f"Cause: the {seen}. {why}{', which is' if is_shard else ' further, to'} {wide} wide."
    if fix := _fix_for(mask, wide, is_given=widening.found is None):
        yield f"Fix: {fix}"


def explain_replica_without_parameters(crash: Crash) -> Iterator[str]:
    """Yield the cause of a `StopIteration` at `next(self.parameters())` under `DataParallel`."""
    steps = re.findall(r'File "(.+)", line (\d+), in .*\n(.*)', crash.message)
    if "StopIteration in replica" in crash.message and steps and "parameters(" in steps[-1][2]:
        file, line, code = steps[-1]
        yield f"The line {Site(file, int(line))} raised StopIteration: {printable(code.strip())}"
        yield "Cause: a replica of DataParallel has no parameters, so .parameters() gives none."
        yield "Take the dtype or the device from an input, as in x.dtype, or from a .weight."


def explain_swapped_axes(crash: Crash) -> Iterator[str]:
    """Yield the cause if attention's mask fits only with the batch and the time swapped."""
    for frame in crash.frames("multi_head_attention_forward")[-1:]:
        values = frame.f_locals
        query, pattern, padding = map(values.get, ("query", "attn_mask", "key_padding_mask"))
        layer = frame.f_back.f_locals.get("self") if frame.f_back else None
        if not isinstance(layer, nn.MultiheadAttention) or query is None or query.ndim != 3:
            return
        time, batch = query.shape[:2]
        fits = pattern is not None and pattern.shape[-2:] == (batch, batch)
        if time == batch or not (fits or (padding is not None and padding.shape == (time, batch))):
            return
        axes = ["time", "batch"][:: -1 if layer.batch_first else 1]
        yield f"The attention at {crash.site()} read a batch of {batch}, with {time} steps each."
        yield (
            f"Cause: the layer reads the batch and the time the other way round. It has "
            f"batch_first={layer.batch_first}, so it takes ({axes[0]}, {axes[1]}, features), but "
            f"the mask is for {batch} steps."
        )
        yield f"Build it with batch_first={not layer.batch_first}, or transpose what it gets."


class _Widening(TorchFunctionMode):
    """Finds the comparison that makes a mask of width `narrow` from lengths, and widens it."""

    def __init__(self, narrow: int, wide: int) -> None:
        super().__init__()
        self._narrow, self._wide = narrow, wide
        self.found: _Mask | None = None

    def begin(self, model: nn.Module, arguments: Arguments) -> "_Widening":
        return self

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "").strip("_") not in _COMPARISONS:
            return result
        for operand in nested(Tensor, args):
            if operand.ndim == result.ndim > 1 and operand.numel():
                lengths = operand.reshape(len(operand), -1)[:, 0].long()
                if _polarity(result, lengths, self._narrow) is not None:
                    frames = [
                        (f, Site(f.f_code.co_filename, f.f_lineno)) for f in frames_of_replay()
                    ]
                    mask = _Mask(result, lengths, _scopes(frames))
                    self.found = self.found or mask
                    return _widened(mask, self._wide)
        return result


def _scopes(frames: list[tuple[FrameType, Site]]) -> list[_Scope]:
    return [
        _Scope(frame, site, {k: x for k, x in frame.f_locals.items() if isinstance(x, Tensor)})
        for frame, site in frames
        if is_users(frame)
    ]


def _given_mask(call: ModelCall, crash: Crash, width: int) -> tuple[str, _Mask] | None:
    """Return the argument that is a mask of this width with a full row, and its path."""
    for path, x in call.arguments.tensors().items():
        if x.ndim > 1 and x.shape[-1] == width and x.numel() == len(x) * width:
            ones = (x != 0).reshape(len(x), width).sum(1)
            for lengths in ones, width - ones:
                if _polarity(x, lengths, width) is not None:
                    return path, _Mask(x, lengths, _scopes(crash.users_frames()[::-1]))
    return None


def _polarity(x: Tensor, lengths: Tensor, width: int) -> bool | None:
    """Return True if `x` marks the rows' real tokens, and False if their pads. Else None.

    The longest row must fill the width.
    """
    if x.is_meta or x.shape[-1:] != (width,) or x.numel() != len(lengths) * width:
        return None
    real = torch.arange(width, device=x.device) < lengths[:, None].to(x.device)
    for marks_real, expected in (True, real), (False, ~real):
        if lengths.max() == width and torch.equal(x.reshape(real.shape), expected.to(x.dtype)):
            return marks_real
    return None


def _widened(mask: _Mask, width: int) -> Tensor:
    x = mask.value
    pad = not _polarity(x, mask.lengths, x.shape[-1])
    return torch.cat([x, x.new_full((*x.shape[:-1], width - x.shape[-1]), pad)], -1)


def _is_shard_of_full_batch(lengths: Tensor, width: int, crash: Crash) -> bool:
    """Return True if some frame has more lengths, with these among them, that fill the width."""
    shard = lengths.tolist()
    for frame, _ in crash.stack:
        for x in nested(Tensor, dict(frame.f_locals)):
            if x.ndim == 1 and len(x) > len(shard) and not (x.is_floating_point() or x.is_meta):
                whole = x.tolist()
                starts = range(len(whole))
                if max(whole) == width and any(whole[i : i + len(shard)] == shard for i in starts):
                    return True
    return False


def _rest_is_padding(call: ModelCall, lengths: Tensor, width: int) -> bool:
    """Return True if an input holds one value past each row's length, and another just before."""
    for x in tensors_of(call.arguments).values():
        for axis in range(1, x.ndim) if x.shape[:1] == lengths.shape and not x.is_meta else ():
            if x.shape[axis] == width:
                steps = x.movedim(axis, 1).reshape(len(x), width, -1)
                is_pad = (steps == steps[0, -1]).all(-1).cpu()
                ends = (~is_pad * torch.arange(1, width + 1, device="cpu")).amax(1)
                if torch.equal(ends, lengths.cpu()):
                    return True
    return False


def _fix_for(mask: _Mask, width: int, is_given: bool) -> str | None:
    """Return the edit that makes the mask with `length_mask`, in the user's own names."""
    narrow = mask.value.shape[-1]
    for scope in mask.scopes:
        arguments = _arguments_in(scope, mask.lengths, width)
        if arguments is None:
            continue
        if is_given:
            for name, x in scope.tensors.items():
                if x is mask.value:
                    code = _spelt(arguments, x, mask.lengths)
                    return f"before the line {scope.site}, add {name} = {code}"
            continue
        for node in scope.site.nodes():
            if scope is mask.scopes[0] and isinstance(node, ast.Compare):
                value: Any = mask.value
            elif scope is not mask.scopes[0] and isinstance(node, ast.Assign):
                value, node = scope.frame.f_locals.get(ast.unparse(node.targets[0])), node.value
            else:
                continue
            # The variable holds the widened mask of the replay.
            if isinstance(value, Tensor) and value.ndim > 1:
                value = value[..., :narrow]
                if _polarity(value, mask.lengths, narrow) is not None:
                    old, code = scope.site.source_of(node), _spelt(arguments, value, mask.lengths)
                    return f"at {scope.site}, replace `{old}` with `{code}`"
    return None


def _arguments_in(scope: _Scope, lengths: Tensor, width: int) -> str | None:
    """Return the arguments of `length_mask` in a frame's names, if it has what they need."""
    tensors = {name: x for name, x in scope.tensors.items() if x.shape[:1] == lengths.shape}
    names = [
        name
        for name, x in tensors.items()
        if x.ndim == 1 and not x.is_floating_point() and x.tolist() == lengths.tolist()
    ]
    for like, x in tensors.items():
        if names and width in x.shape[1:]:
            dim = x.shape.index(width, 1)
            return f"{names[0]}, like={like}{'' if dim == 1 else f', dim={dim}'}"
    return None


def _spelt(arguments: str, mask: Tensor, lengths: Tensor) -> str:
    """Return the call of `length_mask` that has the polarity, dtype and rank of `mask`."""
    if not _polarity(mask, lengths, mask.shape[-1]):
        arguments += ", invert=True"
    if mask.dtype != torch.bool:
        arguments += f", dtype={mask.dtype}"
    index = f"[:{', None' * (mask.ndim - 2)}]" if mask.ndim > 2 else ""
    return f"shapesafe.length_mask({arguments}){index}"
