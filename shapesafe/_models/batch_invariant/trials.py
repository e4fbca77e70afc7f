"""Runs trials whose results can be compared across batches, and measures how far they differ."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..._runtime.errors import ShapeError
from ..._runtime.torch_private import dispatch
from ..._runtime.trial import Trial, is_out_of_memory
from .arguments import NamedArguments

Function = TypeVar("Function", bound=Callable[..., Any])
Argument = TypeVar("Argument")
Result = TypeVar("Result")

# Larger values are masks, and would hide every difference if they set the scale.
_LARGEST_SCALE = 5000
_TOLERANCE = 1e-4  # Two results that are further apart than this differ by more than rounding.


class SteadyTrial:
    """Runs a copy of a model with dropout and other noise off. All else keeps its mode."""

    def __init__(self, model: nn.Module, device: str | None = None) -> None:
        with torch.inference_mode(False):
            self._trial = Trial(model, device)
        self.model = self._trial.model

    def method(self, method: Function) -> Function:
        """Return the copy's own version of the model, or of one of its methods."""
        return self._trial.copy(method)

    def run(self, function: Callable[..., Any], arguments: NamedArguments, *scopes: Any) -> Any:
        """Call `function` with a copy of the arguments."""
        needs_grad = torch.is_grad_enabled()
        # In inference mode, dropout would be one operator, and its draw could not be seen.
        with torch.inference_mode(False), torch.set_grad_enabled(needs_grad):
            copied = self._trial.copy(arguments)
            return self._trial.run(lambda: copied.pass_to(function), _MeanDraws(), *scopes)


def unless_it_fails(function: Callable[[Argument], Result], argument: Argument) -> Result | None:
    """Return `function(argument)`, or None if it raises. A lack of memory is still raised."""
    try:
        return function(argument)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None


def gap(expected: Tensor, found: Tensor) -> Tensor:
    """Return the largest difference, as a share of the largest value. It stays on the device."""
    if expected.shape != found.shape or not expected.numel():
        return torch.full((), 0.0 if expected.shape == found.shape else 1.0, device=found.device)
    if not (expected.is_floating_point() or expected.is_complex()):
        return (expected != found).any().float()
    dtype = torch.promote_types(expected.dtype, torch.float32)
    a, b = expected.detach().to(dtype), found.detach().to(dtype)
    sizes = a.abs().nan_to_num(0, math.inf)
    scale = sizes.masked_fill(sizes > _LARGEST_SCALE, 0).max()
    shares = (a - b).abs() / sizes.clamp(min=scale)
    is_same = (a == b) | (a.isnan() & b.isnan())
    return shares.nan_to_num(1, 1).masked_fill(is_same, 0).max().float()


def any_differs(pairs: list[tuple[list[Any], list[Any]]], like: Tensor) -> Tensor:
    """Return a flag on the device of `like`: whether a pair of results is further than rounding."""
    autocast, differs, flags = autocast_dtype(like), False, []
    for ours, theirs in pairs:
        differs |= len(ours) != len(theirs)
        for a, b in zip(ours, theirs, strict=False):
            if isinstance(a, Tensor) and isinstance(b, Tensor):
                dtypes = [x for x in (a.dtype, autocast) if x and x.is_floating_point]
                if a.is_cuda:  # TF32, which cuDNN uses by default, has float16's precision.
                    dtypes.append(torch.float16)
                tolerance = max([_TOLERANCE, *(2 * torch.finfo(x).eps for x in dtypes)])
                flags.append((gap(a, b) > tolerance).to(like.device))
            elif isinstance(a, float):
                differs |= not math.isclose(a, b, rel_tol=_TOLERANCE)
            else:
                differs |= bool(torch.as_tensor(a != b).any())
    return torch.stack([like.new_full((), differs, dtype=torch.bool), *flags]).any()


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return the dtype that autocast uses on the device of `x`, or None if it is off."""
    device = x.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


class _MeanDraws(dispatch.QuietMode):
    """Replaces each random draw by its mean, so that a sample's noise is the same in any batch.

    That turns dropout and stochastic depth off, since they divide their draw by its mean.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:  # The other ranks are not in this trial.
            raise ShapeError(
                "The model calls a collective, so one rank cannot run its samples alone. Use "
                "batch_invariant or explain on a submodule that calls none."
            )
        if func is torch.ops.aten.native_dropout.default:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return result
        schema = dispatch.schema_of(func)
        given = {argument.name: argument.default_value for argument in schema.arguments}
        given |= dict(zip(given, args, strict=False)) | (kwargs or {})
        name = schema.name.removeprefix("aten::").removesuffix("_like").rstrip("_")
        if name == "bernoulli":
            mean = given.get("p", args[0])
        elif name == "uniform":
            mean = (given["from"] + given["to"]) / 2
        elif name in ("rand", "randn", "normal"):
            mean = 0.5 if name == "rand" else given.get("mean", 0.0)
        else:
            return result
        return result.copy_(mean) if isinstance(mean, Tensor) else result.fill_(mean)
