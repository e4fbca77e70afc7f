"""Checks `materialize`'s keyword arguments."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

Rename = Callable[[str], "str | None"]
Convert = Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]


class LoadOptions(NamedTuple):
    """Holds `materialize`'s keyword arguments. They have these types after `check_options`."""

    device: torch.device
    dtype: torch.dtype | str | None
    prefix: str | None
    rename: Rename | None
    init: tuple[str, ...]
    mmap: bool
    progress: bool | None
    convert: Convert | None = None
    strict: bool | None = None
    ignore: tuple[str, ...] = ()


def check_options(given: LoadOptions) -> LoadOptions:
    """Return the options in one form each, or raise for one that cannot be used."""
    prefix, rename, convert = given.prefix, given.rename, given.convert
    if prefix is not None and not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, such as 'module.', or None; got {prefix!r}.")
    if not isinstance(given.mmap, bool):
        raise TypeError(f"mmap must be True or False; got {given.mmap!r}.")
    for name, flag in ("progress", given.progress), ("strict", given.strict):
        if flag is not None and not isinstance(flag, bool):
            raise TypeError(f"{name} must be True, False or None; got {flag!r}.")
    if convert is not None and not callable(convert):
        raise TypeError(
            "convert must be a function from a dict of tensors to another; got a "
            f"{type(convert).__name__}. To change names alone, pass rename=."
        )
    if not (rename is None or isinstance(rename, Mapping) or callable(rename)):
        raise TypeError(
            "rename must be a function of the key, or a mapping of dotted segments; got "
            f"{type(rename).__name__}."
        )
    return given._replace(
        device=_device(given.device),
        dtype=_dtype(given.dtype),
        rename=_segment_replacer(rename) if isinstance(rename, Mapping) else rename,
        init=_patterns("init", given.init),
        ignore=_patterns("ignore", given.ignore),
    )


def _device(device: object) -> torch.device:
    if isinstance(device, bool) or not isinstance(device, (str, int, torch.device)):
        raise TypeError(f"device must be one device, such as 'cpu' or 'cuda:0'; got {device!r}.")
    try:
        # A tensor's device has its index filled in, so it compares equal to other tensors'.
        resolved = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"device={device!r} cannot be used here: {reason}") from error
    if resolved.type == "meta":
        raise ValueError(
            "device='meta' holds no values. To see what would be loaded, pass dry_run=True."
        )
    return resolved


def _dtype(dtype: object) -> torch.dtype | str | None:
    if isinstance(dtype, torch.dtype):
        if not dtype.is_floating_point:
            raise ValueError(f"dtype must be a floating type; a cast to {dtype} ruins weights.")
    elif dtype is not None and not (isinstance(dtype, str) and dtype == "checkpoint"):
        error = ValueError if isinstance(dtype, str) else TypeError
        raise error(f"dtype must be a torch.dtype, 'checkpoint' or None; got {dtype!r}.")
    return dtype


def _patterns(option: str, given: Any) -> tuple[str, ...]:
    if given is None:
        return ()
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    patterns = (given,) if is_one else tuple(given)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{option} must be a tensor's name, a module's name or a glob, or several; got a "
                f"{type(pattern).__name__}. {option}='*' names everything."
            )
    return patterns


def _segment_replacer(mapping: Mapping[object, object]) -> Rename:
    """Return a function that replaces runs of whole segments, longest first, in one pass."""
    runs: dict[tuple[str, ...], str] = {}
    for old, new in mapping.items():
        if not (isinstance(old, str) and isinstance(new, str)):
            raise TypeError(f"rename must map strings to strings; got {old!r}: {new!r}.")
        if not old.strip("."):
            raise ValueError("rename cannot replace an empty segment. To add one, pass prefix=.")
        runs[tuple(old.strip(".").split("."))] = new.strip(".")
    lengths = sorted({len(run) for run in runs}, reverse=True)

    def replace(key: str) -> str:
        segments, result, at = tuple(key.split(".")), [], 0
        while at < len(segments):
            run = next(filter(runs.__contains__, (segments[at : at + n] for n in lengths)), ())
            result.append(runs[run] if run else segments[at])
            at += len(run) or 1
        return ".".join(filter(None, result))

    return replace
