"""Explains the crashes of masks: a width taken from the longest row, and its two neighbours."""

import ast
import re
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._models.any_size import Arguments
from .._runtime.text import printable
from .._runtime.trees import Args, Function, Kwargs, nested
from .crash import Crash, Site, is_users
from .history import Clash, frames_of_replay, tensors_on_line
from .replay import ReplayableCall

_COMPARISONS = {"lt", "le", "gt", "ge", "less", "greater", "less_equal", "greater_equal"}
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


class _Scope(NamedTuple):
    """Holds a frame of the user's, as it was when the mask was made."""

    frame: FrameType
    site: Site
    tensors: dict[str, Tensor]


class _PrefixMask(NamedTuple):
    """Describes a mask whose rows begin with their real tokens, and one of which has no padding."""

    value: Tensor
    time_axis: int
    lengths: list[int]
    marks_real: bool

    @classmethod
    def readings(cls, x: Tensor, width: int) -> Iterator["_PrefixMask"]:
        """Yield each way to read `x` as such a mask. Its other axes must have a size of one."""
        for axis in range(x.ndim) if x.ndim > 1 and not x.is_meta and x.numel() else ():
            if x.shape[axis] == width and x.numel() // width in x.shape:
                rows = x.movedim(axis, -1).reshape(-1, width)
                for marks_real in True, False:
                    lengths = (rows == int(marks_real)).sum(1)
                    real = torch.arange(width, device=x.device) < lengths[:, None]
                    if torch.equal(rows, (real == marks_real).to(x.dtype)) and real[:, -1].any():
                        yield cls(x, axis, lengths.tolist(), marks_real)

    def widened(self, width: int) -> Tensor:
        """Return the mask with more padding."""
        x = self.value.movedim(self.time_axis, -1)
        pads = x.new_full((*x.shape[:-1], width - x.shape[-1]), not self.marks_real)
        return torch.cat([x, pads], -1).movedim(-1, self.time_axis)

    def spelt(self, arguments: str) -> str:
        """Return the call of `length_mask` that has this mask's polarity, dtype and axes."""
        shape, time = self.value.shape, self.time_axis
        batch = next(a for a, n in enumerate(shape) if a != time and n == len(self.lengths))
        if not self.marks_real:
            arguments += ", invert=True"
        if self.value.dtype != torch.bool:
            arguments += f", dtype={self.value.dtype}"
        code = f"shapesafe.length_mask({arguments}){'.T' if time < batch else ''}"
        index = ", ".join(":" if axis in (batch, time) else "None" for axis in range(len(shape)))
        return f"{code}[{index}]" if len(shape) > 2 else code


class _NarrowMask(NamedTuple):
    """Holds a mask that is too narrow, and the frames in which it could be made otherwise."""

    mask: _PrefixMask
    scopes: list[_Scope]  # In the order in which to try them.
    is_made_here: bool  # Whether the first frame's line makes it.


def explain_width(call: ReplayableCall, clash: Clash, crash: Crash) -> Iterator[str]:
    """Yield the cause and the fix if a mask took its width from its longest row."""
    sizes = sorted({origin.size for origin in clash.origins})
    if len(sizes) < 2:
        return
    narrow, wide = sizes[-2:]
    widening, given = _Widening(narrow, wide), call.arguments.tensors()
    error = call.replay(widening.begin)[1]
    found = list(widening.found.values())
    if not found:
        masks = _given_masks(given, narrow)
        wider = call.arguments.with_tensors({path: x.widened(wide) for path, x in masks.items()})
        error = call._replace(arguments=wider).replay()[1] if masks else None
        found = [_NarrowMask(x, _scopes(crash.users_frames()[::-1]), False) for x in masks.values()]
    yield from _tell_width(found, wide, crash, given.values(), runs_when_wider=error is None)


def explain_width_on_line(crash: Crash) -> Iterator[str]:
    """Yield the same for a line outside any model, such as a masked loss."""
    sizes, scopes = sorted(crash.numbers()), _scopes(crash.users_frames()[:1])
    if len(sizes) == 2 and "at non-singleton dimension" in crash.message:
        masks = _given_masks(tensors_on_line(crash), sizes[0]).values()
        found = [_NarrowMask(mask, scopes, False) for mask in masks]
        yield from _tell_width(found, sizes[1], crash, scopes[0].tensors.values(), True)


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


def _tell_width(
    found: list[_NarrowMask],
    wide: int,
    crash: Crash,
    inputs: Iterable[Tensor],
    runs_when_wider: bool,
) -> Iterator[str]:
    """Yield the cause and the fix if the lengths are shown to be right, and else both readings."""
    if not found:
        return
    lengths = found[0].mask.lengths
    place = f" at {found[0].scopes[0].site}" if found[0].is_made_here else ""
    seen = f"mask{place} takes its width, {max(lengths)}, from the longest of its lengths"
    # One more position may be an end token that is also the pad token.
    is_padded = wide > max(lengths) + 1 and any(_padded_axis(x, lengths, wide) for x in inputs)
    if runs_when_wider and _is_shard_of_full_batch(lengths, wide, crash):
        yield f"Cause: the {seen}. This replica's rows are all shorter than the batch, {wide} wide."
    elif runs_when_wider and is_padded:
        yield f"Cause: the {seen}. The batch is padded further, to {wide} wide."
    else:
        yield f"The {seen}, and the other tensor is {wide} wide."
        yield (
            "Either the batch is padded past its longest row, or the lengths are wrong: they may "
            "omit special tokens, or count frames at another stride."
        )
        return
    edits = [next(_edits_for(each, wide), None) for each in found]
    if all(edits):
        yield f"Fix: {', and '.join(map(str, edits))}"


class _Widening(TorchFunctionMode):
    """Finds each comparison that makes a mask of width `narrow` from lengths, and widens it."""

    def __init__(self, narrow: int, wide: int) -> None:
        super().__init__()
        self._narrow, self._wide = narrow, wide
        self.found: dict[tuple[Site, ...], _NarrowMask] = {}  # By the lines that led to it.

    def begin(self, model: nn.Module, arguments: Arguments) -> "_Widening":
        return self

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "").strip("_") not in _COMPARISONS:
            return result
        for mask in _PrefixMask.readings(result, self._narrow):
            columns = (x.expand_as(result).select(mask.time_axis, 0) for x in nested(Tensor, args))
            if any(column.flatten().tolist() == mask.lengths for column in columns):
                sites = [(f, Site(f.f_code.co_filename, f.f_lineno)) for f in frames_of_replay()]
                found = _NarrowMask(mask, _scopes(sites), True)
                self.found.setdefault(tuple(scope.site for scope in found.scopes), found)
                return mask.widened(self._wide)
        return result


def _scopes(frames: list[tuple[FrameType, Site]]) -> list[_Scope]:
    return [
        _Scope(frame, site, {k: x for k, x in frame.f_locals.items() if isinstance(x, Tensor)})
        for frame, site in frames
        if is_users(frame)
    ]


def _given_masks(tensors: dict[str, Tensor], width: int) -> dict[str, _PrefixMask]:
    """Return those of `tensors` that are masks of this width."""
    readings = {path: next(_PrefixMask.readings(x, width), None) for path, x in tensors.items()}
    return {path: mask for path, mask in readings.items() if mask is not None}


def _is_shard_of_full_batch(shard: list[int], width: int, crash: Crash) -> bool:
    """Return True if some frame has more lengths, with these among them, that fill the width."""
    for frame, _ in crash.stack:
        for x in nested(Tensor, dict(frame.f_locals)):
            if x.ndim == 1 and len(x) > len(shard) and not (x.is_floating_point() or x.is_meta):
                whole = x.tolist()
                starts = range(len(whole))
                if max(whole) == width and any(whole[i : i + len(shard)] == shard for i in starts):
                    return True
    return False


def _padded_axis(x: Tensor, lengths: list[int], width: int) -> int | None:
    """Return the axis on which `x` holds one value past each row's length, and another before."""
    for axis in range(1, x.ndim) if x.shape[:1] == (len(lengths),) and not x.is_meta else ():
        if x.shape[axis] == width:
            steps = x.movedim(axis, 1).reshape(len(x), width, -1)
            is_real = (steps != steps[0, -1]).any(-1).cpu()
            if (is_real * torch.arange(1, width + 1, device="cpu")).amax(1).tolist() == lengths:
                return axis
    return None


def _edits_for(found: _NarrowMask, width: int) -> Iterator[str]:
    """Yield edits that make the mask with `length_mask`, in the names of a frame that can."""
    mask = found.mask
    for scope in found.scopes:
        if (arguments := _arguments_in(scope, mask.lengths, width)) is None:
            continue
        site, nodes = scope.site, scope.site.nodes()
        if not found.is_made_here:
            for name in (name for name, x in scope.tensors.items() if x is mask.value):
                yield f"before the line {site}, add {name} = {mask.spelt(arguments)}"
        elif scope is found.scopes[0]:
            compares = [x for x in nodes if isinstance(x, ast.Compare)]
            orders = [x for x in compares if isinstance(x.ops[0], _ORDERINGS)]
            if len(orders) == 1:
                old = site.source_of(orders[0])
                yield f"at {site}, replace `{old}` with `{mask.spelt(arguments)}`"
        elif nodes and isinstance(nodes[0], ast.Assign):
            # A helper made it. The variable now holds what the line made of the widened mask.
            value = scope.frame.f_locals.get(ast.unparse(nodes[0].targets[0]))
            for made in _narrowed(value, mask, width):
                old = site.source_of(nodes[0].value)
                yield f"at {site}, replace `{old}` with `{made.spelt(arguments)}`"


def _narrowed(value: Any, mask: _PrefixMask, width: int) -> Iterator[_PrefixMask]:
    """Yield `value` at the mask's width, if it is a mask for the same lengths."""
    narrow = max(mask.lengths)
    for axis in range(value.ndim) if isinstance(value, Tensor) else ():
        if value.shape[axis] == width:
            readings = _PrefixMask.readings(value.narrow(axis, 0, narrow), narrow)
            yield from (each for each in readings if each.lengths == mask.lengths)


def _arguments_in(scope: _Scope, lengths: list[int], width: int) -> str | None:
    """Return the arguments of `length_mask` in a frame's names, if it has what they need."""
    tensors = {name: x for name, x in scope.tensors.items() if x.shape[:1] == (len(lengths),)}
    integers = {name: x for name, x in tensors.items() if not x.is_floating_point()}
    names = [name for name, x in integers.items() if x.ndim == 1 and x.tolist() == lengths]
    # A tensor may have this width by chance. One that is seen to be padded does not.
    padded = {
        name: axis for name, x in tensors.items() if (axis := _padded_axis(x, lengths, width))
    }
    wide = {name: x.shape.index(width, 1) for name, x in tensors.items() if width in x.shape[1:]}
    if not names or not wide:
        return None
    like, dim = next(iter((padded or wide).items()))
    return f"{names[0]}, like={like}{'' if dim == 1 else f', dim={dim}'}"
