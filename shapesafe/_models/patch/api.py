"""`patch`: puts a model's calls under the mode that fixes its joins."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..._align.options import parse_options
from ..wrap import Layer, Model, check_module, layers_of, original_class, wrap
from .layer import Settings, Suspension

_OPTIONS = {
    "like": None,
    "size": None,
    "dims": None,
    "anchor": "center",
    "fill": "replicate",
    "resize": None,
    "align_corners": False,
    "tolerance": None,
}

# Under any mode these leave their fused paths, and their results change in the last bits.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def patch(model: Model, **options: Any) -> Model:
    """Make a model fix its own `cat`, `stack` and `+`, with `cat`'s options. Changes it in place.

    A call that torch accepts is left alone. Each call site that is fixed warns once. With
    `fast_resize=True`, the model's own `F.interpolate` calls run on shapesafe's kernels too.

    Args:
        model: A `torch.nn.Module`. Its submodules are patched too.
        **options: `fast_resize`, and `cat`'s options except `like`. `size` is "min" or "max".

    Raises:
        TypeError: `model` is no module or is TorchScript, or an option is unknown.
        ValueError: An option has a wrong value.

    Examples:
        >>> class Join(torch.nn.Module):
        ...     def forward(self, up, skip):
        ...         return torch.cat([up, skip], 1)
        >>> patch(Join())(torch.ones(1, 2, 16, 16), torch.ones(1, 2, 15, 15)).shape
        torch.Size([1, 4, 15, 15])
    """
    check_module("patch", model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("A TorchScript model runs no Python to patch. Patch it, then trace it.")
    fast_resize = options.pop("fast_resize", False)
    if not isinstance(fast_resize, bool):
        raise TypeError(f"fast_resize must be True or False, not {fast_resize!r}.")
    for name in options.keys() - _OPTIONS.keys():
        known = ", ".join([*_OPTIONS, "fast_resize"])
        raise TypeError(f"patch() has no option {name!r}. It takes {known}.")
    parsed = parse_options(**(_OPTIONS | options))
    if options.get("like") is not None or parsed.size not in (None, "min", "max"):
        raise ValueError('One size cannot suit every join of a model. Pass size="min" or "max".')
    settings = Settings(options, parsed.dims, set(), fast_resize)
    # Every module enters the mode itself, since checkpointing calls it again during backward.
    wrap(layer for module in model.modules() for layer in _layers_for(module, settings))
    return model


def _layers_for(module: nn.Module, settings: Settings) -> Iterator[tuple[nn.Module, str, Layer]]:
    """None for most of torch's own layers, which join nothing."""
    if isinstance(module, torch.jit.ScriptModule):
        return
    kind = original_class(type(module))
    is_fused = isinstance(module, _FUSED)
    if (
        not _is_torchs(kind.forward)  # type: ignore[attr-defined]
        or ("forward" in module.__dict__ and not is_fused)
        or (isinstance(module, nn.Upsample) and (settings.fast_resize or layers_of(module)))
    ):
        yield module, "forward", settings
    elif not _is_torchs(kind.__call__):
        yield module, "__call__", settings
    elif is_fused:
        yield module, "forward", Suspension()


def _is_torchs(method: Any) -> bool:
    return (getattr(method, "__module__", None) or "").startswith("torch.")
