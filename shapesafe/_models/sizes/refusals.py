"""The words of each error: what was seen, the likely cause, and the fix."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._align.rule import SizeRule
from ..._runtime.errors import ShapeError
from .growth import Output
from .probed import ProbedRule, follow_hint


def example_failed(sizes: Sequence[int], error: Exception) -> ShapeError:
    return ShapeError(
        f"The example must be a call that works, but at sizes {tuple(sizes)} the model raised "
        f"{type(error).__name__}: {error}\nPass an input of a size that the model takes, such as "
        "the one it was trained at. If it needs further arguments, pass them all to size_rule(). "
        "explain() takes a call that fails, and looks for a size that works."
    )


def other_rank(rank: int, first: Tensor) -> ShapeError:
    return ShapeError(
        f"The rule was found for an input with {rank} axes, but this one has shape "
        f"{tuple(first.shape)}. Add the batch axis if it is missing, or pass an example of this "
        "rank to any_size()."
    )


def fixed_size(rule: Any, sizes: Sequence[Any]) -> ShapeError:
    return ShapeError(
        f"The input has sizes {tuple(sizes)}, but the model has a fixed size, so probes cannot see "
        f"the scale of its output. {rule._sizes_in_words()}{follow_hint(rule._others)}\n"
        "For a smaller input, call shapesafe.pad(x, rule), and give the output's scale to "
        "Padding.crop. For a larger one, use sliding-window inference."
    )


def not_followed(paths: Sequence[str], sizes: Sequence[Any], outputs: Sequence[str]) -> ShapeError:
    fills = ", ".join([f"{path!r}: <its fill>" for path in paths])
    also = f"\n{_names(outputs)} cannot be cropped either, and would count the padding."
    return ShapeError(
        f"The argument {' and '.join(paths)} has the input's sizes {tuple(sizes)}, but only the "
        f"input would be padded.\nTo pad it too, pass it to size_rule(), with follow={{{fills}}}, "
        f"and give that rule to any_size().{also if outputs else ''}"
    )


def cannot_crop(
    rule: SizeRule,
    paths: Sequence[str],
    values: dict[str, Any],
    outputs: dict[str, Output],
    sizes: Sequence[Any],
    valid: Sequence[Any],
) -> ShapeError:
    lines = [f"The input was padded from {tuple(sizes)} to {tuple(valid)}."]
    for path in paths[:8]:
        if not isinstance(rule, ProbedRule):
            why = (
                "It does not have the rule's scale and offset. size_rule() finds each output's own."
            )
        elif outputs[path].is_tangled:
            why = "One of its axes mixes the input's, as a flattened grid does."
        else:
            why = "It lacks a padded axis, as a loss, a count or classes do."
        lines.append(f"{_names([path])}, {_kind(values[path])}, cannot be cropped. {why}")
    allow = True if "" in paths else tuple(paths)
    lines.append(
        "Such a value includes the padding. Compute it from the cropped outputs, or resize the "
        f"input to a valid size. To take it as it is, pass uncropped={allow!r} to any_size()."
    )
    return ShapeError("\n".join(lines))


def unexpected(values: dict[str, Any], valid: Sequence[Any], traced: bool) -> ShapeError:
    seen = ", ".join([f"{path} {_kind(y)}".strip() for path, y in values.items()])
    fix = (
        "A graph cannot probe the model again. Make this call once without compiling."
        if traced
        else "A hook may change them. Pass a SizeRule with their scale, or use shapesafe.pad()."
    )
    return ShapeError(
        f"At sizes {tuple(valid)} the outputs are not those that the rule describes: {seen}.\n{fix}"
    )


def made_nan(path: str, fill: Any) -> ShapeError:
    other = "a number that its data could hold" if isinstance(fill, str) else '"replicate"'
    return ShapeError(
        f"{_names([path])} has NaN or infinity, though the input is finite. The model may take "
        f"the logarithm of "
        f"the padding, fill={fill!r}, or divide by it. Pass another fill= to any_size(): {other}."
    )


def _names(paths: Sequence[str]) -> str:
    return f"The output {' and '.join(paths)}".strip()


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"of shape {tuple(value.shape)}"
    return f"of type {type(value).__name__}"
