"""Defines the public functions, which import the loader on first use to keep `import` quick."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
from torch import nn

from .report import Report

Part = str | os.PathLike[str] | Mapping[str, object]


@contextmanager
def deferred_init() -> Iterator[None]:
    """Build modules with no memory, and record how each tensor is made.

    The model behaves as a meta one until `materialize` fills it. Other threads are not affected.

    Examples:
        >>> with deferred_init():
        ...     model = torch.nn.LayerNorm(2)
        >>> model.weight.is_meta
        True
        >>> materialize(model).initialized
        ['weight', 'bias']
        >>> model.weight.tolist()
        [1.0, 1.0]
    """
    from .deferred.session import recording

    with recording():
        yield


def materialize(
    model: nn.Module,
    source: Part | Sequence[Part] | None = None,
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | Literal["checkpoint"] | None = None,
    prefix: str | None = None,
    rename: Callable[[str], str | None] | Mapping[str, str] | None = None,
    init: str | Iterable[str] = (),
    mmap: bool = False,
    dry_run: bool = False,
    progress: bool | None = None,
    convert: Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]] | None = None,
    ignore: str | Iterable[str] = (),
    strict: bool | None = None,
) -> Report:
    """Give every tensor of `model` its right value, or raise and leave the model as it was.

    Args:
        model: Built under `deferred_init`, on the meta device, or partly or wholly real.
        source: A safetensors or torch file, an index, a folder, "hf://org/name", a mapping, or a
            list of those. With none, all that is on meta is initialised.
        device: Where the tensors go.
        dtype: For the state dict's floating tensors. None keeps the model's dtypes, and
            "checkpoint" takes the file's. Initialised tensors and scaled fp8 weights then get the
            file's commonest dtype. A module's own fp8 weight and scale keep theirs. The rules of
            transformers and diffusers come first.
        prefix: Stripped from the keys, or added to them. None infers it; "" means none.
        rename: A function of each key (None drops it), or a mapping of dotted segments. It runs
            before the prefix is applied, so it can swap one prefix for another.
        init: Names, module names or globs of tensors to initialise, whatever `source` holds. A
            tied tensor is initialised under all its names. A pattern that matches nothing raises.
        mmap: Map, copy-on-write, each aligned tensor that stays on the CPU with no cast.
            Overwriting the file then changes the model, or kills the process.
        dry_run: Plan, raise what the plan would, and change nothing.
        progress: Show a progress bar. None shows one for a long load on a terminal.
        convert: A function from a dict of the checkpoint's tensors to another, run after `rename`.
            The tensors are lazy: views, splits, `cat` and `stack` need no extra memory. Anything
            else is computed on the CPU, one tensor at a time. An fp8 weight arrives scaled, as
            float32, unless the model has a tensor for its scale.
        ignore: Names, module names or globs of keys that may go unused, with or without the prefix.
        strict: By default a tensor with no key raises, and so does an unused key inside the
            prefix. True raises for a key outside it too. False keeps real values and skips unused
            keys, with a `LoadWarning` if the load looks wrong.

    Raises:
        MaterializeError: The checkpoint is bad, or does not fit the model. See its `.report`.

    Examples:
        >>> with torch.device("meta"):
        ...     model = torch.nn.Linear(2, 1, bias=False)
        >>> report = materialize(model, {"module.weight": torch.ones(1, 2)})
        >>> report.prefix, model.weight.tolist()
        ('module.', [[1.0, 1.0]])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module; got {type(model).__name__}. For a pipeline, pass "
            "each of its modules in turn."
        )
    from .driver import load_model
    from .options import LoadOptions

    options = device, dtype, prefix, rename, init, mmap, progress, convert, strict, ignore
    return load_model(model, source, LoadOptions._make(options), bool(dry_run))
