"""Puts the layers of `skip_padding` on a model."""

import inspect
import itertools

import torch
from torch import nn

from ..._runtime.trees import Function
from ..find_mask import masks_among
from ..wrap import Model, check_mask_function, check_module, inner_model, wrap
from .experts import EXPERTS_PARAMETERS
from .history import History
from .layer import SkipLayer, skip_layers


def skip_padding(model: Model, *, mask: Function | None = None, check: bool = True) -> Model:
    """Make a padded batch cost what its real tokens cost. It changes the model in place.

    Real tokens get the same outputs, and training the same loss and gradients. A model that reads
    its padding runs padded. Outputs on padding are finite and depend on their own row alone, but
    differ from the original's, so code that computes with them raises a `RuntimeError`. Dropout
    draws other numbers, so a seeded run does not repeat a padded one.

    Args:
        model: A `torch.nn.Module`. Masks are found by name, in its arguments and its submodules':
            `attention_mask`, `lengths`, and the inverted `*padding_mask`.
        mask: For other models, a function of `forward`'s arguments. It gives lengths, or a
            `(batch, time)` mask that is True on real tokens, for the first tensor argument.
        check: Whether to guard against code that reads the padding. Each new kind of call first
            runs up to three more forward passes, and runs padded, with a warning, if they differ.
            The outputs of that call are followed into the caller, and each backward is watched.

    Raises:
        TypeError: `model` is no module or is TorchScript, or `mask` is no function.
        ShapeError: In a later call, the result of `mask` does not fit the tokens.

    Examples:
        >>> layer = torch.nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()
        >>> x, padding = torch.rand(4, 40, 16), length_mask([40, 9, 5, 12], 40, invert=True)
        >>> expected = layer(x, src_key_padding_mask=padding)
        >>> found = skip_padding(layer)(x, src_key_padding_mask=padding)
        >>> torch.allclose(found[~padding], expected[~padding], atol=1e-5)
        True
    """
    check_module("skip_padding", model)
    check_mask_function(mask, "lambda tokens, *others: tokens != 0")
    if not isinstance(check, bool):
        raise TypeError(f"check must be True or False, not {check!r}.")
    root = inner_model(model)
    if isinstance(root, torch.jit.ScriptModule):
        raise TypeError("A TorchScript model runs no Python, so its padding cannot be skipped.")
    modules = {
        name: m for name, m in root.named_modules() if not isinstance(m, torch.jit.ScriptModule)
    }
    tables = {id(m.weight) for m in modules.values() if isinstance(m, nn.Embedding)}
    weights = sum(
        x.numel() for x in root.parameters() if id(x) not in tables and not nn.parameter.is_lazy(x)
    )
    history = History(mask, check, weights, len(modules))
    layers = []
    for name, module in modules.items():
        parameters = _parameters(module)
        if not name or masks_among(parameters) or parameters == EXPERTS_PARAMETERS:
            time_first = not getattr(module, "batch_first", _is_batch_first(module))
            was_given = any(layer.is_model for layer in skip_layers([module]))
            layer = SkipLayer(history, name, parameters, time_first, was_given=was_given)
            layers.append((module, "forward", layer))
    wrap(layers)
    return model


def _parameters(module: nn.Module) -> tuple[str, ...]:
    """Return the names of `forward`'s parameters, with those that may be positional first."""
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except ValueError:  # A builtin.
        return ()
    # A name after `*args` would be taken for that of a positional argument.
    named = itertools.takewhile(lambda p: p.kind is not p.VAR_POSITIONAL, parameters)
    return tuple(p.name for p in named if p.kind is not p.VAR_KEYWORD)


def _is_batch_first(module: nn.Module) -> bool:
    """Return False for a layer of torch's in which the attention takes the time first."""
    if not type(module).__module__.startswith("torch."):
        return True
    return all(getattr(inside, "batch_first", True) for inside in module.modules())
