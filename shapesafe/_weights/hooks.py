"""Runs the model's own tying, loading and initialising methods, on a copy of its modules."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any

import torch
from torch import Generator, Tensor, nn

from .._runtime.torch_private.dispatch import (
    no_subclass_function,
    no_torch_function,
    on_meta_device,
)
from .._runtime.torch_private.dtensor import local_shard, with_local_shard
from .._runtime.torch_private.modules import (
    load_own_state,
    load_result,
    overrides_loading,
    post_load_hooks,
    pre_load_hooks,
    tables_of,
    unsaved_buffers,
)
from .._runtime.torch_private.tensor_objects import storage_identity
from .checkpoint.contents import NO_SOURCE
from .deferred.history import Ref, is_defined, record_of, ref_of
from .deferred.operators import blank, constant
from .deferred.session import recording
from .distributed import own_hooks
from .errors import MaterializeError, blamed_on
from .model import Attribute, Inventory, Modules, Slot, classes_of, recomputed_by, slot_for
from .names import prefixes_of
from .plan.conversion import lazy_tensor, source_at, source_of
from .plan.load_plan import DERIVED, KEPT, LoadPlan, SourceTensor
from .shadow import Shadow, stand_in_with_value

# A slot, and its tensor for which a stand-in was made.
Made = tuple[Slot, Tensor]

State = dict[str, object]  # A state dict, as load hooks see it.
# The prefix of the module that a method belongs to, its name, and its arguments.
InitCall = tuple[str, str, list[nn.Module]]


def _blamed_on(prefix: str, module: nn.Module, method: str) -> AbstractContextManager[None]:
    where = f"'{prefix[:-1]}'" if prefix else "the model"
    return blamed_on(f"{method} of {where} ({type(module).__name__})")


def join_tied(inventory: Inventory) -> Inventory:
    """Return `inventory` with the slots joined that `tie_weights()` would tie.

    Ties get lost in two ways: accelerate remakes each parameter as it is registered, and
    `load_state_dict(assign=True)` replaces one name of a pair.
    """
    modules, slots = inventory.modules, inventory.slots
    kinds = {kind for kind in classes_of(modules) if hasattr(kind, "tie_weights")}
    if all(_declares_no_ties(m) for _, m in modules if type(m) in kinds):
        return inventory
    shadow = Shadow()
    owners = [(prefix, m, shadow.of(m)) for prefix, m in modules if type(m) in kinds]
    with no_torch_function():
        # By object too: transformers ties a head's bias, and then gives it new `data`.
        made_for = {
            key: (slot, place.tensor)
            for slot in slots
            for place in slot.places
            if (made := shadow.stand_ins.get(id(place.tensor))) is not None
            for key in (storage_identity(made), id(made))
        }
    # Held, so that no storage that a hook drops is freed and its address used again.
    storages = [made.untyped_storage() for made in shadow.stand_ins.values()]
    for prefix, module, copy in reversed(owners):
        # On meta it allocates nothing, and transformers then fetches no adapter.
        with _blamed_on(prefix, module, "tie_weights()"), on_meta_device():
            copy.tie_weights()

    joined = {slot: slot for slot in slots}  # What each slot that stays has become.
    absorbed_by: dict[Slot, Slot] = {}
    ties = []
    with no_torch_function():
        for slot, place in [(each, place) for each in slots for place in each.places]:
            now = shadow.at(place)
            found = None if now is None else _stands_for(now, made_for)
            if found is None or found[1] is place.tensor:
                continue
            target, tensor = found
            kept, dropped = _final(absorbed_by, target), _final(absorbed_by, slot)
            if kept is not dropped:
                are_real = not (joined[kept].is_meta or joined[dropped].is_meta)
                if are_real or kept.shape != dropped.shape:
                    continue  # Two real tensors, or two shapes, were untied on purpose.
                joined[kept] = _join(joined[kept], joined.pop(dropped))
                absorbed_by[dropped] = kept
            if now is shadow.stand_ins[id(tensor)]:
                ties.append((place, tensor))
    del storages
    views = [(view, base) for view, base in inventory.bases.items() if view in joined]
    bases = MappingProxyType({joined[v]: joined[_final(absorbed_by, base)] for v, base in views})
    return inventory._replace(slots=tuple(joined.values()), bases=bases, ties=tuple(ties))


def _declares_no_ties(module: Any) -> bool:
    """Return True for a transformers model whose `tie_weights()` would do nothing.

    From version 5, the method of transformers ties only what a model lists.
    """
    is_usual = getattr(type(module).tie_weights, "__module__", "") == "transformers.modeling_utils"
    is_listing = is_usual and vars(module).get("all_tied_weights_keys") == {}
    return is_listing and not module._tied_weights_keys


def _stands_for(tensor: Tensor, made_for: dict[int, Made]) -> Made | None:
    """Find the stand-in that has this tensor's memory and layout, or else is the same object."""
    found = made_for.get(storage_identity(tensor))
    is_whole = found and (tensor.shape, tensor.dtype) == (found[0].shape, found[0].dtype)
    return found if is_whole and tensor.is_contiguous() else made_for.get(id(tensor))


def _final(absorbed_by: dict[Slot, Slot], slot: Slot) -> Slot:
    while slot in absorbed_by:
        slot = absorbed_by[slot]
    return slot


def _join(kept: Slot, dropped: Slot) -> Slot:
    if kept.is_sharded or dropped.is_sharded:
        raise MaterializeError(
            f"tie_weights() makes '{dropped.name}' and '{kept.name}' one tensor, but they were "
            "sharded as two. Call model.tie_weights() before fully_shard."
        )
    slot, real = slot_for(kept.places + dropped.places), dropped if kept.is_meta else kept
    if real.is_meta:
        return slot
    return slot._replace(tensor=real.tensor, dtype=real.dtype, is_meta=False)


def trace_load_hooks(plan: LoadPlan, seeds: Generator) -> LoadPlan:
    """Run the pre-load hooks on a copy, and plan with the tensors and attributes they leave."""
    modules = plan.inventory.modules
    overriding = {k for k in classes_of(modules) if overrides_loading(k)}
    hooked = {
        prefix
        for prefix, module in modules
        if type(module) in overriding or ((hooks := pre_load_hooks(module)) and own_hooks(hooks))
    }
    if not hooked:
        return plan
    shadow = Shadow(stand_in_with_value)
    on_the_way = {outer for prefix in hooked for outer in prefixes_of(prefix)}

    def descend(prefix: str, module: nn.Module, state: State) -> State:
        """Show each module the keys under its prefix, as `load_state_dict` would."""
        if prefix in hooked:
            _call_load_hooks(plan, prefix, module, state, shadow, seeds)
        groups: dict[str, State] = defaultdict(dict)
        for key, value in state.items():
            if key.startswith(prefix):
                groups[key[len(prefix) :].partition(".")[0]][key] = value
        for name, child in tables_of(module)[2].items():
            if f"{prefix}{name}." in on_the_way:
                groups[name] = descend(f"{prefix}{name}.", child, groups[name])
        return {key: value for group in groups.values() for key, value in group.items()}

    sources = {}
    for name, value in descend("", modules[0][1], dict(plan.sources)).items():
        source = source_of(value) if isinstance(value, Tensor) else value
        if isinstance(source, SourceTensor):
            sources[name] = source._replace(name=name)
    attributes = tuple(shadow.changed_attributes())
    return plan._replace(sources=MappingProxyType(sources), attributes=attributes)


def _call_load_hooks(
    plan: LoadPlan, prefix: str, module: nn.Module, state: State, shadow: Shadow, seeds: Generator
) -> None:
    """Run one module's pre-load hooks on its copy, and add to `state` what they write to it."""
    for key, value in state.items():
        if isinstance(value, SourceTensor):
            state[key] = lazy_tensor(value)
    copy = shadow.of(module)
    bound = [shadow.hook(hook) for hook in own_hooks(pre_load_hooks(module))]
    pre_load_hooks(copy).clear()
    before = {leaf: _moment(tensor) for leaf, tensor in _saved_tensors(copy).items()}
    metadata = _metadata(plan, prefix)
    errors: list[str] = []
    with _blamed_on(prefix, module, "A load hook"), recording(seeds, watched=False):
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
    if errors := [error for error in errors if not str(error).startswith("size mismatch")]:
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


def _metadata(plan: LoadPlan, prefix: str) -> dict[str, object]:
    """Return what `state_dict()` noted of the module at `prefix`, such as its version."""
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
    """Return a value that changes whenever the tensor is written to or given other memory."""
    if not tensor.is_meta:
        return id(tensor)
    record = record_of(tensor)
    return record, len(record.writes), record.live is None


def _copied_into(tensor: Tensor) -> Tensor | SourceTensor | None:
    """Return what was last copied over the whole of `tensor`, before any cast, or else `tensor`."""
    if tensor.is_meta:
        ref = ref_of(tensor)
        step, replaced = ref.record.writes[-1] if ref.count else (None, 0)
        if step is not None and step.func is torch.ops.aten.copy_.default and step.reads:
            written, value = step.args[:2]
            same = (written.shape, written.stride) == (ref.shape, ref.stride)
            if same and replaced == ref.record.nbytes and value.shape == ref.shape:
                return source_at(value)
    return tensor


def _library_init_calls(modules: Mapping[str, nn.Module], prefix: str) -> Iterator[InitCall]:
    """Yield the call of the nearest transformers `_init_weights`, and that of timm's hook."""
    for outer in reversed([*prefixes_of(prefix)]):
        if _initialises_modules(type(modules[outer])):
            yield outer, "_init_weights", [modules[prefix]]
            break
    if hasattr(type(modules[prefix]), "init_non_persistent_buffers"):
        yield prefix, "init_non_persistent_buffers", []


def _reset_calls(modules: Mapping[str, nn.Module], prefix: str) -> Iterator[InitCall]:
    for name in ("reset_parameters", "_reset_parameters"):
        if hasattr(type(modules[prefix]), name):
            yield prefix, name, []
            break


def _initialises_modules(kind: type[nn.Module]) -> bool:
    method = getattr(kind, "_init_weights", None)
    # timm has methods of this name too, but they are only a part of its constructors' work.
    if not inspect.isfunction(method) or method.__module__.startswith("timm."):
        return False
    code = inspect.unwrap(method).__code__
    defaults = len(inspect.unwrap(method).__defaults__ or ())
    is_static = isinstance(inspect.getattr_static(kind, "_init_weights"), staticmethod)
    return code.co_argcount - defaults + is_static == 2


def trace_init_hooks(
    named: Modules, seeds: Generator, slots: list[Slot], use_reset: bool
) -> dict[Slot, Ref]:
    """Return the values that the libraries' hooks, or `reset_parameters()`, give these slots.

    The methods run on a copy whose tensors are deferred, so the tensors that are not wanted cost
    nothing. A value is trusted only if the method wrote every element of it.
    """
    if not slots:
        return {}
    modules, find = dict(named), _reset_calls if use_reset else _library_init_calls
    prefixes = {id(module): prefix for prefix, module in reversed(named)}
    owners = {prefixes[id(place.module)] for slot in slots for place in slot.places}
    involved = {outer for prefix in owners for outer in prefixes_of(prefix)}
    # Children first, as in a constructor: a parent may rescale what its children drew.
    order = [prefix for prefix, _ in named if prefix in involved]
    order.sort(key=lambda prefix: -prefix.count("."))
    calls = [call for prefix in order for call in find(modules, prefix)]
    if not calls:
        return {}

    wanted = {id(place.tensor) for slot in slots for place in slot.places}

    def stand_in(tensor: Tensor) -> Tensor:
        if id(tensor) in wanted:
            return blank(tensor.shape, tensor.dtype)
        return stand_in_with_value(tensor)

    # Untied, since constructors tie last: a head must not overwrite an embedding's padding row.
    shadow = Shadow(stand_in, keep_ties=False)
    copies = {prefix: shadow.of(modules[prefix]) for prefix, _, _ in calls}  # With their children.
    with recording(seeds, watched=False):
        for prefix, name, arguments in calls:
            with _blamed_on(prefix, copies[prefix], f"{name}()"):
                getattr(copies[prefix], name)(*map(shadow.of, arguments))

    values = {}
    with no_torch_function():
        for slot in slots:
            for tensor in [x for x in map(shadow.at, slot.places) if x is not None]:
                ref = ref_of(tensor if tensor.is_meta else constant(tensor))
                if ref.shape == slot.shape and is_defined(ref):
                    values[slot] = ref
                    break
    return values


def run_post_load_hooks(plan: LoadPlan, values: dict[Slot, Tensor]) -> list[Attribute]:
    """Update `values` with what the hooks do. Gives the attributes that they set."""
    modules, extra_state = plan.inventory.modules, plan.extra_state
    derived = [choice.slot for choice in plan.choices if choice.origin == DERIVED]
    hooked = [
        (prefix, module, hook)
        for prefix, module in (() if plan.checkpoint is NO_SOURCE else modules)
        if (hooks := post_load_hooks(module))
        for hook in own_hooks(hooks)
    ]
    if not (derived or hooked or extra_state):
        return []
    origins = {choice.slot: choice.origin for choice in plan.choices}
    slot_of = {id(place.tensor): slot for slot in origins for place in slot.places}

    def stand_in(tensor: Tensor) -> Tensor:
        if (slot := slot_of.get(id(tensor))) not in values:
            return (tensor if slot is None else slot.tensor).detach().clone()
        # A kept value may be the model's own memory, which a hook must not reach yet.
        value = values[slot].detach().clone() if origins[slot] == KEPT else values[slot].detach()
        return with_local_shard(slot.tensor, value) if slot.is_sharded else value

    shadow = Shadow(stand_in)
    for prefix, module in modules:
        if prefix in extra_state:
            saved = extra_state[prefix]
            state = saved.read() if isinstance(saved, SourceTensor) else saved
            with _blamed_on(prefix, module, "set_extra_state()"):
                shadow.of(module).set_extra_state(state)
    # Children first, as in `load_state_dict`.
    for prefix, module, hook in sorted(hooked, key=lambda item: -item[0].count(".")):
        with _blamed_on(prefix, module, "A post-load hook"):
            shadow.hook(hook)(shadow.of(module), load_result(list(plan.unused)))
    with no_subclass_function():
        for slot, origin in origins.items():
            now = shadow.at(slot)
            if now is not None and origin != DERIVED:
                _adopt(slot, now, values)
    for slot in derived:
        compute = recomputed_by(slot)
        assert compute is not None
        values[slot] = compute(shadow.of(slot.module)).detach()
    return list(shadow.changed_attributes())


def _adopt(slot: Slot, now: Tensor, values: dict[Slot, Tensor]) -> None:
    if now.is_meta:
        raise MaterializeError(f"A load hook put '{slot.name}' back on the meta device.")
    old = slot.tensor
    if slot.is_sharded:
        now, old = local_shard(now), local_shard(old)
    if slot in values or now.layout is not torch.strided or not torch.equal(now, old):
        values[slot] = now.detach()
