"""Follows sequence lengths through convolutions and pooling."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._kernels.span.plan import UNLIMITED, Rows
from .._kernels.span.reference import checked
from .._runtime.errors import ShapeError
from .arguments import Integers, as_int, as_integers
from .spans import check_rows, is_readable

Layer = nn.Module | tuple[int, int, int]

_SLIDING = {
    getattr(nn, f"{kind}{rank}d"): rank
    for kind in ("Conv", "ConvTranspose", "MaxPool", "AvgPool", "LPPool")
    for rank in (1, 2, 3)
}
_ADAPTIVE = {
    getattr(nn, f"Adaptive{kind}Pool{rank}d"): rank for kind in ("Avg", "Max") for rank in (1, 2, 3)
}
_KEEPING = tuple(
    getattr(nn, name)
    for name in """
        Identity Dropout Dropout1d Dropout2d Dropout3d AlphaDropout FeatureAlphaDropout
        BatchNorm1d BatchNorm2d BatchNorm3d SyncBatchNorm InstanceNorm1d InstanceNorm2d
        InstanceNorm3d LazyBatchNorm1d LazyBatchNorm2d LazyBatchNorm3d LazyInstanceNorm1d
        LazyInstanceNorm2d LazyInstanceNorm3d GroupNorm LayerNorm RMSNorm LocalResponseNorm
        ReLU ReLU6 LeakyReLU PReLU RReLU ELU SELU CELU GELU SiLU Mish Sigmoid LogSigmoid Tanh
        Hardtanh Hardsigmoid Hardswish Hardshrink Softshrink Tanhshrink Softplus Softsign
        Threshold Softmax Softmin LogSoftmax Softmax2d ChannelShuffle
    """.split()  # noqa: SIM905
)


def conv_lengths(lengths: Integers, *layers: Layer, dim: int | None = None) -> Tensor:
    """Return the int64 lengths that sequences have after these layers, as if each ran alone.

    A sequence that is empty, or too short for a kernel, comes out with length 0.

    Args:
        lengths: One for each sequence.
        *layers: Convolutions (transposed too), max, average and LP pooling, activations, norms,
            dropout, `nn.Sequential`s of those, or `(kernel, stride, padding)` tuples.
        dim: The time axis of a 2-D or 3-D layer's input.

    Raises:
        TypeError: A layer is of another kind, or is a subclass with its own `forward`.
        ValueError: A 2-D or 3-D layer has no `dim`.

    Examples:
        >>> conv_lengths([100, 50], (3, 2, 0), torch.nn.Conv1d(8, 8, 3, stride=2))
        tensor([24, 11])
    """
    lengths = as_integers(lengths, "lengths")
    if dim is not None:
        dim = as_int(dim, "dim", least=None)
    if is_readable(lengths):
        check_rows(Rows(lengths), len(lengths), UNLIMITED)
    else:
        lengths = checked(lengths.long(), lengths.long() >= 0, "a length is negative")
    lengths = lengths.to(torch.int64, copy=True)
    for layer in _flatten(layers):
        lengths = _length_after(layer, lengths, dim).clamp(min=0).masked_fill(lengths <= 0, 0)
    return lengths


def _flatten(layers: Any) -> Iterator[Layer]:
    for layer in layers:
        if _behaves_as(layer, nn.Sequential):
            yield from _flatten(layer)
        else:
            yield layer


def _behaves_as(layer: Any, kind: type[nn.Module]) -> bool:
    """Return True if `layer` is a `kind` with no forward of its own, which might pad or trim."""
    return isinstance(layer, kind) and all(
        getattr(type(layer), method, None) is getattr(kind, method, None)
        for method in ("forward", "_conv_forward")
    )


def _length_after(layer: Any, lengths: Tensor, dim: int | None) -> Tensor:
    if isinstance(layer, tuple):
        if len(layer) != 3:
            raise ValueError(f"A layer's tuple is (kernel, stride, padding), not {layer}.")
        kernel, stride = as_int(layer[0], "kernel", 1), as_int(layer[1], "stride", 1)
        return (lengths + (2 * as_int(layer[2], "padding") - kernel)) // stride + 1
    for kind, rank in _SLIDING.items():
        if _behaves_as(layer, kind):
            return _slide(layer, lengths, _time_axis(layer, rank, dim))
    for kind, rank in _ADAPTIVE.items():
        if _behaves_as(layer, kind):
            if _along(layer.output_size, _time_axis(layer, rank, dim)) is None:
                return lengths
            raise TypeError(
                f"{layer} pools padding and real frames together into a fixed size, so no length "
                "describes its output. Pass only the layers before it."
            )
    gates_channels = _behaves_as(layer, nn.GLU) and layer.dim == 1
    if gates_channels or any(_behaves_as(layer, kind) for kind in _KEEPING):
        return lengths
    raise TypeError(
        f"conv_lengths cannot tell what {type(layer).__name__} does to a length. Pass the "
        "convolution and pooling layers inside it one by one, or a (kernel, stride, padding) tuple "
        "for each, and leave out what keeps the length."
    )


def _time_axis(layer: nn.Module, rank: int, dim: int | None) -> int:
    """Return the place of time among the axes that the layer slides along."""
    if rank == 1:
        return 0
    if dim is None:
        raise ValueError(
            f"{type(layer).__name__} has {rank} axes. Pass dim, its input's time axis: "
            "2 for (batch, channels, time, ...), or -1 for (batch, channels, ..., time)."
        )
    axis = dim + rank if dim < 0 else dim - 2
    if not 0 <= axis < rank:
        raise ShapeError(
            f"{type(layer).__name__} slides along axes 2 to {rank + 1} of its input, so dim={dim} "
            "is not its time axis. Count the batch and channel axes too."
        )
    return axis


def _along(setting: Any, axis: int) -> Any:
    return setting[axis % len(setting)] if isinstance(setting, (tuple, list)) else setting


def _slide(layer: Any, lengths: Tensor, axis: int) -> Tensor:
    padding = getattr(layer, "padding", 0)
    if padding == "same":
        return lengths
    padding = 0 if padding == "valid" else _along(padding, axis)
    stride = _along(layer.stride or layer.kernel_size, axis)
    span = _along(getattr(layer, "dilation", 1), axis) * (_along(layer.kernel_size, axis) - 1) + 1
    if getattr(layer, "transposed", False):
        return (lengths - 1) * stride + (span - 2 * padding + _along(layer.output_padding, axis))
    if not getattr(layer, "ceil_mode", False):
        return (lengths + (2 * padding - span)) // stride + 1
    # Rounding up adds a window only if it begins before the padding at the end.
    last = (lengths + (2 * padding - span + stride - 1)) // stride
    return last + (last * stride < lengths + padding).long()
