"""Runs the modules' own `load_state_dict` hooks, on a copy and before anything is read."""

from collections import defaultdict
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.torch_private.modules import (
    load_own_state,
    overrides_loading,
    pre_load_hooks,
    tables_of,
    unsaved_buffers,
)
from ..deferred.history import record_of, ref_of
from ..deferred.session import recording
from ..distributed.sharding import own_hooks
from ..errors import MaterializeError
from ..model.shadow import Shadow, blamed_on, stand_in_with_value
from ..plan.plan import Plan, Source
from .lazy import lazy_tensor, source_at, source_of


def trace_load_hooks(seeds: torch.Generator, plan: Plan) -> Plan:
    """The plan, with the sources as the hooks leave them and the attributes that they set."""
    modules = plan.inventory.modules
    overriding = {k for k in {type(m) for _, m in modules} if overrides_loading(k)}
    hooked = {
        prefix
        for prefix, module in modules
        if type(module) in overriding or own_hooks(pre_load_hooks(module))
    }
    if not hooked:
        return plan
    run, sources = _Run(plan, hooked, seeds), {}
    for name, value in run.descend("", modules[0][1], dict(plan.sources)).items():
        source = source_of(value) if isinstance(value, Tensor) else value
        if isinstance(source, Source):
            sources[name] = source._replace(name=name)
    attributes = tuple(run.shadow.changed_attributes())
    return plan._replace(sources=MappingProxyType(sources), attributes=attributes)


class _Run:
    def __init__(self, plan: Plan, hooked: set[str], seeds: torch.Generator) -> None:
        self.plan = plan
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
                state[key] = lazy_tensor(value)
        copy = self.shadow.of(module)
        bound = [self.shadow.hook(hook) for hook in own_hooks(pre_load_hooks(module))]
        pre_load_hooks(copy).clear()
        before = {leaf: _moment(tensor) for leaf, tensor in _saved_tensors(copy).items()}
        metadata = _metadata(self.plan, prefix)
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
                f"{type(module).__name__} at '{prefix[:-1]}' rejects the checkpoint: {errors[0]}"
            )
        for leaf, tensor in _saved_tensors(copy).items():
            if leaf not in before:
                raise MaterializeError(
                    f"A load hook of {type(module).__name__} creates '{prefix}{leaf}', which the "
                    "model does not have yet. Register it in the constructor, with its shape."
                )
            if _moment(tensor) != before[leaf]:
                state[prefix + leaf] = _copied_into(tensor)


def _metadata(plan: Plan, prefix: str) -> dict[str, Any]:
    """What `state_dict()` noted of the module at `prefix`, such as its version."""
    assert plan.checkpoint is not None
    text, is_added = plan.prefix
    key = prefix.removeprefix(text) if is_added else text + prefix
    for outer, table in plan.checkpoint.metadata.items():
        noted = table.get(key[len(outer) : -1]) if key.startswith(outer) else None
        if isinstance(noted, Mapping):
            return {k: v for k, v in noted.items() if k != "assign_to_params_buffers"}
    return {}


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
                return source_at(value)
    return tensor
