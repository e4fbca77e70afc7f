"""Runs each call of a model under `any_size`. `PaddedCall.run` shows the stages."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..._align import fit
from ..._align.size_rule import SizeRule, axes_of
from ..._runtime.errors import ShapeError
from ..._runtime.symbolic import known
from ..._runtime.tensors import is_capturing
from ..._runtime.torch_private.tracing import is_recording
from ..._runtime.trees import Args, Function, Kwargs, is_within, tensors_of, values_of
from ..._runtime.trial import is_out_of_memory
from ..wrap import Order, call_with, layers_of, parameter_names
from . import errors
from .arguments import Arguments, CallKind, Fill, Sizes, fill_or_default, has_sizes_of
from .flow import Cause
from .outputs import Outputs, Shapes, crop_outputs, describes, shapes_of, stated_output
from .probe import Prober
from .search import ProbedRule, probe_outputs
from .value_checks import Fault, find_faults, uses_all_input

_CALL_FAULTS = (Cause.STATE, Cause.DROPPED, Cause.RESIZED, Cause.FRACTIONS)  # Of no one output.
_MOST_REMEMBERED = 4096


class _Thread(threading.local):
    current: "tuple[tuple[AnySizeLayer, nn.Module], ...]" = ()  # The calls that are running.


_thread = _Thread()


@dataclass(eq=False)
class AnySizeLayer:
    """Pads and crops the calls of one method, and keeps what earlier calls have shown."""

    method: str
    names: tuple[str, ...]
    rule: SizeRule
    fill: Fill
    uncropped: bool | tuple[str, ...]
    later_outputs: list[Outputs] = field(default_factory=list)  # Of calls unlike the example.
    has_padded: bool = False
    unpadded: "UnpaddedCalls | None" = None  # None if every call is padded.
    # What the check of values found, by the kind of call and whether the model was in training.
    faults: dict[tuple[CallKind, bool], tuple[Fault, ...]] = field(default_factory=dict)
    cropped: Outputs = field(default_factory=dict)  # The outputs of the first padded call.
    targets: dict[Sizes, tuple[Sizes, list[int]]] = field(default_factory=dict)  # Of `_target`.
    order = Order.ANY_SIZE

    def run(self, module: nn.Module, inner: Function, args: Args, kwargs: Kwargs) -> object:
        outer = _thread.current
        if any(layer is self and other is module for layer, other in outer):
            return inner(*args, **kwargs)  # The model calls itself.
        call = PaddedCall(self, module, Arguments(self.names, args, kwargs))
        return call_with(_thread, (*outer, (self, module)), call.run, inner)


class PaddedCall:
    """Takes one call of a model through the stages of `any_size`."""

    def __init__(self, layer: AnySizeLayer, module: nn.Module, given: Arguments) -> None:
        self.layer, self.rule, self.module, self.given = layer, layer.rule, module, given
        self.probed = layer.rule if isinstance(layer.rule, ProbedRule) else None
        self.input = x = given.input()
        if self.probed is not None and x.dim() != self.probed._rank:
            raise errors.other_rank(self.probed._rank, x)
        self.axes = axes_of(x.shape, self.rule.dims)
        shape = x.shape
        self.sizes = sizes = tuple([shape[axis] for axis in self.axes])
        # `places` holds the indices into `axes` of the sizes that are not valid.
        if torch.compiler.is_compiling() or {*map(type, sizes)} != {int}:
            self.valid, self.places = _target(self.rule, sizes)
        elif (remembered := layer.targets.get(sizes)) is not None:
            self.valid, self.places = remembered
        else:
            if len(layer.targets) > _MOST_REMEMBERED:
                layer.targets = {}
            self.valid, self.places = layer.targets[sizes] = _target(self.rule, sizes)

    def run(self, inner: Function) -> object:
        """Pad the arguments if they need it, run the model, and check and crop its outputs."""
        if not self._needs_padding():
            return inner(*self.given.args, **self.given.kwargs)
        padded = self._pad_arguments()
        faults = self._check_values(padded, self.kind)
        result = self._run_model(inner, padded)
        shapes = shapes_of(result)
        outputs = self._describe_outputs(padded, shapes)
        faults += self._check_batch_order(padded, outputs)
        to_crop = self._choose_crops(result, shapes, outputs, faults)
        cropped = crop_outputs(result, to_crop, self.sizes)
        if self.can_probe and not (self.layer.has_padded and self.layer.cropped):
            self._check_for_nan(result, cropped)
            self.layer.cropped = to_crop
        return cropped

    def _needs_padding(self) -> bool:
        """Return False for a call that is already right."""
        if len(self.places) == 0:
            return False
        self.tensors = self.given.tensors()
        self.kind, self.can_probe = self.given.kind(self.tensors), _can_run_trial(self.input)
        followers = {} if self.probed is None else self.probed._followers
        self.followers = {path: followers[path] for path in self.tensors if path in followers}
        if self._is_right_unpadded():
            return False
        if self.probed is not None and _wrong_fixed_sizes(self.probed, self.sizes):
            raise errors.fixed_size(self.probed, self.sizes)
        return True

    def _is_right_unpadded(self) -> bool:
        unpadded, rule = self.layer.unpadded, self.probed
        if unpadded is None or rule is None:
            return False
        if not self.can_probe:
            return unpadded.is_surely_needless(self.kind, rule, self.sizes)
        others = [x for path, x in list(self.tensors.items())[1:] if path not in self.followers]
        return unpadded.is_needless(self.kind, rule, self.sizes, others, self._try_unpadded)

    def _try_unpadded(self) -> bool:
        """Return True if a trial runs, uses all of the input, and gives the cropped shapes."""
        prober, sizes = self._prober(self.given), self.sizes
        if (shapes := prober.shapes_at(sizes)) is None:
            return False
        is_new_or_rounded = self._known_outputs(shapes, sizes) is None and not self.rule._fixed
        if is_new_or_rounded and (whole := prober.shapes_at(self.valid)) is not None:
            outputs = self._learn_outputs(prober.call_at(self.valid, self.given), whole)
            if outputs is None or not describes(outputs, shapes, sizes):
                return False
        return uses_all_input(prober, sizes, range(len(sizes)))

    def _pad_arguments(self) -> Arguments:
        """Pad the input and its followers. Raise if another argument has the input's sizes."""
        (name, first), *others = self.tensors.items()
        self.fill = fill = fill_or_default(first, len(self.axes), self.layer.fill)
        new, strays = {name: fit(first, self.valid, dims=self.axes, anchor="start", fill=fill)}, []
        constant = {} if self.probed is None else self.probed._others
        for path, x in others:
            if path in self.followers:
                self.followers[path].check(path, x, self.sizes)
                new[path] = self.followers[path].at(x, self.valid, self.layer.fill)
            elif has_sizes_of(x, first, self.axes) and not _has_shape(x, constant.get(path)):
                strays.append(path)
        padded = self.given.with_tensors(new)
        if strays:
            outputs = (self._probe_outputs(padded) or {}) if self.can_probe else {}
            lost = [path for path in outputs if not outputs[path].axes]
            raise errors.not_followed(strays, self.sizes, lost, self._states_fed_back())
        return padded

    def _check_values(self, padded: Arguments, kind: CallKind) -> list[Fault]:
        """Raise if padding would spoil the call, and return the faults of single outputs."""
        faults = [x for x in self._faults(padded, kind) if _overlap(x.places, self.places)]
        for fault in faults:
            if fault.cause in _CALL_FAULTS:
                raise errors.wrong_values(fault, self.sizes, self.valid, self._states_fed_back())
        return faults

    def _faults(self, padded: Arguments, kind: CallKind) -> Sequence[Fault]:
        """Find the faults once for each kind of call. A graph can only use those that are known."""
        key, found = (kind, self.module.training), self.layer.faults
        if not self.can_probe:
            for table in {} if self.probed is None else self.probed._faults, found:
                for each in key, (kind, not self.module.training):
                    if each in table:
                        return table[each]
            return ()
        if key not in found:
            prober = self._prober(padded)
            faults = find_faults(prober, self.rule, self.valid)
            is_offloaded = not (prober.has_values or self.input.is_meta)
            if faults is None and not is_offloaded:  # A later call may have the values to tell.
                return ()
            found[key] = faults or ()
        return found[key]

    def _run_model(self, inner: Function, padded: Arguments) -> object:
        try:
            return inner(*padded.args, **padded.kwargs)
        except (RuntimeError, ValueError, AssertionError) as error:
            if not is_out_of_memory(error) and (states := self._states_fed_back()):
                raise errors.cropped_state(states) from error
            raise

    def _describe_outputs(self, padded: Arguments, shapes: Shapes) -> Outputs:
        """Return a description that agrees with every output's rank and size."""
        if self.probed is None:
            of_input = self.axes, self.input.dim(), self.valid
            return {path: stated_output(self.rule, y, *of_input) for path, y in shapes.items()}
        if (outputs := self._learn_outputs(padded, shapes)) is None:
            raise errors.unexpected(shapes, self.valid, not self.can_probe)
        return outputs

    def _known_outputs(self, shapes: Shapes, sizes: Sizes) -> Outputs | None:
        assert self.probed is not None
        for outputs in self.probed._outputs, *self.layer.later_outputs:
            if describes(outputs, shapes, sizes):
                return outputs
        return None

    def _learn_outputs(self, padded: Arguments, shapes: Shapes) -> Outputs | None:
        """Describe these shapes at the valid sizes. Probe them if they are new."""
        if (outputs := self._known_outputs(shapes, self.valid)) is not None or not self.can_probe:
            return outputs
        outputs = self._probe_outputs(padded)
        if outputs is None or not describes(outputs, shapes, self.valid):
            return None
        self.layer.later_outputs.append(outputs)
        return outputs

    def _check_batch_order(self, padded: Arguments, outputs: Outputs) -> list[Fault]:
        """Check again if a first axis grows. One sample cannot show that it holds the batch too."""
        if not self.layer.later_outputs or known(self.input.shape[0] == 1):
            return []
        if not any(each.axis == 0 for output in outputs.values() for each in output.axes):
            return []
        return self._check_values(padded, (*self.kind, "several samples"))

    def _choose_crops(
        self, result: object, shapes: Shapes, outputs: Outputs, faults: Sequence[Fault]
    ) -> Outputs:
        """Return the outputs to crop. Raise for any other, unless `uncropped` names it."""
        sizes, valid, uncropped = self.sizes, self.valid, self.layer.uncropped
        if not shapes:
            raise errors.no_output(sizes, valid)
        asked = list(shapes)
        if not isinstance(uncropped, bool) and uncropped:
            # A named tuple's field may be given by its index.
            fields = enumerate(getattr(result, "_fields", ()))
            names = [*uncropped, *[name for i, name in fields if f"{i}" in uncropped]]
            asked = [path for path in asked if not any(is_within(path, x) for x in names)]
        to_crop = {path: outputs[path] for path in asked if outputs[path].has_places(self.places)}
        refused = [path for path in asked if path not in to_crop]
        if refused and uncropped is not True:
            raise errors.cannot_crop(self.rule, refused, values_of(result), outputs, sizes, valid)
        for fault in faults:
            if fault.path == "" and uncropped is True:  # A lone output has no other name.
                return {}
            if fault.path in to_crop:
                raise errors.wrong_values(fault, sizes, valid, {})
        return to_crop

    def _check_for_nan(self, result: object, cropped: object) -> None:
        """Raise if the first padded call made NaN. Later calls do not wait for a GPU to tell."""
        if self.layer.has_padded or self.input.is_meta:
            return
        whole = tensors_of(result)
        for path, y in tensors_of(cropped).items():
            if y.requires_grad:  # NaN that is cropped still reaches gradients.
                y = whole[path]
            is_spoilt = not y.is_sparse and y.numel() and (y.isnan().any() or y.isinf().all())
            if is_spoilt and torch.isfinite(self.input).all():
                raise errors.made_nan(path, self.fill)
        self.layer.has_padded = True

    def _states_fed_back(self) -> dict[str, str]:
        """Return the arguments that look like cropped outputs, with the path of each output."""
        return {
            name: path  # The last one wins, since a state comes after the result.
            for name, x in list(self.tensors.items())[1:]
            for path, output in self.layer.cropped.items()
            if name not in self.followers
            and output.fits(x.shape, self.sizes)
            and not output.fits(x.shape, self.valid)
        }

    def _prober(self, call: Arguments, is_alone: bool = True) -> Prober:
        tries_meta = self.probed is None or self.probed._runs_on_meta
        method = self.layer.method
        return Prober(self.module, method, call, self.axes, self.followers, tries_meta, is_alone)

    def _probe_outputs(self, padded: Arguments) -> Outputs | None:
        return probe_outputs(self._prober(padded, is_alone=False), self.rule)


@dataclass(eq=False)
class UnpaddedCalls:
    """Remembers which calls need no padding, although their sizes are not valid.

    Such a call already runs, reads all of its input, and has the shapes that the crop would give. A
    trial shows that. Sizes with the same remainders round alike, so few trials serve every size.
    """

    kind: CallKind  # The example's.
    never: tuple[int, ...]  # The places at which no sampled size was left alone.
    always: bool  # Whether every sampled size was.
    verdicts: dict[Hashable, bool] = field(default_factory=dict)

    @classmethod
    def sample(cls, prober: Prober, rule: ProbedRule) -> "UnpaddedCalls":
        """Try the remainders that a model which rounds up, rounds down or halves would take."""
        valid, always = rule.next(prober.sizes), not (rule._fixed or rule._tied)
        never: list[int] = []
        for group in rule._groups(len(valid)):
            multiple = rule._classes(len(valid))[group[0]][0]
            found = []
            for step in {1, multiple // 2, multiple - 1} - {0, multiple}:
                sizes = tuple(n + step if place in group else n for place, n in enumerate(valid))
                shapes = prober.shapes_at(sizes)
                fits = shapes is not None and describes(rule._outputs, shapes, sizes)
                found.append(fits and uses_all_input(prober, sizes, group))
            always = always and all(found)
            if found and not any(found) and not rule._others:  # Other arguments may be the cause.
                never += group
        return cls(prober.kind, tuple(never), always)

    def is_surely_needless(self, kind: CallKind, rule: ProbedRule, sizes: Sizes) -> bool:
        """Return True if the samples show that padding is needless. A graph can run no trial."""
        if rule._fixed and rule._others:  # Their sizes, and not the model, may fix the input's.
            return True
        is_small = any(known(n < least) for n, least in zip(sizes, rule.minimum, strict=True))
        return self.always and kind == self.kind and not is_small

    def is_needless(
        self,
        kind: CallKind,
        rule: ProbedRule,
        sizes: Sizes,
        others: Sequence[Tensor],
        trial: Callable[[], bool],
    ) -> bool:
        """Return True if this call needs no padding. Ask `trial` when that is not known."""
        rests: list[Hashable] = []
        is_plain = not (rule._fixed or rule._tied)
        for place, (multiple, remainder, least) in enumerate(rule._classes(len(sizes))):
            size = sizes[place]
            is_round = size >= least and place not in rule._fixed and place not in rule._tied
            if not is_round:
                rests.append((kind, place, size, None))
                is_plain = False
            elif size % multiple != remainder:
                if place in self.never and kind == self.kind:
                    return False
                rests.append((kind, place, size % multiple, multiple))
        # Axes round independently, so a remainder that was sound once is sound beside any other.
        if is_plain and all(self.verdicts.get(rest) for rest in rests):
            return True
        key = (*rests, *(x.shape for x in others))
        if (verdict := self.verdicts.get(key)) is None:
            verdict = trial()
            if len(self.verdicts) > _MOST_REMEMBERED:
                self.verdicts = {}
            self.verdicts.update(dict.fromkeys(rests if verdict and is_plain else [key], verdict))
        return verdict


@dataclass(eq=False)
class MethodGuard:
    """Guards a method that is not padded, such as `encode`, from losing part of its input."""

    method: str
    names: tuple[str, ...]
    rule: SizeRule
    losses: dict[Hashable, bool] = field(default_factory=dict)  # By kind of call and remainders.
    order = Order.ANY_SIZE

    def run(self, module: nn.Module, inner: Function, args: Args, kwargs: Kwargs) -> object:
        if not any(other is module for _, other in _thread.current):
            self._check(module, Arguments(self.names, args, kwargs))
        return inner(*args, **kwargs)

    def _check(self, module: nn.Module, call: Arguments) -> None:
        tensors, rule = call.tensors(), self.rule
        if not tensors or rule._fixed or not _can_run_trial(first := call.input()):
            return
        if isinstance(rule, ProbedRule) and first.dim() != rule._rank:
            return
        try:
            axes = axes_of(first.shape, rule.dims)
            sizes = tuple(first.shape[axis] for axis in axes)
            valid = rule.next(sizes)
        except ShapeError:  # This method takes something other than the model's input.
            return
        if valid == sizes or not first.numel():
            return
        key = call.kind(tensors), *(new - old for new, old in zip(valid, sizes, strict=True))
        if key not in self.losses:
            prober = Prober(module, self.method, call, axes, {}, is_alone=True)
            self.losses[key] = _loses_input(prober, rule, valid)
        if self.losses[key]:
            raise errors.other_method(type(module).__name__, self.method, sizes, valid)


def guards_for(module: nn.Module, rule: SizeRule) -> list[tuple[nn.Module, str, MethodGuard]]:
    """Return a layer for each method that takes the input of `forward`, and is not yet padded."""
    seen = rule._methods if isinstance(rule, ProbedRule) else ()
    return [
        (module, name, MethodGuard(name, parameter_names(getattr(module, name)), rule))
        for name in dict.fromkeys([*seen, "encode"])
        if callable(getattr(type(module), name, None))
        and not any(isinstance(layer, AnySizeLayer) for layer in layers_of(module).get(name, ()))
    ]


def _loses_input(prober: Prober, rule: SizeRule, valid: Sizes) -> bool:
    """Return True if the call would work at the `valid` sizes, but here fails, or rounds down."""
    call = prober.call_at(valid, prober.call)
    padded = Prober(prober.module, prober.method, call, prober.axes, {}, is_alone=True)
    if (outputs := probe_outputs(padded, rule)) is None:
        return False
    if (shapes := prober.trace_at(prober.sizes).shapes) is None:
        return True
    for path, output in outputs.items():
        if len(shape := shapes.get(path) or ()) == output.rank and any(
            shape[each.axis] < each.scale.at(prober.sizes[each.place]) for each in output.axes
        ):
            return True
    places = [place for place, size in enumerate(prober.sizes) if size != valid[place]]
    # A result with no axis to crop, such as a class, is what the user has always had.
    is_map = any(output.axes for output in outputs.values())
    return is_map and prober.has_values and not uses_all_input(prober, prober.sizes, places)


def _target(rule: SizeRule, sizes: Sizes) -> tuple[Sizes, list[int]]:
    """Return the sizes to pad to, and the places that differ. A wrong fixed size has no target."""
    if fixed := _wrong_fixed_sizes(rule, sizes):
        return sizes, fixed
    valid = rule.next(sizes)
    return valid, [place for place in range(len(sizes)) if not known(sizes[place] == valid[place])]


def _wrong_fixed_sizes(rule: SizeRule, sizes: Sizes) -> list[int]:
    """Return the places whose size is fixed, and is not the one given."""
    return [place for place in rule._fixed if known(sizes[place] != rule.minimum[place])]


def _can_run_trial(first: Tensor) -> bool:
    """Return False while a graph is recorded, which can neither run a trial nor wait for a GPU."""
    return not is_recording() and not is_capturing(first.device)


def _has_shape(x: Tensor, shape: Sizes | None) -> bool:
    """Return True if each sample of `x` has this shape."""
    if shape is None or len(shape) != x.dim() - 1:
        return False
    return all(known(a == b) for a, b in zip(x.shape[1:], shape, strict=True))


def _overlap(places: Sequence[int], others: Sequence[int]) -> bool:
    # Not `in`, which is wrong in torch 2.6 where `dynamic=True` has made the places symbolic.
    return any(True for place in places for other in others if place == other)
