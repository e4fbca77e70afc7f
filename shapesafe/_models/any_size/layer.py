"""What `any_size` does in each call: pad the input, run the model, check and crop each output."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..._align import fit
from ..._align.pad_collate import crop_end
from ..._align.size_rule import SizeRule, axes_of, matching_axes
from ..._runtime.symbolic import known
from ..._runtime.tensors import is_capturing
from ..._runtime.torch_private.tracing import is_recording
from ..._runtime.trees import is_within, map_values, tensors_of, values_of
from ..._runtime.trial import is_out_of_memory
from ..wrap import Order
from . import refusals
from .calls import Call, Follower, Kind, fill_for, has_sizes_of
from .flow import Cause
from .growth import Output, OutputAxis, Outputs, describes, probe_outputs
from .probed import ProbedRule
from .probes import Prober, Sizes, shapes_of
from .unpadded import Unpadded
from .value_checks import Fault, find_faults, uses_all_input

# No `uncropped` makes these right.
_CALL_FAULTS = (Cause.STATE, Cause.DROPPED, Cause.RESIZED, Cause.FRACTIONS)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running: tuple[tuple[AnySize, nn.Module], ...] = ()


_thread = _Thread()


@dataclass(eq=False)
class AnySize:
    """The layer that pads and crops. Pickles name it, and its fields."""

    method: str
    names: tuple[str, ...]
    rule: SizeRule
    fill: Any  # None for the default.
    uncropped: bool | tuple[str, ...]
    later_outputs: list[Outputs] = field(default_factory=list)  # Of calls unlike the example.
    has_padded: bool = False
    unpadded: Unpadded | None = None  # None if every call is padded.
    # What the check of values found, by the kind of call and whether the model was in training.
    faults: dict[tuple[Kind, bool], tuple[Fault, ...]] = field(default_factory=dict)
    cropped: Outputs = field(default_factory=dict)  # The outputs of the first padded call.
    order = Order.ANY_SIZE

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"faults": {}, "cropped": {}, **state})

    def run(self, module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer, mark = _thread.running, (self, module)
        if any(layer is self and other is module for layer, other in outer):
            return inner(*args, **kwargs)  # The model calls itself.
        try:
            try:
                _thread.running = (*outer, mark)
                return self._run(module, inner, args, kwargs)
            finally:
                _thread.running = outer
        finally:
            _thread.running = outer  # Ctrl-C may have stopped the first.

    def _run(self, module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call = Call(self.names, args, kwargs)
        first = call.input()
        axes = self._axes(first)
        sizes = tuple([first.shape[axis] for axis in axes])
        if not torch.compiler.is_compiling() and self.rule._surely_takes(sizes):
            return inner(*args, **kwargs)
        tensors = call.tensors()
        kind, can_probe = call.kind(tensors), can_run_trial(first)
        resized = [p for p in self.rule._fixed if known(sizes[p] != self.rule.minimum[p])]
        valid = None if resized else self.rule.next(sizes)
        padded = resized or [i for i in range(len(axes)) if not known(sizes[i] == valid[i])]  # type: ignore[index]
        if not padded or self._leaves_alone(module, call, tensors, kind, axes, sizes, can_probe):
            return inner(*args, **kwargs)
        if valid is None:
            raise refusals.fixed_size(self.rule, sizes)

        call = self._padded(module, call, tensors, axes, sizes, valid)
        faults = self._faults(module, call, kind, axes, valid, can_probe)
        faults = [fault for fault in faults if _overlap(fault.places, padded)]
        for fault in faults:
            if fault.cause in _CALL_FAULTS:
                raise refusals.spoilt(fault, sizes, valid, self._fed_back(tensors, sizes, valid))
        try:
            result = inner(*call.args, **call.kwargs)
        except (RuntimeError, ValueError, AssertionError) as error:
            if not is_out_of_memory(error) and (states := self._fed_back(tensors, sizes, valid)):
                raise refusals.cropped_state(states) from error
            raise

        shapes = shapes_of(result)
        outputs = self._outputs_of(module, call, axes, valid, shapes, can_probe)
        cropping = self._to_crop(result, shapes, outputs, faults, padded, sizes, valid)

        def crop(path: str, y: Any) -> Any:
            if path not in cropping:
                return y
            own = cropping[path].axes
            return crop_end(
                y, [a.axis for a in own], [a.scale for a in own], [sizes[a.place] for a in own]
            )

        cropped = map_values(crop, result)
        if can_probe and not (self.has_padded and self.cropped):
            self._check_for_nan(first, len(axes), result, cropped)
            self.cropped = cropping
        return cropped

    def _axes(self, first: Tensor) -> tuple[int, ...]:
        if isinstance(self.rule, ProbedRule) and first.dim() != self.rule._rank:
            raise refusals.other_rank(self.rule._rank, first)
        return axes_of(first.shape, self.rule.dims)

    def _followers(self, paths: Mapping[str, Tensor]) -> dict[str, Follower]:
        followers = self.rule._followers if isinstance(self.rule, ProbedRule) else {}
        return {path: followers[path] for path in paths if path in followers}

    def _prober(
        self, module: nn.Module, call: Call, axes: tuple[int, ...], is_alone: bool = True
    ) -> Prober:
        followers = self._followers(call.tensors())
        tries_meta = not isinstance(self.rule, ProbedRule) or self.rule._runs_on_meta
        return Prober(module, self.method, call, axes, followers, tries_meta, is_alone)

    def _leaves_alone(
        self,
        module: nn.Module,
        call: Call,
        tensors: dict[str, Tensor],
        kind: Kind,
        axes: tuple[int, ...],
        sizes: Sizes,
        can_probe: bool,
    ) -> bool:
        rule = self.rule
        if self.unpadded is None or not isinstance(rule, ProbedRule):
            return False
        if not can_probe:
            return self.unpadded.is_surely_needless(kind, rule, sizes)

        def trial() -> bool:
            prober = self._prober(module, call, axes)
            shapes = prober.shapes_at(sizes)
            if shapes is None:
                return False
            outputs = self._known_outputs(shapes, sizes)
            if outputs is None and not rule._fixed:  # They may be new, or only rounded.
                valid = rule.next(sizes)
                whole = prober.shapes_at(valid)
                if whole is not None:
                    at_valid = prober.call_at(valid, call)
                    outputs = self._described(module, at_valid, axes, valid, whole)
                    if outputs is None or not describes(outputs, shapes, sizes):
                        return False
            return uses_all_input(prober, sizes, range(len(sizes)))

        others = [x for path, x in list(tensors.items())[1:] if path not in rule._followers]
        return self.unpadded.is_needless(kind, rule, sizes, others, trial)

    def _padded(
        self,
        module: nn.Module,
        call: Call,
        tensors: dict[str, Tensor],
        axes: tuple[int, ...],
        sizes: Any,
        valid: Any,
    ) -> Call:
        (name, first), *others = tensors.items()
        fill = fill_for(first, len(axes), self.fill)
        new = {name: fit(first, valid, dims=axes, anchor="start", fill=fill)}
        followers, strays = self._followers(tensors), []
        suspects = self.rule._others if isinstance(self.rule, ProbedRule) else {}
        for path, x in others:
            if path in followers:
                followers[path].check(path, x, sizes)
                new[path] = followers[path].at(x, valid, self.fill)
            elif has_sizes_of(x, first, axes) and not _has_shape(x, suspects.get(path)):
                strays.append(path)
        call = call.with_tensors(new)
        if strays:
            outputs = (self._probe(module, call, axes) or {}) if can_run_trial(first) else {}
            lost = [path for path in outputs if not outputs[path].axes]
            raise refusals.not_followed(strays, sizes, lost, self._fed_back(tensors, sizes, valid))
        return call

    def _faults(
        self,
        module: nn.Module,
        call: Call,
        kind: Kind,
        axes: tuple[int, ...],
        valid: Any,
        can_probe: bool,
    ) -> Sequence[Fault]:
        """Check values once for each kind of call. A graph can only use what is known."""
        key = kind, module.training
        if not can_probe:
            found = self.rule._faults if isinstance(self.rule, ProbedRule) else {}
            other_mode = kind, not module.training
            for known_faults in found, self.faults:
                for each in key, other_mode:
                    if each in known_faults:
                        return known_faults[each]
            return ()
        if key not in self.faults:
            prober = self._prober(module, call, axes)
            faults = find_faults(prober, self.rule, valid)
            is_offloaded = not (prober.has_values or call.input().is_meta)
            if faults is None and not is_offloaded:  # A later call may have the values to tell.
                return ()
            self.faults[key] = faults or ()
        return self.faults[key]

    def _fed_back(self, tensors: dict[str, Tensor], sizes: Any, valid: Any) -> dict[str, str]:
        """Return the arguments that look like cropped outputs, with the path of each output."""
        followers, found = self._followers(tensors), {}
        for name, x in list(tensors.items())[1:]:
            paths = [
                path
                for path, output in self.cropped.items()
                if output.fits(x.shape, sizes) and not output.fits(x.shape, valid)
            ]
            if paths and name not in followers:
                found[name] = paths[-1]  # A state comes after the result.
        return found

    def _outputs_of(
        self,
        module: nn.Module,
        call: Call,
        axes: tuple[int, ...],
        valid: Any,
        shapes: Any,
        can_probe: bool,
    ) -> Outputs:
        """Return a description that agrees with every output's rank and size."""
        if not isinstance(self.rule, ProbedRule):
            rank = call.input().dim()
            return {path: self._as_stated(y, axes, rank, valid) for path, y in shapes.items()}
        outputs = self._known_outputs(shapes, valid)
        if outputs is None and can_probe:
            outputs = self._described(module, call, axes, valid, shapes)
        if outputs is None:
            raise refusals.unexpected(shapes, valid, not can_probe)
        return outputs

    def _known_outputs(self, shapes: Any, sizes: Any) -> Outputs | None:
        assert isinstance(self.rule, ProbedRule)
        for outputs in (self.rule._outputs, *self.later_outputs):
            if describes(outputs, shapes, sizes):
                return outputs
        return None

    def _described(
        self, module: nn.Module, call: Call, axes: tuple[int, ...], valid: Sizes, shapes: Any
    ) -> Outputs | None:
        """As `_known_outputs`, but outputs that are new are probed."""
        if (outputs := self._known_outputs(shapes, valid)) is not None:
            return outputs
        outputs = self._probe(module, call, axes)
        if outputs is None or not describes(outputs, shapes, valid):
            return None
        self.later_outputs.append(outputs)
        return outputs

    def _as_stated(self, shape: Any, axes: tuple[int, ...], rank: int, valid: Any) -> Output:
        """Describe an output under a rule that was written by hand."""
        if shape is None:
            return Output(None, (), False)
        own = matching_axes(axes, rank, len(shape)) or ()
        scales = self.rule._scales * (len(axes) // len(self.rule._scales))
        stated = tuple([OutputAxis(axis, place, scales[place]) for place, axis in enumerate(own)])
        is_batch = 0 in own and 0 not in axes
        fits = not is_batch and Output(len(shape), stated, False).fits(shape, valid)
        return Output(len(shape), stated if fits else (), False)

    def _probe(self, module: nn.Module, call: Call, axes: tuple[int, ...]) -> Outputs | None:
        """Describe the outputs of a call at a valid size."""
        return probe_outputs(self._prober(module, call, axes, is_alone=False), self.rule)

    def _to_crop(
        self,
        result: Any,
        shapes: Any,
        outputs: Outputs,
        faults: Sequence[Fault],
        padded: Sequence[int],
        sizes: Any,
        valid: Any,
    ) -> Outputs:
        """Return the outputs to crop. Each other one must have been let through."""
        if not shapes:
            raise refusals.no_output(sizes, valid)
        names = self._named_uncropped(result)
        asked = [path for path in shapes if not any(is_within(path, name) for name in names)]
        cropping = {path: outputs[path] for path in asked if _can_crop(outputs[path], padded)}
        refused = [path for path in asked if path not in cropping]
        if refused and self.uncropped is not True:
            values = values_of(result)
            raise refusals.cannot_crop(self.rule, refused, values, outputs, sizes, valid)
        for fault in faults:
            if fault.path == "" and self.uncropped is True:  # A lone output has no other name.
                return {}
            if fault.path in cropping:
                raise refusals.spoilt(fault, sizes, valid, {})
        return cropping

    def _named_uncropped(self, result: Any) -> Sequence[str]:
        if isinstance(self.uncropped, bool):
            return ()
        # A named tuple's field may be given by its index.
        fields = getattr(result, "_fields", ())
        by_index = [name for i, name in enumerate(fields) if f"{i}" in self.uncropped]
        return *self.uncropped, *by_index

    def _check_for_nan(self, first: Tensor, axis_count: int, result: Any, cropped: Any) -> None:
        """Check only once, since it waits for a GPU."""
        if self.has_padded or first.is_meta:
            return
        whole = tensors_of(result)
        for path, y in tensors_of(cropped).items():
            if y.requires_grad:  # NaN that is cropped still reaches gradients.
                y = whole[path]
            is_spoilt = not y.is_sparse and y.numel() and (y.isnan().any() or y.isinf().all())
            if is_spoilt and torch.isfinite(first).all():
                raise refusals.made_nan(path, fill_for(first, axis_count, self.fill))
        self.has_padded = True


def is_inside_any_size(module: nn.Module) -> bool:
    """True if this thread is in a call of `module` that `any_size` has already seen."""
    return any(other is module for _, other in _thread.running)


def can_run_trial(first: Tensor) -> bool:
    """True unless a graph is being recorded, which can neither run a trial nor wait for a GPU."""
    return not is_recording() and not is_capturing(first.device)


def _has_shape(x: Tensor, shape: tuple[int, ...] | None) -> bool:
    if shape is None or len(shape) != x.dim() - 1:
        return False
    return all(known(a == b) for a, b in zip(x.shape[1:], shape, strict=True))


def _overlap(places: Sequence[int], others: Sequence[int]) -> bool:
    # Not `in`, which is wrong in torch 2.6 where `dynamic=True` has made the places symbolic.
    return any(True for place in places for other in others if place == other)


def _can_crop(output: Output, padded: Sequence[int]) -> bool:
    return all(any(True for each in output.axes if each.place == place) for place in padded)
