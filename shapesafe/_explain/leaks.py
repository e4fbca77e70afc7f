"""Explains a call that works, but whose results depend on the other samples in the batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from .._align.options import Axes
from .._align.size_rule import parse_dims
from .._models.batch_invariant import (
    Args,
    BatchInvariant,
    Kwargs,
    MaskFunction,
    batch_invariant,
    training_batch_norm,
)
from .._models.find_leak import Comparison, Leak, compare_with_rows_alone, module_of
from .._models.skip_padding import SkipLayer
from .._models.wrap import inner_model, layers_of, unpatch
from .._runtime.errors import ShapeError
from .._runtime.text import some

Compare = Callable[..., Comparison | None]

_BATCH_NORM = (
    "A batch norm in training mode gives a sample no result of its own. To go on training, call "
    "eval() on the batch norms alone, in place of the eval() below."
)


class _Options(NamedTuple):
    """Holds the options of `batch_invariant` that describe a call."""

    mask: MaskFunction | None = None
    dims: tuple[int, ...] | None = None


def explain_batch(
    fn: Callable[..., Any], args: Args, kwargs: Kwargs, dims: Axes | None = None
) -> str | None:
    """Say whether each sample gets the result that it would get alone, and if not, why.

    It returns None if the call has no mask.
    """
    given = module_of(fn)
    model = inner_model(given)
    is_forward = fn is given or getattr(fn, "__name__", "") == "forward"
    options = _options_on(model) if is_forward else _Options()
    options = options._replace(dims=parse_dims(dims) or options.dims)
    compare = functools.partial(
        compare_with_rows_alone, model if fn is given else fn, args, kwargs, *options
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
    return "\n".join(lines + _fix(given, leak, compare, options))


def _options_on(model: nn.Module) -> _Options:
    """Return the options that the model was given with `batch_invariant` or `skip_padding`."""
    for layer in layers_of(model).get("forward", ()):
        if isinstance(layer, BatchInvariant):
            return _Options(layer.mask, layer.dims)
        if isinstance(layer, SkipLayer) and not layer.site:
            return _Options(layer.owner.mask)
    return _Options()


def _no_leak(comparison: Comparison) -> list[str]:
    batch, rows = comparison.batch, sorted(comparison.rows)
    samples = f"samples {some(rows, 5)} get" if len(rows) > 1 else f"sample {rows[0]} gets"
    claim = "results do not depend on the batch" if batch.has_padding else "samples do not mix"
    lines = [f"The {claim}: {samples} the same outputs alone."]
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


def _fix(given: nn.Module, leak: Leak, compare: Compare, options: _Options) -> list[str]:
    """Advise wrapping the model, or else a module around the leak. Each is tried on a copy."""
    parts, refusals = leak.name.split(".") if leak.name else [], []
    for name in (".".join(parts[:depth]) for depth in range(len(parts) + 1)):
        own = _Options() if name else options
        try:
            fixed = compare(change=functools.partial(_wrap, name=name, options=own))
        except ShapeError as error:
            refusals.append(str(error).partition("\n")[0])
            continue
        if fixed is None or fixed.leak is not None:
            continue
        module = inner_model(given).get_submodule(name)
        target, lines = _spelt(given, module) if name else "model", []
        if training_batch_norm(module) is not None:
            target, lines = f"{target}.eval()", [_BATCH_NORM]
        if own.mask is not None:
            function = getattr(own.mask, "__name__", "")
            function = function if function.isidentifier() else "mask"
            target = f"shapesafe.unpatch({target}), mask={function}"
            lines.append(f"Below, `{function}` is the function that the model was given as mask=.")
        call = f"shapesafe.batch_invariant({target}{f', dims={own.dims}' if own.dims else ''})"
        return [*lines, f"Fix: after the model is built, add {call}"]
    return ["batch_invariant cannot fix this call, so pass one sample at a time.", *refusals[:1]]


def _wrap(model: nn.Module, name: str, options: _Options) -> None:
    module = model.get_submodule(name)
    if options.mask is not None:  # Or skip_padding would call it again, on samples that are cut.
        unpatch(module)
    batch_invariant(
        module if training_batch_norm(module) is None else module.eval(), **options._asdict()
    )


def _spelt(model: nn.Module, submodule: nn.Module) -> str:
    """Return the code that reaches a submodule."""
    name = next(name for name, module in model.named_modules() if module is submodule)
    if all(part.isidentifier() for part in name.split(".")):
        return f"model.{name}"
    return f'model.get_submodule("{name}")'
