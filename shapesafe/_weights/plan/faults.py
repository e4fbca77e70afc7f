"""Raises for a plan that would give the wrong model, and says what fixes each fault."""

from collections.abc import Iterator
from typing import Any

from ..._runtime.text import some
from ..errors import MaterializeError
from ..model.slots import PARAMETER
from ..report import components
from .plan import KEPT, MISSING, Plan
from .refusals import absent_names, explain_missing, has_peft_layers, is_most_of_model
from .stray_scales import refuse_stray_scales
from .unused import Unused, advise_ignore, explain_unused, find_unused, unused_faults


def refuse_faults(plan: Plan) -> Plan:
    """Raise one error with every fault. With `strict=False`, note what to warn of instead."""
    strict = plan.options.strict
    has_missing = any(choice.origin == MISSING for choice in plan.choices)
    if not has_missing:
        refuse_stray_scales(plan)
    unused = find_unused(plan)
    lines = explain_missing(plan) if has_missing else []
    keys, absent = unused_faults(plan, unused), absent_names(plan) if unused.all() else []
    is_most = is_most_of_model(plan, absent)
    # Keys that are no fault may still be the absent tensors under other names.
    if keys or (has_missing and absent and unused.inside and (is_most or strict is False)):
        lines.append(explain_unused(plan, unused, keys or unused.inside, absent))
    if keys and not (is_most or has_peft_layers([*keys, *absent])):
        lines.append(advise_ignore(plan, keys))
    if strict is not False and (signs := [*_outside_the_keys(plan), *_absent_extra_state(plan)]):
        lines += [*signs, "To load all the same, pass strict=False."]
    if strict and plan.checkpoint is None and (kept := _kept_parameters(plan)):
        lines.append(_explain_kept(kept))
    if lines:
        opening = ["With strict=True, nothing was loaded."] if strict else []
        raise MaterializeError("\n".join(opening + lines))
    return plan._replace(warnings=tuple(_warnings(plan, unused))) if strict is False else plan


def _warnings(plan: Plan, unused: Unused) -> Iterator[str]:
    """A partial file, or another component in the file, is what `strict=False` is for."""
    kept = _kept_parameters(plan)
    names = unused.inside if kept else unused.in_layers
    if keys := {name: unused.inside[name] for name in names} | unused.adapters():
        if kept:
            yield _explain_kept(kept)
        yield explain_unused(plan, unused, keys, kept)
    yield from _outside_the_keys(plan)


def _kept_parameters(plan: Plan) -> list[str]:
    return [
        c.slot.name
        for c in plan.choices
        if c.origin == KEPT and c.slot.places[0].kind == PARAMETER and c.slot not in plan.fresh
    ]


def _explain_kept(names: list[str]) -> str:
    return f"These parameters keep their old values: {some(components(names), 6)}."


def _absent_extra_state(plan: Plan) -> Iterator[str]:
    if plan.absent_extra_state:
        yield f"This extra state is not in the checkpoint: {some(plan.absent_extra_state)}."


def _outside_the_keys(plan: Plan) -> Iterator[str]:
    if plan.checkpoint is not None and plan.checkpoint.beside:
        yield (
            f"The folder also holds {some(plan.checkpoint.beside)}, which is not loaded with "
            f"{plan.checkpoint.name}: an adapter, or a second model. Merge an adapter first, or "
            "pass the file that you mean."
        )
    if offloaded := [
        prefix[:-1] or "the model" for prefix, m in plan.inventory.modules if _offloads(m)
    ]:
        yield (
            f"accelerate's offload hooks, on {some(offloaded)}, will replace these weights and put "
            "them back on the meta device in the next forward pass. First call "
            "accelerate.hooks.remove_hook_from_module(model, recurse=True)."
        )


def _offloads(module: Any) -> bool:
    if (hook := vars(module).get("_hf_hook")) is None:
        return False
    return any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))
