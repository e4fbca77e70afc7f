"""Explains a call that works, but whose results depend on the other samples in the batch."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from .._models.batch_invariant import batch_invariant, training_batch_norm
from .._models.find_leak import Comparison, Leak, compare_with_rows_alone, module_of
from .._runtime.errors import ShapeError
from .._runtime.text import some

Compare = Callable[..., Comparison | None]


def explain_batch(
    fn: Callable[..., Any], args: Any, kwargs: dict[str, Any], dims: tuple[int, ...] | None = None
) -> str | None:
    """Say whether each sample gets the result that it would get alone, and if not, why.

    It returns None if the call has no mask.
    """
    compare = functools.partial(compare_with_rows_alone, fn, args, kwargs, dims=dims)
    try:
        comparison = compare()
    except ShapeError as error:
        return f"The call works, but its samples could not be compared with runs alone.\n{error}"
    if comparison is None:
        return None
    if (leak := comparison.leak) is None:
        return "\n".join(_no_leak(comparison))
    model = module_of(fn)
    return "\n".join(
        [
            _symptom(comparison, leak),
            _cause(model, comparison, leak),
            *_fix(model, leak, compare, dims),
        ]
    )


def _no_leak(comparison: Comparison) -> list[str]:
    batch, rows = comparison.batch, sorted(comparison.rows)
    samples = f"samples {some(rows, 5)} get" if len(rows) > 1 else f"sample {rows[0]} gets"
    lines = [f"The results do not depend on the batch: {samples} the same outputs alone."]
    if comparison.skipped:
        names = some([f"`{path}`" for path in comparison.skipped])
        lines.append(f"Outputs with no batch axis were not compared: {names}.")
    if all(box == batch.whole for box in batch.boxes):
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
    if leak.before is not None:
        fault += f", in its own code before it calls `{leak.before}`"
    elif any(module.children()):
        fault += ", in its own code"
    return f"Cause: {leak.where} {fault}."


def _fix(model: nn.Module, leak: Leak, compare: Compare, dims: tuple[int, ...] | None) -> list[str]:
    """Wrap the model, or else a module around the leak. A line is first tried on a copy."""
    parts = leak.name.split(".") if leak.name else []
    refusal = None
    for name in (".".join(parts[:depth]) for depth in range(len(parts) + 1)):
        has_norm = training_batch_norm(model.get_submodule(name)) is not None
        own_dims = None if name else dims

        def change(copy: nn.Module, name: str = name, dims: Any = own_dims) -> None:
            module = copy.get_submodule(name)
            batch_invariant(module.eval() if training_batch_norm(module) else module, dims=dims)

        try:
            fixed = compare(change=change)
        except ShapeError as error:
            refusal = refusal or str(error).partition("\n")[0]
            continue
        if fixed is not None and fixed.leak is None:
            target = f"{_spelt(name)}.eval()" if has_norm else _spelt(name)
            options = "" if own_dims is None else f", dims={own_dims}"
            lines = [_BATCH_NORM] if has_norm else []
            return [
                *lines,
                f"Fix: after the model is built, add shapesafe.batch_invariant({target}{options})",
            ]
    return [
        "batch_invariant cannot fix this call, so pass one sample at a time.",
        *filter(None, [refusal]),
    ]


_BATCH_NORM = (
    "A batch norm in training mode gives a sample no result of its own. To go on training, call "
    "eval() on the batch norms alone, in place of the eval() below."
)


def _spelt(name: str) -> str:
    """Return the code that reaches a submodule."""
    if all(part.isidentifier() for part in name.split(".")):
        return f"model.{name}"
    return f'model.get_submodule("{name}")' if name else "model"
