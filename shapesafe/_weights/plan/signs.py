"""The signs that a load which succeeds is wrong all the same, and what `strict` makes of them."""

import re
from collections.abc import Iterator
from typing import Any

from ..checkpoint.text import some
from ..errors import MaterializeError
from ..model.slots import PARAMETER
from ..report import components
from .plan import KEPT, LOADED, Plan
from .spellings import unwrapped

_ADAPTER = re.compile(r"(?i)(^|[._])(lora|lokr|hada|ia3)[._]")
_CAUSES = {
    r"\.base_layer\.": "They were saved from a model with PEFT's layers: merge its adapter first.",
    _ADAPTER.pattern: "They are an adapter, which is not applied: merge it, or load it with PEFT.",
    r"\.(qweight|qzeros|weight_packed)$": (
        "They are quantised, as by GPTQ or AWQ: load them with the library that wrote them."
    ),
}
_OTHER_CONFIG = (
    "The config is probably not the checkpoint's. If they only have other names, pass rename=."
)


_PEFT_MODEL = "The model has PEFT's layers: load it first, and add the adapter afterwards."
_NEW_HEAD = (
    "If those parameters are a new head, name it in init=. If they have other names, pass rename=."
)
_OTHER_PART = "If they are another component's, drop them with a rename= function."


def find_signs(plan: Plan) -> Plan:
    strict = plan.options.strict
    signs = [] if strict is False else list(_signs(plan, bool(strict)))
    if strict and signs:
        raise MaterializeError("\n".join(["With strict=True, nothing was loaded.", *signs]))
    return plan._replace(signs=tuple(signs))


def _signs(plan: Plan, strict: bool) -> Iterator[str]:
    inside, outside = _unused(plan)
    kept = [
        c.slot.name
        for c in plan.choices
        if c.origin == KEPT and c.slot.places[0].kind == PARAMETER and c.slot not in plan.fresh
    ]
    beside, has_more_layers = _beside_loaded(plan, inside)
    adapters = [key for key in (*inside.values(), *outside) if _ADAPTER.search(key)]
    keys = list(dict.fromkeys([*(inside.values() if kept or strict else beside), *adapters]))
    keys = list(dict.fromkeys(keys + outside * strict))
    if kept and (keys or strict):
        yield f"These parameters keep their old values: {some(components(kept), 6)}."
    if keys:
        likely = [
            cause for pattern, cause in _CAUSES.items() if re.search(pattern, "\n".join(keys), re.M)
        ]
        likely += [_PEFT_MODEL] * any(".base_layer." in name for name in kept)
        likely += ["The config probably has too few layers."] * has_more_layers
        likely.append(_OTHER_CONFIG if beside else _NEW_HEAD if kept else _OTHER_PART)
        yield f"These keys are unused: {some(components(keys), 6)}. {likely[0]}"
    if plan.checkpoint is not None and plan.checkpoint.beside:
        yield (
            f"The folder also holds {some(plan.checkpoint.beside)}, which was not loaded: an "
            "adapter, or a second model. Merge an adapter first, or pass the file that you mean."
        )
    if offloaded := [
        prefix[:-1] or "the model" for prefix, m in plan.inventory.modules if _offloads(m)
    ]:
        yield (
            f"accelerate's offload hooks, on {some(offloaded)}, will replace these weights and put "
            "them back on the meta device in the next forward pass. First call "
            "accelerate.hooks.remove_hook_from_module(model, recurse=True)."
        )


def _unused(plan: Plan) -> tuple[dict[str, str], list[str]]:
    """Those that count: the keys inside the prefix, by the model's names, and the others."""
    unused = set(plan.unused)
    if not (unused or plan.options.convert):
        return {}, []
    taken = {id(source.entry) for choice in plan.choices for source in choice.sources}
    inside = {
        name: source.keys[0] if unused.issuperset(source.keys) else name
        for name, source in plan.sources.items()
        if source.keys and id(source.entry) not in taken and not name.endswith("_extra_state")
    }
    # A tensor that `init` names displaces its key, and old versions saved what is now computed.
    held = {unwrapped(place.name) for slot in plan.inventory.slots for place in slot.places}
    fresh = tuple(f"{pattern.removesuffix('.')}." for pattern in plan.options.init)
    ignored = {n for n in inside if n.startswith(fresh) or n.endswith(".num_batches_tracked")}
    if plan.checkpoint is not None and plan.checkpoint.scales:  # Any that mattered was refused.
        ignored.update(n for n in inside if re.search(r"(scale|zero_point|comfy_quant)$", n))
    for library in plan.libraries:
        scope = unwrapped(library.prefix)
        own = [name[len(scope) :] for name in inside if name.startswith(scope)]
        ignored.update(scope + name for name in library.may_be_unused(own))
    inside = {n: key for n, key in inside.items() if n not in ignored and unwrapped(n) not in held}
    outside = [s for name, s in plan.renamed.items() if plan.prefix.apply(name) is None]
    return inside, [key for source in outside for key in source.keys if key in unused]


def _beside_loaded(plan: Plan, unused: dict[str, str]) -> tuple[list[str], bool]:
    """The keys in a layer or a numbered block that was loaded; and if one is a further block."""
    if not unused:
        return [], False
    modules = {unwrapped(prefix) for prefix, _ in plan.inventory.modules}
    parents = {_parent(prefix) for prefix in modules if prefix}
    loaded = {unwrapped(p.name) for c in plan.choices if c.origin == LOADED for p in c.slot.places}
    loaded = {name[: at + 1] for name in loaded for at, c in enumerate(name) if c == "."} | {""}
    keys, has_more_layers = [], False
    for name, key in unused.items():
        module = ""
        for segment in unwrapped(name).split(".")[:-1]:
            if f"{module}{segment}." not in modules:
                break
            module += f"{segment}."
        first, dot, _ = unwrapped(name)[len(module) :].partition(".")
        is_layer = module not in parents and bool(module or not dot)
        is_next = first.isdigit() and f"{module}0." in modules
        if module in loaded and (is_layer or is_next or re.search(r"(^|\.)\d+\.", module)):
            keys.append(key)
            has_more_layers |= is_next
    return keys, has_more_layers


def _parent(prefix: str) -> str:
    return prefix[: prefix.rfind(".", 0, -1) + 1]


def _offloads(module: Any) -> bool:
    hook = vars(module).get("_hf_hook")
    return any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))
