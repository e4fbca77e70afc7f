"""Explains a call that works, but whose results depend on the other samples in the batch."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from .._align.options import Axes
from .._align.size_rule import parse_dims
from .._models.batch_invariant import batch_invariant, training_batch_norm
from .._models.find_leak import Comparison, Leak, compare_with_rows_alone, module_of
from .._models.wrap import inner_model
from .._runtime.errors import ShapeError
from .._runtime.text import some

Compare = Callable[..., Comparison | None]

_BATCH_NORM = (
    "A batch norm in training mode gives a sample no result of its own. To go on training, call "
    "eval() on the batch norms alone, in place of the eval() below."
)


def explain_batch(
    fn: Callable[..., Any], args: Any, kwargs: dict[str, Any], dims: Axes | None = None
) -> str | None:
    """Say whether each sample gets the result that it would get alone, and if not, why.

    It returns None if the call has no mask.
    """
    given = module_of(fn)
    model, axes = inner_model(given), parse_dims(dims)
    compare = functools.partial(
        compare_with_rows_alone, model if fn is given else fn, args, kwargs, dims=axes
    )
    try:
        comparison = compare()
    except ShapeError as error:
        return f"The call works, but its samples could not be compared with runs alone.\n{error}"
    if comparison is None:
        return None
    if (leak := comparison.leak) is None:
        return "\n".join(_no_leak(comparison))
    lines = [_symptom(comparison, leak), _cause(model, comparison, leak)]
    return "\n".join(lines + _fix(given, leak, compare, axes))


def _no_leak(comparison: Comparison) -> list[str]:
    batch, rows = comparison.batch, sorted(comparison.rows)
    samples = f"samples {some(rows, 5)} get" if len(rows) > 1 else f"sample {rows[0]} gets"
    lines = [f"The results do not depend on the batch: {samples} the same outputs alone."]
    if comparison.skipped:
        names = some([f"`{path}`" for path in comparison.skipped])
        lines.append(f"Outputs with no batch axis were not compared: {names}.")
    if not batch.has_padding:
        lines.append(
            "But this batch has no padding. To test that, pass samples of different sizes."
        )
    return lines


def _symptom(comparison: Comparison, leak: Leak) -> str:
    if leak.gap is None:
        return "The results depend on the batch."
    batch = comparison.batch
    sizes, widths = ("x".join(map(str, each)) for each in (batch.lengths(leak.row), batch.widths))
    output = f"Its output `{leak.output}`" if leak.output else "Its output"
    return (
        f"The results depend on the batch. Sample {leak.row} has {sizes} real positions of "
        f"{widths}.\n{output} differs from its result alone by {100 * leak.gap:.3g}% of the "
        "largest value."
    )


def _cause(model: nn.Module, comparison: Comparison, leak: Leak) -> str:
    batch, module = comparison.batch, model.get_submodule(leak.name)
    if training_batch_norm(module) == "":
        fault = "is in training mode, so it takes its statistics over the whole batch"
    elif batch.boxes[leak.row] == batch.whole:
        fault = "mixes the samples of the batch"
    elif isinstance(module, nn.Embedding):
        fault = "counts the padding as positions"
    else:
        fault = "reads the padding"
    if leak.before:
        fault += f", in its own code before it calls `{leak.before}`"
    elif leak.before is not None and any(module.children()):
        fault += ", in its own code"
    return f"Cause: {leak.where} {fault}."


def _fix(given: nn.Module, leak: Leak, compare: Compare, dims: tuple[int, ...] | None) -> list[str]:
    """Advise wrapping the model, or else a module around the leak. Each is tried on a copy."""
    parts, refusals = leak.name.split(".") if leak.name else [], []
    for name in (".".join(parts[:depth]) for depth in range(len(parts) + 1)):
        own_dims = None if name else dims
        try:
            fixed = compare(change=functools.partial(_wrap, name=name, dims=own_dims))
        except ShapeError as error:
            refusals.append(str(error).partition("\n")[0])
            continue
        if fixed is None or fixed.leak is not None:
            continue
        module = inner_model(given).get_submodule(name)
        target, lines = _spelt(given, module) if name else "model", []
        if training_batch_norm(module) is not None:
            target, lines = f"{target}.eval()", [_BATCH_NORM]
        call = f"shapesafe.batch_invariant({target}{f', dims={own_dims}' if own_dims else ''})"
        return [*lines, f"Fix: after the model is built, add {call}"]
    return ["batch_invariant cannot fix this call, so pass one sample at a time.", *refusals[:1]]


def _wrap(model: nn.Module, name: str, dims: tuple[int, ...] | None) -> None:
    module = model.get_submodule(name)
    batch_invariant(module if training_batch_norm(module) is None else module.eval(), dims=dims)


def _spelt(model: nn.Module, submodule: nn.Module) -> str:
    """Return the code that reaches a submodule."""
    name = next(name for name, module in model.named_modules() if module is submodule)
    if all(part.isidentifier() for part in name.split(".")):
        return f"model.{name}"
    return f'model.get_submodule("{name}")'
