"""Writes each error of `any_size`: what was seen, the likely cause, and the fix."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from ..._align.size_rule import SizeRule
from ..._runtime.errors import ShapeError
from .arguments import Fill, Sizes, follow_hint
from .flow import Cause
from .outputs import Outputs, Shapes
from .search import ProbedRule
from .value_checks import Fault

_OUTPUT_FAULTS = {
    Cause.FLIP: "is flipped, so its padding lies at the start, and a crop would remove real data",
    Cause.SPECTRUM: "is a spectrum: padding changes all of it, and a crop would remove frequencies",
    Cause.INDICES: "holds indices, which would count in the padded width",
    Cause.GRID: "depends on a grid that is made from the size, and so would span the padding too",
    Cause.CONCAT: "is several maps concatenated along a padded axis, with padding between them",
    Cause.SHIFT: "is rolled, sliced, tiled or padded by a share of its size, so padding moves it",
    Cause.TRANSPOSED: "is transposed, so it would be cropped on the wrong axes",
}
_PAD_BY_HAND = "call shapesafe.pad(x, rule) yourself, and give the padded input to every call"


def example_failed(sizes: Sizes, error: Exception) -> ShapeError:
    return ShapeError(
        f"The example must be a call that works, but at sizes {tuple(sizes)} the model raised "
        f"{type(error).__name__}: {error}\nPass an input of a size that the model takes, such as "
        "the one it was trained at. If it needs further arguments, pass them all. "
        "explain() takes a call that fails, and looks for a size that works."
    )


def other_rank(rank: int, first: Tensor) -> ShapeError:
    return ShapeError(
        f"The rule was found for an input with {rank} axes, but this one has shape "
        f"{tuple(first.shape)}. Add the batch axis if it is missing, or pass an example of this "
        "rank to any_size()."
    )


def fixed_size(rule: ProbedRule, sizes: Sizes) -> ShapeError:
    if not rule._is_dense:
        return ShapeError(
            f"The input has sizes {tuple(sizes)}, but the model has a fixed size. "
            f"{rule._sizes_in_words()}{follow_hint(rule._others)}\n"
            f"Its output describes the whole input, as a classifier's does. Resize the input to "
            f"{rule.minimum}, as it was for training."
        )
    state = " If one is a state that the model returns, leave it out of the example, and name that "
    state += "output in uncropped=."
    return ShapeError(
        f"The input has sizes {tuple(sizes)}, but the model has a fixed size, so probes cannot see "
        f"the scale of its output. {rule._sizes_in_words()}{follow_hint(rule._others)}"
        f"{state if rule._others else ''}\n"
        "For a smaller input, call shapesafe.pad(x, rule), and give the output's scale to "
        "Padding.crop. For a larger one, use sliding-window inference."
    )


def not_followed(
    paths: Sequence[str], sizes: Sizes, outputs: Sequence[str], states: Mapping[str, str]
) -> ShapeError:
    fills = ", ".join([f"{path!r}: <its fill>" for path in paths])
    also = f"\n{_names(outputs)} cannot be cropped either, and would count the padding."
    return ShapeError(
        f"The argument {' and '.join(paths)} has the input's sizes {tuple(sizes)}, but only the "
        f"input would be padded.\nTo pad it too, pass it in the example, with follow={{{fills}}}."
        f"{also if outputs else ''}{_state_hint(states)}"
    )


def wrong_values(fault: Fault, sizes: Sizes, valid: Sizes, states: Mapping[str, str]) -> ShapeError:
    start = f"The input would be padded from {tuple(sizes)} to {tuple(valid)}."
    if fault.cause is Cause.STATE:
        return ShapeError(
            f"{start} But the model stores {fault.path} for later, and that state would include "
            f"the padding.\nResize the input to a valid size. Or, if that is meant, {_PAD_BY_HAND}."
        )
    if fault.cause is Cause.DROPPED:
        return ShapeError(
            f"{start} But there the model ignores its last frames, as a video encoder that needs "
            "4k+1 frames does with 8.\nGive any_size() an example, so that it finds the true rule."
        )
    if fault.cause is Cause.RESIZED:
        return ShapeError(
            f"{start} But the model resizes the argument {fault.argument} to its input, so it "
            "would be stretched over the padding.\nTo pad it too, pass it in the example, with "
            f"follow={fault.argument!r}.{_state_hint(states)}"
        )
    if fault.cause is Cause.FRACTIONS:
        return ShapeError(
            f"{start} But the model reads the argument {fault.argument} as fractions of its "
            "input's size, so they would refer to the padded size.\nCall shapesafe.pad(x, rule) "
            "yourself, and pass fractions of the padded size."
        )
    return ShapeError(
        f"{start} {_names([fault.path])} {_OUTPUT_FAULTS[fault.cause]}.\nResize the input to a "
        "valid size, or give any_size() only the part of the model before that step. To take the "
        f"padded input's value, pass uncropped={(fault.path,) if fault.path else True!r}."
    )


def cropped_state(states: Mapping[str, str]) -> ShapeError:
    return ShapeError(f"The model failed on the padded input.{_state_hint(states)}")


def no_output(sizes: Sizes, valid: Sizes) -> ShapeError:
    return ShapeError(
        f"The input was padded from {tuple(sizes)} to {tuple(valid)}, but the call returned "
        "nothing to crop. Whatever it stores includes the padding.\n"
        f"If that is meant, {_PAD_BY_HAND}."
    )


def other_method(kind: str, method: str, sizes: Sizes, valid: Sizes) -> ShapeError:
    return ShapeError(
        f"any_size() pads only the forward of this {kind}. At sizes {tuple(sizes)}, {method}() "
        f"would fail or lose the end of its input. The next valid sizes are {tuple(valid)}.\n"
        f"To pad it too, call shapesafe.any_size(model.{method}, example), as in "
        "any_size(vae.encode, ...). To decode to the same size again, use shapesafe.pad()."
    )


def cannot_crop(
    rule: SizeRule,
    paths: Sequence[str],
    values: dict[str, object],
    outputs: Outputs,
    sizes: Sizes,
    valid: Sizes,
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
        y = values[path]
        kind = f"shape {tuple(y.shape)}" if isinstance(y, Tensor) else f"type {type(y).__name__}"
        lines.append(f"{_names([path])}, of {kind}, cannot be cropped. {why}")
    allow = True if "" in paths else tuple(paths)
    lines.append(
        "Such a value includes the padding. Compute it from the cropped outputs, or resize the "
        f"input to a valid size. To take it as it is, pass uncropped={allow!r} to any_size(). "
        "Values that are relative to the canvas, such as boxes or points from 0 to 1, will then "
        f"refer to the padded size, {tuple(valid)}."
    )
    return ShapeError("\n".join(lines))


def unexpected(shapes: Shapes, valid: Sizes, traced: bool) -> ShapeError:
    seen = ", ".join([f"{path} {shape or 'a number'}".strip() for path, shape in shapes.items()])
    fix = (
        "A graph cannot probe the model again. Make this call once without compiling."
        if traced
        else "A hook may change them. Pass a SizeRule with their scale, or use shapesafe.pad()."
    )
    return ShapeError(
        f"At sizes {tuple(valid)} the outputs are not those that the rule describes: {seen}.\n{fix}"
    )


def made_nan(path: str, fill: Fill) -> ShapeError:
    other = "a number that its data could hold" if isinstance(fill, str) else '"replicate"'
    return ShapeError(
        f"{_names([path])} has NaN or infinity, though the input is finite. The model may take "
        f"the logarithm of the padding, fill={fill!r}, or divide by it. Pass another fill= to "
        f"any_size(): {other}."
    )


def _state_hint(states: Mapping[str, str]) -> str:
    """Offer `uncropped=`. `states` maps each argument to the cropped output of its shape."""
    if not states:
        return ""
    return (
        f"\nThe argument {' and '.join(states)} looks like a state that an earlier call returned, "
        f"which was cropped. To keep it whole, pass uncropped={tuple(states.values())!r} to "
        "any_size()."
    )


def _names(paths: Sequence[str]) -> str:
    return f"The output {' and '.join(paths)}".strip()
