"""Runs the modules' own `load_state_dict` hooks, on a copy and before anything is read.

The hooks are given deferred tensors. A key that they only move still streams from the file;
a value that they compute is computed later, from its recorded steps.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.torch_private.dispatch import no_torch_function
from .._runtime.torch_private.modules import (
    load_own_state,
    overrides_loading,
    pre_load_hooks,
    tables_of,
    unsaved_buffers,
)
from . import stream
from .checkpoint import Entry
from .deferred import Ref, is_defined, produced_by, recording, ref_of, steps_of
from .deferred.history import record_of
from .errors import MaterializeError
from .inventory import Modules
from .matching import Keys, Source
from .shadow import Shadow, blamed_on, is_fsdp_hook, stand_in_with_value


class _Read:
    """The first step of a checkpoint's tensor."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.dtype = source.entry.dtype if source.scale is None else torch.float32

    def __call__(self) -> Tensor:
        source = self.source
        request = stream.Request(source.keys[0], source.entry, self.dtype, source.scale)
        return stream.load([request], progress=False)[0]


def run_load_hooks(
    modules: Modules, keys: Keys, seeds: torch.Generator
) -> list[tuple[nn.Module, str, Any]]:
    """Let the hooks rewrite `keys.state`. Gives the attributes that they set on their modules."""
    overriding = {k for k in {type(m) for _, m in modules} if overrides_loading(k)}
    hooked = {
        prefix
        for prefix, module in modules
        if type(module) in overriding or not all(map(is_fsdp_hook, pre_load_hooks(module).values()))
    }
    if not hooked:
        return []
    run = _Run(keys, hooked, seeds)
    keys.state = run.descend("", modules[0][1], keys.state)
    for name, value in list(keys.state.items()):
        source = _source_of(value) if isinstance(value, Tensor) else value
        if not isinstance(source, Source):
            del keys.state[name]
        else:
            keys.state[name] = source._replace(name=name)
    return list(run.shadow.changed_attributes())


class _Run:
    def __init__(self, keys: Keys, hooked: set[str], seeds: torch.Generator) -> None:
        self.keys = keys
        self.hooked = hooked
        self.seeds = seeds
        self.shadow = Shadow(stand_in_with_value)
        self.on_the_way = {
            prefix[: at + 1] for prefix in hooked for at, c in enumerate(prefix) if c == "."
        }

    def descend(self, prefix: str, module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
        """As `load_state_dict` does, show each module the keys under its prefix."""
        if prefix in self.hooked:
            self.call_hooks(prefix, module, state)
        groups: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in state.items():
            if key.startswith(prefix):
                groups[key[len(prefix) :].partition(".")[0]][key] = value
        for name, child in tables_of(module)[2].items():
            if f"{prefix}{name}." in self.on_the_way:
                groups[name] = self.descend(f"{prefix}{name}.", child, groups[name])
        return {key: value for group in groups.values() for key, value in group.items()}

    def call_hooks(self, prefix: str, module: nn.Module, state: dict[str, Any]) -> None:
        for key, value in state.items():
            if isinstance(value, Source):
                read = _Read(value)
                state[key] = produced_by(read, value.entry.shape, read.dtype)
        copy = self.shadow.of(module)
        hooks = pre_load_hooks(module).values()
        bound = [self.shadow.hook(hook) for hook in hooks if not is_fsdp_hook(hook)]
        pre_load_hooks(copy).clear()
        before = {leaf: _moment(tensor) for leaf, tensor in _saved_tensors(copy).items()}
        metadata = self.keys.metadata(prefix)
        errors: list[str] = []
        with blamed_on(prefix, module, "A load hook"), recording(self.seeds, watched=False):
            if overrides_loading(type(module)):
                pre_load_hooks(copy).update(enumerate(bound))
                # Extra state is set later, from real values.
                vars(copy)["set_extra_state"] = lambda state: None
                errors = load_own_state(copy, state, prefix, metadata)
                del vars(copy)["set_extra_state"]
            else:
                for hook in bound:
                    hook(state, prefix, metadata, True, [], [], errors)
        # The plan reports wrong shapes itself, unless `init` makes them harmless.
        errors = [error for error in errors if not str(error).startswith("size mismatch")]
        if errors:
            raise MaterializeError(
                f"{type(module).__name__} at '{prefix[:-1]}' refuses the checkpoint: {errors[0]}"
            )
        for leaf, tensor in _saved_tensors(copy).items():
            if leaf not in before:
                raise MaterializeError(
                    f"A load hook of {type(module).__name__} creates '{prefix}{leaf}', which the "
                    "model does not have yet. Register it in the constructor, with its shape."
                )
            if _moment(tensor) != before[leaf]:
                state[prefix + leaf] = _copied_into(tensor)


def _saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters, buffers, _ = tables_of(module)
    unsaved = unsaved_buffers(module)
    pairs = (*parameters.items(), *buffers.items())
    return {leaf: t for leaf, t in pairs if t is not None and leaf not in unsaved}


def _moment(tensor: Tensor) -> object:
    """Changes whenever the tensor is written to or given other memory."""
    if not tensor.is_meta:
        return id(tensor)
    record = record_of(tensor)
    return record, len(record.writes), record.live is None


def _copied_into(tensor: Tensor) -> Any:
    """What was last copied over the whole of `tensor`, before any cast; or else `tensor`."""
    if tensor.is_meta:
        ref = ref_of(tensor)
        step, replaced = ref.record.writes[-1] if ref.count else (None, 0)
        if step is not None and step.func is torch.ops.aten.copy_.default and step.reads:
            written, value = step.args[:2]
            same = (written.shape, written.stride) == (ref.shape, ref.stride)
            if same and replaced == ref.record.nbytes and value.shape == ref.shape:
                return _source_at(value)
    return tensor


def _source_of(tensor: Tensor) -> Source | None:
    with no_torch_function():
        return _source_at(ref_of(tensor)) if tensor.is_meta else Source((), Entry.of(tensor))


def _source_at(ref: Ref) -> Source | None:
    steps = steps_of(ref)
    reads = [step.func for step in steps if isinstance(step.func, _Read)]
    if len(steps) == len(reads) == 1:
        whole = steps[0].made[0]
        if whole is not None and all(
            getattr(ref, name) == getattr(whole, name)
            for name in ("shape", "stride", "offset", "dtype", "bits")
        ):
            return reads[0].source
    if not is_defined(ref):
        return None
    keys = tuple(key for read in reads for key in read.source.keys)
    return Source(keys, Entry(tuple(ref.shape), ref.dtype), computed=ref)
