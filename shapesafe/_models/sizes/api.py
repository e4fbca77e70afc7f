"""`size_rule` and `any_size`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._align.options import Axes, parse_options
from ..._align.rule import SizeRule, axes_of, parse_dims
from ..._runtime.errors import ShapeError
from ..._runtime.fills import Number
from ..wrapping import wrap
from . import refusals
from .calls import Call, Follow, find_followers, method_of, parameter_names
from .copies import leaving_no_trace
from .layer import AnySize
from .probed import ProbedRule
from .probes import Prober


def size_rule(
    fn: Callable[..., Any],
    /,
    *args: Any,
    dims: Axes | None = None,
    follow: Follow = (),
    **kwargs: Any,
) -> SizeRule:
    """Find the sizes at which a model runs, and the scale of each output, from a call that works.

    It probes a copy, on the meta device where it can. The model does not change.

    Args:
        fn: A module, or one of its methods.
        *args: The call's arguments. Its first tensor is the input.
        dims: The input's axes that may change. The default is axis 2 and up, from rank 4.
        follow: The names of further arguments that grow with the input, or a mapping from each
            name to its fill.
        **kwargs: The call's keyword arguments.

    Raises:
        ShapeError: The call fails, or `dims` is needed.
        TypeError: The model cannot be copied.

    Examples:
        >>> print(size_rule(torch.nn.PixelUnshuffle(8), torch.ones(1, 3, 16, 16)))
        Valid sizes on axes 2, 3: 8k.
        The output has size n/8 on axes 2, 3.
    """
    prober = prober_for("size_rule", fn, args, kwargs, dims, follow)
    with leaving_no_trace():
        _, error, trace = prober.trace_at(prober.sizes)
        if error is not None:
            raise refusals.example_failed(prober.sizes, error) from error
        assert trace is not None
        return ProbedRule(prober, prober.sizes, trace)


def any_size(
    fn: Callable[..., Any],
    rule: SizeRule | Tensor,
    *,
    fill: Number | str = 0,
    uncropped: bool | str | int | Sequence[str | int] = (),
) -> nn.Module:
    """Make a model take any size: pad its input at the end, and crop each output at its own scale.

    It changes the module in place, and returns it. `unpatch` undoes that. At a valid size a call is
    untouched. After padding, an output that cannot be cropped raises a `ShapeError`.

    Args:
        fn: A module, or one of its methods.
        rule: A `SizeRule`, or an input that works, from which `size_rule` finds one.
        fill: What the padding holds: a number, "replicate" or "reflect".
        uncropped: The outputs to return as they are: keys, attributes or indices, dotted when
            nested. True stands for all that cannot be cropped.

    Raises:
        ShapeError: The example fails, or has under four axes. Pass `size_rule(..., dims=...)`.
        TypeError: `fn` is no module or method, or cannot be copied for probing.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.PixelUnshuffle(8), torch.nn.PixelShuffle(8))
        >>> any_size(model, torch.ones(1, 3, 16, 16))(torch.ones(1, 3, 13, 21)).shape
        torch.Size([1, 3, 13, 21])
    """
    module, method = method_of("any_size", fn)
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("A TorchScript model cannot be changed. Put it in an nn.Sequential first.")
    parse_options(None, None, None, "start", fill, None, None, False)
    paths = _parse_uncropped(uncropped)
    if isinstance(rule, Tensor):
        if rule.dim() < 4:
            raise ShapeError(
                f"The example has shape {tuple(rule.shape)}, which does not show the axes that may "
                "change. Name them: any_size(model, size_rule(model, example, dims=-1)) for "
                "(B, C, T), dims=1 for (B, T, C), or dims=(-2, -1) for an image with no batch axis."
            )
        rule = size_rule(fn, rule)
    elif not isinstance(rule, SizeRule):
        raise TypeError(
            f"rule must be a SizeRule or an example tensor, not {type(rule).__name__}. For a "
            "multiple, pass SizeRule(32). For several arguments, pass size_rule(model, *args)."
        )
    names = parameter_names(getattr(module, method))
    wrap([(module, method, AnySize(method, names, rule, fill, paths))])
    return module


def prober_for(
    function: str, fn: Any, args: Any, kwargs: Any, dims: Axes | None, follow: Follow
) -> Prober:
    module, method = method_of(function, fn)
    call = Call(parameter_names(getattr(module, method)), args, kwargs)
    first = call.input()
    if not first.numel():
        raise ShapeError(f"The input of shape {tuple(first.shape)} is empty. Pass one with data.")
    axes = axes_of(first.shape, parse_dims(dims))
    return Prober(module, method, call, axes, find_followers(call, axes, follow))


def _parse_uncropped(given: Any) -> bool | tuple[str, ...]:
    if isinstance(given, bool):
        return given
    names = given if isinstance(given, (list, tuple, set, frozenset)) else [given]
    if not all(type(name) in (str, int) for name in names):
        raise TypeError(f"uncropped takes keys, attributes or indices, or True, not {given!r}.")
    return tuple([str(name) for name in names])
