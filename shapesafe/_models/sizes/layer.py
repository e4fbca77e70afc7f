"""What `any_size` does in each call: pad the input, run the model, check and crop each output."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..._align import fit
from ..._align.padding import crop_end
from ..._align.rule import SizeRule, axes_of, matching_axes
from ..._runtime.symbolic import known
from ..._runtime.torch_private.tracing import is_tracing
from ..._runtime.trees import is_within, map_values, tensors_of, values_of
from . import refusals
from .calls import Call, Follower, has_sizes_of
from .copies import OWN_ORDER, leaving_no_trace
from .growth import Growth, Output, OutputAxis
from .probed import ProbedRule
from .probes import Prober

Outputs = dict[str, Output]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running: tuple[tuple[AnySize, nn.Module], ...] = ()


_thread = _Thread()


@dataclass(eq=False)
class AnySize:
    """Pickles name this layer, and its fields."""

    method: str
    names: tuple[str, ...]
    rule: SizeRule
    fill: Any
    uncropped: bool | tuple[str, ...]
    later_outputs: list[Outputs] = field(default_factory=list)  # Of calls unlike the example.
    has_padded: bool = False
    order = OWN_ORDER

    def run(self, module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer, mark = _thread.running, (self, module)
        if any(layer is self and other is module for layer, other in outer):
            return inner(*args, **kwargs)  # The model calls itself.
        _thread.running = (*outer, mark)
        try:
            return self._run(module, inner, args, kwargs)
        finally:
            _thread.running = outer

    def _run(self, module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call = Call(self.names, args, kwargs)
        first = call.input()
        axes = self._axes(first)
        sizes = tuple([first.shape[axis] for axis in axes])
        if not torch.compiler.is_compiling() and self.rule._surely_takes(sizes):
            return inner(*args, **kwargs)
        for place in self.rule._fixed:
            if known(sizes[place] != self.rule.minimum[place]):
                raise refusals.fixed_size(self.rule, sizes)
        valid = self.rule.next(sizes)
        padded = [i for i in range(len(axes)) if not known(sizes[i] == valid[i])]
        if not padded:
            return inner(*args, **kwargs)
        call = self._padded(module, call, axes, sizes, valid)
        result = inner(*call.args, **call.kwargs)
        values = values_of(result)
        outputs = self._outputs_of(module, call, axes, valid, values)
        kept = [path for path in values if self._lets_through(path, result)]
        refused = [p for p in values if p not in kept and not _can_crop(outputs[p], padded)]
        if refused:
            raise refusals.cannot_crop(self.rule, refused, values, outputs, sizes, valid)

        def crop(path: str, y: Any) -> Any:
            own = outputs[path].axes
            if not _can_crop(outputs[path], padded) or (
                path in kept and self.uncropped is not True
            ):
                return y
            return crop_end(
                y, [a.axis for a in own], [a.scale for a in own], [sizes[a.place] for a in own]
            )

        cropped = map_values(crop, result)
        self._check_for_nan(first, result, cropped)
        return cropped

    def _axes(self, first: Tensor) -> tuple[int, ...]:
        if isinstance(self.rule, ProbedRule) and first.dim() != self.rule._rank:
            raise refusals.other_rank(self.rule._rank, first)
        return axes_of(first.shape, self.rule.dims)

    def _followers(self, call: Call) -> dict[str, Follower]:
        followers = self.rule._followers if isinstance(self.rule, ProbedRule) else {}
        return {path: followers[path] for path in call.tensors() if path in followers}

    def _padded(
        self, module: nn.Module, call: Call, axes: tuple[int, ...], sizes: Any, valid: Any
    ) -> Call:
        (name, first), *others = call.tensors().items()
        new = {name: fit(first, valid, dims=axes, anchor="start", fill=self.fill)}
        followers, strays = self._followers(call), []
        suspects = self.rule._others if isinstance(self.rule, ProbedRule) else {}
        for path, x in others:
            if path in followers:
                followers[path].check(path, x, sizes)
                new[path] = followers[path].at(x, valid, self.fill)
            elif has_sizes_of(x, first, axes) and not _has_shape(x, suspects.get(path)):
                strays.append(path)
        call = call.with_tensors(new)
        if strays:
            outputs = {} if is_tracing() else self._probe(module, call, axes) or {}
            raise refusals.not_followed(strays, sizes, [p for p in outputs if not outputs[p].axes])
        return call

    def _outputs_of(
        self, module: nn.Module, call: Call, axes: tuple[int, ...], valid: Any, values: Any
    ) -> Outputs:
        """A description that agrees with every output's rank and size."""
        if not isinstance(self.rule, ProbedRule):
            rank = call.input().dim()
            return {path: self._as_stated(y, axes, rank, valid) for path, y in values.items()}
        for outputs in (self.rule._outputs, *self.later_outputs):
            if _describes(outputs, values, valid):
                return outputs
        found = None if is_tracing() else self._probe(module, call, axes)
        if found is None or not _describes(found, values, valid):
            raise refusals.unexpected(values, valid, is_tracing())
        self.later_outputs.append(found)
        return found

    def _as_stated(self, y: Any, axes: tuple[int, ...], rank: int, valid: Any) -> Output:
        """Under a rule that was written by hand."""
        if not isinstance(y, Tensor):
            return Output(None, (), False)
        own = matching_axes(axes, rank, y.dim()) or ()
        scales = self.rule._scales * (len(axes) // len(self.rule._scales))
        stated = tuple([OutputAxis(axis, place, scales[place]) for place, axis in enumerate(own)])
        is_batch = 0 in own and 0 not in axes
        fits = not is_batch and _agrees(Output(y.dim(), stated, False), y, valid)
        return Output(y.dim(), stated if fits else (), False)

    def _probe(self, module: nn.Module, call: Call, axes: tuple[int, ...]) -> Outputs | None:
        """The outputs of a call at a valid size."""
        prober, rule = Prober(module, self.method, call, axes, self._followers(call)), self.rule
        groups = [(i,) for i in range(len(axes)) if i not in (*rule._fixed, *rule._tied)]
        with leaving_no_trace():
            shapes = prober.trace_at(prober.sizes).shapes
            if shapes is None:
                return None
            growth = Growth(prober, prober.sizes, shapes)
            for group in groups + [rule._tied] * bool(rule._tied):
                multiple = rule._classes(len(axes))[group[0]][0]
                # A new output may be coarser than those that the rule was found from.
                slopes = growth.measure(group, 32 * multiple if multiple < 32 else 2 * multiple)
                if (slopes := slopes or growth.measure(group, multiple)) is None:
                    return None
                growth.slopes[group] = slopes
        return growth.outputs()

    def _lets_through(self, path: str, result: Any) -> bool:
        if isinstance(self.uncropped, bool):
            return self.uncropped
        # A named tuple's field may be given by its index.
        fields = getattr(result, "_fields", ())
        by_index = [name for i, name in enumerate(fields) if f"{i}" in self.uncropped]
        return any(is_within(path, name) for name in (*self.uncropped, *by_index))

    def _check_for_nan(self, first: Tensor, result: Any, cropped: Any) -> None:
        """Once, since it waits for a GPU."""
        if is_tracing() or self.has_padded or first.is_meta:
            return
        whole = tensors_of(result)
        for path, y in tensors_of(cropped).items():
            y = (
                whole[path] if y.requires_grad else y
            )  # NaN that is cropped still reaches gradients.
            is_spoilt = not y.is_sparse and y.numel() and (y.isnan().any() or y.isinf().all())
            if is_spoilt and torch.isfinite(first).all():
                raise refusals.made_nan(path, self.fill)
        self.has_padded = True


def _has_shape(x: Tensor, shape: tuple[int, ...] | None) -> bool:
    if shape is None or len(shape) != x.dim() - 1:
        return False
    return all(known(a == b) for a, b in zip(x.shape[1:], shape, strict=True))


def _can_crop(output: Output, padded: Sequence[int]) -> bool:
    # Not `in`, which is wrong in torch 2.6 where `dynamic=True` has made the places symbolic.
    return all(any(True for each in output.axes if each.place == place) for place in padded)


def _describes(outputs: Outputs, values: dict[str, Any], valid: Any) -> bool:
    return all(path in outputs and _agrees(outputs[path], y, valid) for path, y in values.items())


def _agrees(output: Output, y: Any, valid: Any) -> bool:
    if not isinstance(y, Tensor):
        return output.rank is None
    return output.rank == y.dim() and not any(
        known(y.shape[each.axis] != each.scale.at(valid[each.place])) for each in output.axes
    )
