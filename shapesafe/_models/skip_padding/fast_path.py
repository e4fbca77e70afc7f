"""Gives `nn.TransformerEncoder` the zeros on its padding that torch's fast path gives it.

Torch leaves that path for packed tokens, and under the modes of a trial.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from ..wrap import original_class
from .packed import Packed, tokens_of


def zeroed_padding(module: nn.TransformerEncoder, args: Any, kwargs: Any) -> Tensor | None:
    """Return the padding mask of a call that the unwrapped module would run on nested tensors."""
    kind: Any = original_class(type(module))
    if kind.forward is not nn.TransformerEncoder.forward:
        return None
    given = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
    source, padding, layer = given["src"], given.get("src_key_padding_mask"), module.layers[0]
    tensors = itertools.chain([source], layer.parameters())
    if (
        padding is None
        or given.get("mask") is not None
        or not getattr(module, "use_nested_tensor", False)
        or not torch.backends.mha.get_fastpath_enabled()
        or layer.training
        or source.is_nested
        or source.ndim != 3
        or source.device.type not in ("cpu", "cuda", "xpu")
        or torch.is_autocast_enabled()
        or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    ):
        return None
    padding = (tokens_of(padding).unpacked() if type(padding) is Packed else padding) != 0
    is_on_the_right = not (padding[:, :-1] & ~padding[:, 1:]).any()
    return padding if is_on_the_right else None


def with_zeros(encoder: Any, output: Tensor, padding: Tensor) -> Tensor:
    """Return the output with zeros on its padding, or with what the final norm makes of zeros."""
    zeros = output.new_zeros(1, 1, output.shape[-1])
    fill = zeros if encoder.norm is None else encoder.norm.forward(zeros)
    return torch.where(padding[..., None], fill, output)
