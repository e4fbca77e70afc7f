"""`explain`: why a call fails or is rounded, and the line that fixes it."""

import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._align.options import Axes
from .._models.any_size import (
    AnySize,
    Follow,
    Outcome,
    ProbedRule,
    Prober,
    Sizes,
    follow_hint,
    prober_for,
    run,
)
from .._models.wrap import wrap
from .._runtime.errors import ShapeError
from .._runtime.frames import LIBRARY_FOLDERS
from .._runtime.trial import Trial

_USUAL_MULTIPLES = 8, 16, 32, 64, 128, 256, 14, 56, 224, 3, 12, 48, 96, 10, 160, 320
_USUAL_SIZES = 16, 28, 32, 64, 96, 128, 224, 256, 384, 512
_MOST_ADDED = 128
_MOST_REAL_POSITIONS = 1 << 18  # Of a guess that needs real passes, unless the input is as large.
_NOT_ROUNDING = (
    "Rounding does not explain this, so padding cannot fix it. The model may have a largest size, "
    "as a table of positions gives it: then pass a smaller input, or run it in sliding windows. "
    "Otherwise the cause is in the values."
)


def explain(
    fn: Callable[..., Any],
    /,
    *args: Any,
    dims: Axes | None = None,
    follow: Follow = (),
    **kwargs: Any,
) -> str:
    """Say why a call fails or gives a rounded size, which sizes work, and how to fix it.

    It runs copies of the model. The model does not change.

    Args:
        fn: A module, or one of its methods.
        *args: The call's arguments. Its first tensor is the input.
        dims: As in `size_rule`.
        follow: As in `size_rule`.
        **kwargs: The call's keyword arguments.

    Raises:
        ShapeError: `dims` is needed.
        TypeError: `fn` is no module or method.

    Examples:
        >>> print(explain(torch.nn.PixelUnshuffle(8), torch.ones(1, 3, 13, 16)).splitlines()[-1])
            shapesafe.any_size(model, torch.rand(1, 3, 16, 16))
    """
    prober = prober_for("explain", fn, args, kwargs, dims, follow)
    given = prober.trace_at(prober.sizes)
    given = given._replace(error=given.error or prober.real_error())
    lines = [] if given.error is None else _failure(prober.sizes, given.error)
    rule = _guess_rule(prober, given)
    if rule is None:
        others = [path for path in list(prober.call.tensors())[1:] if path not in prober.followers]
        lines.append(
            "No size that was tried works either, so the cause may be the channels, the dtype "
            f"or another argument, or the model may take one size only.{follow_hint(others)}"
        )
        return "\n".join(lines)
    too_large = any(prober.sizes[place] > rule.minimum[place] for place in rule._fixed)
    valid = rule.minimum if too_large else rule.next(prober.sizes)
    if valid == prober.sizes and not lines:
        return f"The sizes {prober.sizes} are valid, and the call works.\n{rule}"
    if valid == prober.sizes or prober.shapes_at(valid) is None:
        return "\n".join([*lines, str(rule), _NOT_ROUNDING])
    if given.error is None:
        shapes = ", ".join(str(shape) for shape in (given.shapes or {}).values() if shape)
        lines.append(f"The call runs at sizes {prober.sizes}, but rounds its output: {shapes}.")
    lines += _first_rounding(given, prober.trace_at(valid))
    if given.error is not None:
        lines.append("This rule is a guess, from other sizes that ran:")
    below = _below(rule, prober.sizes)
    nearest = f"{below} and {valid}" if below and below != valid else f"{valid}"
    lines += [str(rule), f"The nearest valid sizes are {nearest}."]
    return "\n".join(lines + _advice(prober, rule, valid, dims, follow))


def _failure(sizes: Sizes, error: Exception) -> list[str]:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(LIBRARY_FOLDERS)]
    frame = (own or [f for f in frames if f.name == "forward"] or frames)[-1]
    return [
        f"The call fails at sizes {sizes}, in {frame.filename}, line {frame.lineno}:",
        f"    {frame.line}",
        f"{type(error).__name__}: {error}",
    ]


def _guess_rule(prober: Prober, given: Outcome) -> ProbedRule | None:
    guesses = _guesses(prober.sizes, given.trace.stride if given.trace else 1)
    for sizes in dict.fromkeys([prober.sizes, *guesses]):
        is_huge = math.prod(sizes) > max(4 * math.prod(prober.sizes), _MOST_REAL_POSITIONS)
        if (prober.is_cheap or not is_huge) and prober.shapes_at(sizes) is not None:
            _, error, trace = prober.trace_at(sizes)
            if error is None and trace is not None:
                return ProbedRule(prober, sizes, trace)
    return None


def _guesses(sizes: Sizes, stride: int) -> Iterator[Sizes]:
    for multiple in stride, 2 * stride, *_USUAL_MULTIPLES:
        rounded = tuple(-(-size // multiple) * multiple for size in sizes)
        yield from (rounded, (max(rounded),) * len(sizes))
        yield tuple(-(-(size - 1) // multiple) * multiple + 1 for size in sizes)
        yield (-(-(sizes[0] - 1) // 8) * 8 + 1, *rounded[1:])  # Frames.
    for size in (*_USUAL_SIZES, *range(max(sizes), max(sizes) + _MOST_ADDED)):
        yield (size,) * len(sizes)


def _first_rounding(given: Outcome, valid: Outcome) -> list[str]:
    pairs = zip(*(x.trace.shrinkings if x.trace else [] for x in (given, valid)), strict=False)
    for seen, right in pairs:
        if seen.remainders() != right.remainders():
            return [
                f"The first layer that rounds is {seen.layer}: {seen.operator} with a stride of "
                f"{seen.strides} takes {seen.before} to {seen.after}."
            ]
    return []


def _below(rule: ProbedRule, sizes: Sizes) -> Sizes | None:
    """The largest valid sizes that are no larger."""
    least = [
        min(sizes[i] for i in (rule._tied if place in rule._tied else [place]))
        for place in range(len(sizes))
    ]
    below = tuple(
        minimum if place in rule._fixed else size - (size - remainder) % multiple
        for place, (size, (multiple, remainder, minimum)) in enumerate(
            zip(least, rule._classes(len(sizes)), strict=True)
        )
    )
    return (
        below
        if all(m <= n <= size for m, n, size in zip(rule.minimum, below, sizes, strict=True))
        else None
    )


def _advice(
    prober: Prober, rule: ProbedRule, valid: Sizes, dims: Axes | None, follow: Follow
) -> list[str]:
    """The line is first tried on a copy."""
    reason = None
    for fill in None, "replicate":
        if (error := _refusal(prober, rule, fill)) is None:
            return ["To take any size:", f"    {_line(prober, valid, dims, follow, fill)}"]
        reason = reason or error
        if "NaN" not in str(error):
            break
    cause = [line for line in str(reason).splitlines() if "any_size" not in line]
    return ["Padding and cropping cannot fix this call.", *cause, f"Resize the input to {valid}."]


def _refusal(prober: Prober, rule: ProbedRule, fill: Any) -> Exception | None:
    """Return the error that the call raises under `any_size`, if any."""

    def call_padded(trial: Trial) -> None:
        layer = AnySize(prober.method, prober.call.names, rule, fill, ())
        wrap([(trial.model, prober.method, layer)])
        call = trial.copy(prober.call)
        trial.run(lambda: run(trial.model, prober.method, call), torch.no_grad())

    error = prober.attempt(call_padded)[1]
    return error if prober.has_values or isinstance(error, ShapeError) else None


def _line(prober: Prober, valid: Sizes, dims: Axes | None, follow: Follow, fill: Any) -> str:
    call = prober.call_at(valid, prober.call)
    fn = "model" if prober.method == "forward" else f"model.{prober.method}"
    options = {"dims": dims, "follow": follow or None}
    named = {**call.kwargs, **{name: x for name, x in options.items() if x is not None}}
    parts = [*map(_spelt, call.args), *(f"{name}={_spelt(x)}" for name, x in named.items())]
    is_lone = len(parts) == 1 and call.args and isinstance(call.args[0], Tensor)
    rule = parts[0] if is_lone else f"shapesafe.size_rule({fn}, {', '.join(parts)})"
    return f"shapesafe.any_size({fn}, {rule}{f', fill={fill!r}' if fill else ''})"


def _spelt(value: Any) -> str:
    """Code that makes a value like it."""
    if isinstance(value, Tensor):
        words = [*map(str, value.shape)] or ["()"]
        words += [f"dtype={value.dtype}"] * (value.dtype != torch.float32)
        words += [f'device="{value.device}"'] * (not value.is_cpu)
        return f"torch.{'rand' if value.is_floating_point() else 'zeros'}({', '.join(words)})"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key!r}: {_spelt(x)}' for key, x in value.items())}}}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_spelt, value))}]"
    return repr(value)
