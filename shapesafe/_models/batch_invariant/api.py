"""Checks the options of `batch_invariant`, and puts its layer on a model."""

import torch

from ..._align.options import Axes
from ..._align.size_rule import parse_dims
from ..wrap import Model, check_mask_function, check_module, inner_model, parameter_names, wrap
from .layer import BatchInvariant
from .masks import MaskFunction


def batch_invariant(
    model: Model, *, mask: MaskFunction | None = None, dims: Axes | None = None
) -> Model:
    """Give each sample of a padded batch the result that it would get alone.

    It changes the model in place. The model runs once for each group of samples of one size,
    without their padding. Its outputs are padded again with zeros, on the input's side. An output
    axis that keeps its input's length gets the input's width. Any other gets the longest sample's.
    What `forward` stores on the model from its samples is put together in the same way.

    Args:
        model: A `torch.nn.Module`. Masks are found by name among its arguments: `attention_mask`,
            `pixel_mask`, `lengths`, and the inverted `*padding_mask`.
        mask: For other models, a function of `forward`'s arguments. It describes the first tensor
            argument, and returns lengths, each sample's sizes, a `Padding`, or a mask that is True
            on real positions. None means that the batch has no padding.
        dims: The padded axes of the first tensor argument. By default they are those that fit the
            mask.

    Raises:
        TypeError: `model` is no module or is TorchScript, or `mask` is no function.
        ShapeError: A later call has no mask, passes a cache, or has a batch norm in training mode.
            Or an output or a stored value has no batch axis, as a loss has none. Or the axes are
            in doubt.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Conv1d(1, 4, 3), torch.nn.AdaptiveAvgPool1d(1))
        >>> short, long = torch.rand(1, 5) + 1, torch.rand(1, 9) + 1
        >>> alone = model(short[None])
        >>> model = batch_invariant(model, mask=lambda x: x != 0)
        >>> torch.allclose(model(collate([short, long])[0])[0], alone[0])
        True
    """
    check_module("batch_invariant", model)
    check_mask_function(mask, "lambda x, sizes: sizes")
    root = inner_model(model)
    if isinstance(root, torch.jit.ScriptModule):
        raise TypeError(
            "A TorchScript model runs no Python, so batch_invariant cannot change it. Call it "
            "from the forward of an ordinary module, and pass that module."
        )
    wrap([(root, "forward", BatchInvariant(parameter_names(root.forward), mask, parse_dims(dims)))])
    return model
