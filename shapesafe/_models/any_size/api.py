"""Defines `size_rule` and `any_size`, and checks their arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..._align.options import Axes, parse_options
from ..._align.size_rule import SizeRule, axes_of, parse_dims
from ..._runtime.errors import ShapeError
from ..._runtime.fills import Number
from ..._runtime.trees import Args, Function, Kwargs
from ..wrap import parameter_names, wrap
from . import errors
from .arguments import Arguments, Follow, find_followers, method_of
from .layer import AnySizeLayer, UnpaddedCalls, guards_for
from .probe import Prober
from .search import ProbedRule
from .value_checks import find_faults


def size_rule(
    fn: Function, /, *args: object, dims: Axes | None = None, follow: Follow = (), **kwargs: Any
) -> SizeRule:
    """Find the sizes at which a model runs, and the scale of each output, from a call that works.

    It probes a copy, on the meta device where it can. The model does not change.

    Args:
        fn: A module, or one of its methods.
        *args: The call's arguments. Its first tensor is the input.
        dims: The input's axes that may change. The default is axis 2 and up, from rank 4.
        follow: The names of further arguments that grow with the input, or a mapping from each
            name to its fill. Each is padded at its own scale. One that goes to `*args` is named by
            its position, as in "1".
        **kwargs: The call's keyword arguments.

    Raises:
        ShapeError: The call fails, or `dims` is needed.
        TypeError: `fn` is no module or method.

    Examples:
        >>> print(size_rule(torch.nn.PixelUnshuffle(8), torch.ones(1, 3, 16, 16)))
        Valid sizes on axes 2, 3: 8k.
        The output has size n/8 on axes 2, 3.
    """
    return find_rule(prober_for("size_rule", fn, args, kwargs, dims, follow))


def any_size(
    fn: Function,
    rule: object = None,
    *args: object,
    dims: Axes | None = None,
    follow: Follow = (),
    fill: Number | str | None = None,
    uncropped: bool | str | int | Sequence[str | int] = (),
    **kwargs: Any,
) -> nn.Module:
    """Make a model take any size: pad its input at the end, and crop each output at its own scale.

    It changes the module in place, and returns it. `unpatch` undoes that. At a valid size a call is
    untouched. Given an example, so is any call that is already right. A call that padding would
    make wrong raises a `ShapeError`.

    Args:
        fn: A module, or one of its methods.
        rule: A `SizeRule`, or the first argument of a call that works.
        *args: That call's further arguments.
        dims: As in `size_rule`.
        follow: As in `size_rule`.
        fill: What the padding holds: a number, "replicate" or "reflect". The default reflects a
            floating input that has two or more axes in `dims`, and is 0 otherwise. An argument in
            `follow` gets its default in the same way.
        uncropped: The outputs to return as they are: keys, attributes or indices, dotted when
            nested. True stands for all whose shape cannot be cropped.
        **kwargs: That call's keyword arguments.

    Raises:
        ShapeError: The example fails, or `dims` is needed.
        TypeError: `fn` is no module or method, or there is neither a rule nor an example.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.PixelUnshuffle(8), torch.nn.PixelShuffle(8))
        >>> any_size(model, torch.ones(1, 3, 16, 16))(torch.ones(1, 3, 13, 21)).shape
        torch.Size([1, 3, 13, 21])
    """
    module, method = method_of("any_size", fn)
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("A TorchScript model cannot be changed. Put it in an nn.Sequential first.")
    if fill is not None:
        parse_options(None, None, None, "start", fill, None, None, False)
    names, paths = parameter_names(getattr(module, method)), _parse_uncropped(uncropped)
    if isinstance(rule, SizeRule):
        if args or kwargs or dims is not None or follow:
            raise TypeError(
                "any_size() takes a SizeRule or an example call, not both. With a rule, dims= and "
                "follow= go to SizeRule() or size_rule()."
            )
        layer = AnySizeLayer(method, names, rule, fill, paths)
    else:
        args = () if rule is None and not args else (rule, *args)
        if not Arguments(names, args, kwargs).tensors():
            raise TypeError(
                f"any_size() needs a SizeRule, or a call that works, but got no tensor and "
                f"rule={rule!r}. For a multiple, pass SizeRule(32)."
            )
        prober = prober_for("any_size", fn, args, kwargs, dims, follow)
        rule = find_rule(prober)
        unpadded = UnpaddedCalls.sample(prober, rule)
        layer = AnySizeLayer(
            method, names, rule, fill, paths, unpadded=unpadded, faults={**rule._faults}
        )
    wrap([(module, method, layer), *(guards_for(module, rule) if method == "forward" else [])])
    return module


def find_rule(prober: Prober) -> ProbedRule:
    """Trace the example, search for the valid sizes round it, and check its values."""
    _, error, trace = prober.trace_at(prober.sizes)
    if error is not None:
        raise errors.example_failed(prober.sizes, error) from error
    rule = ProbedRule(prober, prober.sizes, trace)
    faults = find_faults(prober, rule, rule.next(prober.sizes))
    if faults is not None:  # A graph cannot check values, and so relies on these.
        rule._faults = {(prober.kind, prober.module.training): faults}
    return rule


def prober_for(
    function: str, fn: object, args: Args, kwargs: Kwargs, dims: Axes | None, follow: Follow
) -> Prober:
    """Return the prober for a call that was passed to the public `function`."""
    module, method = method_of(function, fn)
    call = Arguments(parameter_names(getattr(module, method)), args, kwargs)
    first = call.input()
    if not first.numel():
        raise ShapeError(f"The input of shape {tuple(first.shape)} is empty. Pass one with data.")
    axes = axes_of(first.shape, parse_dims(dims))
    return Prober(module, method, call, axes, find_followers(call, axes, follow))


def _parse_uncropped(given: object) -> bool | tuple[str, ...]:
    if isinstance(given, bool):
        return given
    names = given if isinstance(given, (list, tuple, set, frozenset)) else [given]
    if not all(type(name) in (str, int) for name in names):
        raise TypeError(f"uncropped takes keys, attributes or indices, or True, not {given!r}.")
    return tuple([str(name) for name in names])
