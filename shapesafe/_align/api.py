"""Defines cat, add, align and fit. Each checks its options, makes a plan, and runs it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._runtime.fills import Number
from .dispatch import cat_at_once, plan_cat, run, run_cat
from .options import AlignOptions, Axes, Size, parse_integers, parse_options
from .plans import plan_call


def cat(
    tensors: Sequence[Tensor],
    dim: int = 0,
    *,
    like: Tensor | None = None,
    size: Size | None = None,
    dims: Axes | None = None,
    anchor: str = "center",
    fill: Number | str = "replicate",
    resize: str | None = None,
    align_corners: bool = False,
    tolerance: float | None = None,
    out: Tensor | None = None,
    axis: int | None = None,
) -> Tensor:
    """Concatenate as `torch.cat` does, but crop or pad tensors whose sizes differ by rounding.

    Args:
        tensors: The tensors to concatenate.
        dim: The axis to concatenate on.
        like: A tensor whose sizes are the target. With no target, only a gap of one is fixed,
            and the odd size wins.
        size: The target as one size for each of `dims`, one for all of them, "min" or "max".
            Not with `like`.
        dims: The axes that may change. By default 2 and up, when concatenating on axis 1.
        anchor: What stays in place: "start", "center" or "end". Centring puts `gap // 2` in front.
        fill: What a pad holds: a number that the dtype can hold, "replicate", or "reflect" as in
            `numpy.pad`. The default avoids a border of zeros that the net never saw in training.
            An empty tensor is never padded.
        resize: Resize instead of cropping or padding. "nearest" takes any dtype, and picks what
            `F.interpolate` picks in float32. "linear" takes floats of 16 to 64 bits, and
            interpolates on up to three axes.
        align_corners: As in `F.interpolate`, for resize="linear".
        tolerance: The most that an axis may change. By default 1, and with a target also the crop
            that valid convolutions need. `math.inf` lifts it. A resize to a target has no default
            limit.
        out: Where to write the result, as in `torch.cat`. It may not lie within an input's memory.
        axis: Another name for `dim`.

    Raises:
        ShapeError: The sizes differ by more than the options allow, or `dims` is needed.
        ValueError: An option has a wrong value.

    Examples:
        >>> up, skip = torch.ones(1, 8, 16, 20), torch.ones(1, 4, 15, 20)
        >>> cat([up, skip], 1).shape
        torch.Size([1, 12, 15, 20])
    """
    if is_dynamo_compiling() and size is dims is tolerance is out is axis is None:
        from .compile_cat import record_cat

        result = record_cat(tensors, dim, like, anchor, fill, resize, align_corners)
        if result is not None:
            return result
    options = parse_options(like, size, dims, anchor, fill, resize, tolerance, align_corners)
    if axis is not None:
        if dim != 0:
            raise TypeError("cat() takes dim or axis, not both.")
        dim = axis
    if out is None and (result := cat_at_once(tensors, dim, like, options)) is not None:
        return result
    plan = plan_cat(tensors, dim, like, options)
    return run_cat(plan, tensors, dim, like, options, out)


def add(
    a: Tensor,
    b: Tensor,
    *,
    like: Tensor | None = None,
    size: Size | None = None,
    dims: Axes | None = None,
    anchor: str = "center",
    fill: Number | str = "replicate",
    resize: str | None = None,
    align_corners: bool = False,
    tolerance: float | None = None,
) -> Tensor:
    """Return `a + b`, after cropping or padding them to one size.

    A size of one broadcasts, as in `torch.add`, except on the axes that a target sets.

    Args:
        a: The first tensor.
        b: The second tensor.
        like: As in `cat`.
        size: As in `cat`.
        dims: The axes that may change. By default 2 and up, from rank 4.
        anchor: As in `cat`.
        fill: As in `cat`.
        resize: As in `cat`.
        align_corners: As in `cat`.
        tolerance: As in `cat`.

    Raises:
        ShapeError: The sizes differ by more than the options allow, or `dims` is needed.
        ValueError: An option has a wrong value.

    Examples:
        >>> add(torch.ones(1, 4, 6, 6), torch.ones(1, 4, 5, 5)).shape
        torch.Size([1, 4, 5, 5])
    """
    options = parse_options(like, size, dims, anchor, fill, resize, tolerance, align_corners)
    (plan,) = plan_call("add", (a, b), None, like, options)
    return torch.add(a, b) if plan is None else run(plan, (a, b))


def align(
    *tensors: Tensor,
    like: Tensor | None = None,
    size: Size | None = None,
    dims: Axes | None = None,
    anchor: str = "center",
    fill: Number | str = "replicate",
    resize: str | None = None,
    align_corners: bool = False,
    tolerance: float | None = None,
) -> tuple[Tensor, ...]:
    """Crop or pad tensors to one size on `dims`.

    A tensor that already has the size is returned itself. The others are new.

    Args:
        *tensors: Their sizes on the other axes may differ.
        like: As in `cat`.
        size: As in `cat`.
        dims: The axes that may change. By default 2 and up, from rank 4.
        anchor: As in `cat`.
        fill: As in `cat`.
        resize: As in `cat`.
        align_corners: As in `cat`.
        tolerance: As in `cat`.

    Raises:
        ShapeError: The sizes differ by more than the options allow, or `dims` is needed.
        ValueError: An option has a wrong value.

    Examples:
        >>> [x.shape for x in align(torch.ones(1, 8, 16, 16), torch.ones(1, 1, 15, 17))]
        [torch.Size([1, 8, 15, 17]), torch.Size([1, 1, 15, 17])]
    """
    options = parse_options(like, size, dims, anchor, fill, resize, tolerance, align_corners)
    plans = plan_call("align", tensors, None, like, options) if tensors else ()
    return tuple([x if p is None else run(p, (x,)) for p, x in zip(plans, tensors, strict=True)])


def fit(
    x: Tensor,
    size: int | Sequence[int] | None = None,
    *,
    like: Tensor | None = None,
    multiple: int | Sequence[int] | None = None,
    dims: Axes | None = None,
    anchor: str = "center",
    fill: Number | str = 0,
    resize: str | None = None,
    align_corners: bool = False,
) -> Tensor:
    """Crop or pad `x` to a size, to another tensor's, or up to a multiple. It has no tolerance.

    Args:
        x: The tensor. If it already has the size, it is returned itself.
        size: The target: one size, or one for each axis.
        like: A tensor whose sizes are the target.
        multiple: The target is the next multiple of this.
        dims: The axes to change. By default 2 and up from rank 4, or the last ones for a tuple.
            For one size below rank 4, the last axis.
        anchor: What stays in place: "start", "center" or "end".
        fill: What a pad holds: a number, "replicate" or "reflect".
        resize: "nearest" or "linear" resizes, instead of cropping or padding.
        align_corners: As in `F.interpolate`, for resize="linear".

    Raises:
        ShapeError: The target does not fit `x`, or `dims` is needed.
        ValueError: An option has a wrong value.

    Examples:
        >>> fit(torch.ones(1, 3, 16, 20), (15, 21)).shape
        torch.Size([1, 3, 15, 21])
        >>> fit(torch.ones(1, 3, 50, 70), multiple=32).shape
        torch.Size([1, 3, 64, 96])
    """
    if (size is not None) + (like is not None) + (multiple is not None) != 1:
        raise ValueError("fit() takes exactly one target: size, like= or multiple=.")
    if isinstance(size, str):
        raise ValueError(f"size={size!r} means nothing for one tensor. Give sizes, or like=.")
    options = parse_options(like, size, dims, anchor, fill, resize, None, align_corners)
    if multiple is not None:
        multiple = parse_integers("multiple", multiple, least=1)
        options = AlignOptions(options.rule, None, options.dims, None, multiple)
    (plan,) = plan_call("fit", (x,), None, like, options)
    return x if plan is None else run(plan, (x,))
