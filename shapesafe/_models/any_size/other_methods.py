"""Guards the methods that `any_size` was not given, such as `encode` beside `forward`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..._align.size_rule import SizeRule, axes_of
from ..._runtime.errors import ShapeError
from ..wrap import Order, layers_of
from . import refusals
from .calls import Call, parameter_names
from .growth import probe_outputs
from .layer import AnySize, can_run_trial, is_inside_any_size
from .probed import ProbedRule
from .probes import Prober, Sizes
from .value_checks import uses_all_input


@dataclass(eq=False)
class OtherMethod:
    """The layer that raises where a method would lose part of its input. Pickles name it."""

    method: str
    names: tuple[str, ...]
    rule: SizeRule
    losses: dict[Any, bool] = field(default_factory=dict)  # By the kind of call and its remainders.
    order = Order.ANY_SIZE

    def run(self, module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not is_inside_any_size(module):
            self._check(module, Call(self.names, args, kwargs))
        return inner(*args, **kwargs)

    def _check(self, module: nn.Module, call: Call) -> None:
        tensors, rule = call.tensors(), self.rule
        if not tensors or rule._fixed or not can_run_trial(first := call.input()):
            return
        if isinstance(rule, ProbedRule) and first.dim() != rule._rank:
            return
        try:
            axes = axes_of(first.shape, rule.dims)
            sizes = tuple(first.shape[axis] for axis in axes)
            valid = sizes if rule._surely_takes(sizes) else rule.next(sizes)
        except ShapeError:  # This method takes something other than the model's input.
            return
        if valid == sizes or not first.numel():
            return
        key = call.kind(tensors), *(new - old for new, old in zip(valid, sizes, strict=True))
        if key not in self.losses:
            prober = Prober(module, self.method, call, axes, {}, is_alone=True)
            self.losses[key] = _loses_input(prober, rule, valid)
        if self.losses[key]:
            raise refusals.other_method(type(module).__name__, self.method, sizes, valid)


def guards_for(module: nn.Module, rule: SizeRule) -> list[tuple[nn.Module, str, OtherMethod]]:
    """Return a layer for each method that takes the input of `forward`, and is not yet padded."""
    seen = rule._methods if isinstance(rule, ProbedRule) else ()
    return [
        (module, name, OtherMethod(name, parameter_names(getattr(module, name)), rule))
        for name in dict.fromkeys([*seen, "encode"])
        if callable(getattr(type(module), name, None))
        and not any(isinstance(layer, AnySize) for layer in layers_of(module).get(name, ()))
    ]


def _loses_input(prober: Prober, rule: SizeRule, valid: Sizes) -> bool:
    """True if the call would work at the `valid` sizes, but here fails, or rounds down."""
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
