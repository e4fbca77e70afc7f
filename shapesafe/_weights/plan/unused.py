"""Finds the unused keys that may be a fault, and says what they probably mean."""

import re
from collections.abc import Collection
from typing import NamedTuple

from ..._runtime.text import some
from ..report import components
from .patterns import by_outermost_module, is_named_by, option_for
from .plan import LOADED, Plan
from .refusals import has_peft_layers
from .spellings import unwrapped

_ADAPTER = re.compile(r"(?i)(^|[._])(lora|lokr|hada|ia3)[._]")
_CAUSES = {
    r"\.base_layer\.": "They were saved from a model with PEFT's layers: merge its adapter first.",
    _ADAPTER.pattern: "They are an adapter, which is not applied: merge it, or load it with PEFT.",
    r"\.(qweight|qzeros|weight_packed)$": (
        "They are quantised, as by GPTQ or AWQ: load them with the library that wrote them."
    ),
}
# ComfyUI's `scaled_fp8` only marks the file's format.
_BOOKKEEPING = re.compile(r"(^|\.)(num_batches_tracked|scaled_fp8)$|_extra_state$")
# What only 8-bit arithmetic needs. One that the weights need was refused earlier.
_BESIDE_FP8 = re.compile(r"(scale|zero_point|comfy_quant)$|^scale_(in|out)put$")
_OF_FP8_ATTENTION = re.compile(r"(^|\.)(q|k|v|kv|prob)_scale$")


class Unused(NamedTuple):
    """The keys that nothing read, less those that are never a fault or that `ignore` names."""

    inside: dict[str, str]  # Those inside the prefix, by the names that the model would give them.
    outside: list[str]
    in_layers: list[str]  # The names of those inside a layer or a numbered block that was loaded.
    has_more_layers: bool

    def adapters(self) -> dict[str, str]:
        return {name: key for name, key in self.all().items() if _ADAPTER.search(key)}

    def all(self) -> dict[str, str]:
        return self.inside | {key: key for key in self.outside}


def find_unused(plan: Plan) -> Unused:
    unused, ignore = set(plan.unused), plan.options.ignore
    if not (unused or plan.options.convert):
        return Unused({}, [], [], False)
    taken = {id(source.entry) for choice in plan.choices for source in choice.sources}
    inside = {
        name: source.keys[0] if unused.issuperset(source.keys) else name
        for name, source in plan.sources.items()
        if source.keys and id(source.entry) not in taken
    }
    harmless = _harmless(plan, inside)
    inside = {
        name: key
        for name, key in inside.items()
        if not (name in harmless or is_named_by(ignore, name) or is_named_by(ignore, key))
    }
    outside = [
        key
        for name, source in plan.renamed.items()
        if plan.prefix.apply(name) is None and not _BOOKKEEPING.search(name)
        for key in source.keys
        if key in unused and not (is_named_by(ignore, name) or is_named_by(ignore, key))
    ]
    return Unused(inside, outside, *_in_loaded_layers(plan, inside))


def _harmless(plan: Plan, unused: dict[str, str]) -> set[str]:
    """Return the names of the unused keys that are never a fault."""
    assert plan.checkpoint is not None
    # A tensor that `init` names displaces its key, and old versions saved what is now computed.
    held = {unwrapped(place.name) for slot in plan.inventory.slots for place in slot.places}
    fresh = tuple(f"{pattern.removesuffix('.')}." for pattern in plan.options.init)
    found = {n for n in unused if unwrapped(n) in held or n.startswith(fresh)}
    found.update(filter(_BOOKKEEPING.search, unused))
    dtypes = {key: entry.dtype for key, entry in plan.checkpoint.entries.items()}
    fp8 = [key for key, dtype in dtypes.items() if dtype.itemsize == 1 and dtype.is_floating_point]
    if scaled := {key.rpartition(".")[0] for key in fp8 if not _BOOKKEEPING.search(key)}:
        for name, key in unused.items():
            module, _, leaf = key.rpartition(".")
            owner = module.rpartition(".")[0] if module.endswith("quantizer") else module
            if (owner in scaled and _BESIDE_FP8.search(leaf)) or _OF_FP8_ATTENTION.search(key):
                found.add(name)
    for library in plan.libraries:
        scope = unwrapped(library.prefix)
        own = [name[len(scope) :] for name in unused if name.startswith(scope)]
        found.update(scope + name for name in library.may_be_unused(own))
    return found


def _in_loaded_layers(plan: Plan, unused: Collection[str]) -> tuple[list[str], bool]:
    """Return the names in a loaded layer or numbered block, and whether one is a further block."""
    if not unused:
        return [], False
    modules = {unwrapped(prefix) for prefix, _ in plan.inventory.modules}
    parents = {prefix[: prefix.rfind(".", 0, -1) + 1] for prefix in modules if prefix}
    loaded = {unwrapped(p.name) for c in plan.choices if c.origin == LOADED for p in c.slot.places}
    loaded = {name[: at + 1] for name in loaded for at, c in enumerate(name) if c == "."} | {""}
    names, has_more_layers = [], False
    for name in unused:
        module = ""
        for segment in unwrapped(name).split(".")[:-1]:
            if f"{module}{segment}." not in modules:
                break
            module += f"{segment}."
        first, dot, _ = unwrapped(name)[len(module) :].partition(".")
        is_layer = module not in parents and bool(module or not dot)
        is_next = first.isdigit() and f"{module}0." in modules
        if module in loaded and (is_layer or is_next or re.search(r"(^|\.)\d+\.", module)):
            names.append(name)
            has_more_layers |= is_next
    return names, has_more_layers


def unused_faults(plan: Plan, unused: Unused) -> dict[str, str]:
    """Return the unused keys that stop this load, by name."""
    if plan.options.strict is not None:
        return unused.all() if plan.options.strict else {}
    heads: set[str] = set()
    if candidates := unused.inside.keys() - unused.in_layers:
        keys = [name for name in map(plan.prefix.apply, plan.renamed) if name is not None]
        for library in plan.libraries:
            heads |= library.other_tasks(unwrapped(library.prefix), candidates, keys)
    return {n: key for n, key in unused.inside.items() if n not in heads} | unused.adapters()


def explain_unused(plan: Plan, unused: Unused, keys: dict[str, str], absent: list[str]) -> str:
    """Name these unused `keys` and their likely cause. The `absent` tensors have no key."""
    groups = by_outermost_module(keys, plan.sources.keys() - keys.keys()).values()
    examples = [keys[group[0]] for group in groups]
    shown = list(keys.values())
    shown = shown if len(shown) <= 4 else list(dict.fromkeys([examples[0], *components(shown)]))
    text = "\n".join(keys.values())
    known = [cause for pattern, cause in _CAUSES.items() if re.search(pattern, text, re.M)]
    if known:
        cause = known[0]
    elif has_peft_layers(absent):
        cause = "The model has PEFT's layers: load it first, and add the adapter afterwards."
    elif unused.has_more_layers:
        cause = "The config probably has too few layers."
    elif unused.in_layers:
        cause = "The config is probably not the checkpoint's."
    else:
        cause = "The model has no place for them, so check that its config is the checkpoint's."
    if absent and not known:
        cause += " If they only have other names, pass rename=."
    return f"These keys are unused: {some(shown, 7)}. {cause}"


def advise_ignore(plan: Plan, keys: dict[str, str]) -> str:
    """Say how to load without these `keys`, if that is meant."""
    others = plan.sources.keys() - keys.keys()
    if len(keys.keys() & plan.sources.keys()) > len(others):
        return "That is most of the checkpoint. To load only the rest, pass strict=False."
    option = option_for("ignore", plan.options.ignore, list(keys), others)
    return f"If the model is meant to do without them, pass {option}."
