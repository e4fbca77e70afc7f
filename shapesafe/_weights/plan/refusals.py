"""Says why a plan has tensors with no value, and what cures each kind."""

from collections import Counter
from collections.abc import Sequence

from ..checkpoint.contents import Unreadable
from ..checkpoint.text import printable, some
from ..errors import MaterializeError
from ..model.slots import Slot
from ..report import components
from .plan import MISSING, Choice, Plan
from .reporting import report_of
from .stray_scales import refuse_stray_scales

NOT_IN_CHECKPOINT = "not in the checkpoint"
WRONG_SHAPE = "of another shape in the checkpoint"
EMPTY = "empty, of shape (0,), in the checkpoint or in the model"
WRONG_KIND = "of another kind of number in the checkpoint"
WRAPPED = "held by a tensor subclass that only its own library can fill"
NO_RECORD = "on the meta device with no record of how they were made, and no hook sets them"
NEVER_WRITTEN = "left wholly or partly uninitialised by their constructor, and no hook sets them"

_SHOWN = 8


def refuse_no_match(plan: Plan) -> None:
    """Called if no slot has a key. That is fine only if none was to be expected."""
    names = list(plan.inventory.saved_names())
    if plan.checkpoint is None or plan.extra_state or not (names or plan.checkpoint.entries):
        return
    report = report_of(plan)
    report.missing = [s.name for s in plan.inventory.slots if s.is_saved and s.is_meta]
    unread = [x.name for x in plan.checkpoint.extras.values() if isinstance(x, Unreadable)]
    objects = (
        f" Its objects were not built: {some(unread)}. If the weights are in one of them and you "
        "trust the file, load it yourself and pass its state dict."
    ) * bool(unread and not plan.renamed)
    tried = f", with prefix '{printable(plan.prefix.text)}'" if plan.prefix.text else ""
    raise MaterializeError(
        f"Nothing matches: no key of the checkpoint names a tensor of the model{tried}. "
        f"The checkpoint has {some(list(plan.renamed)) or 'no tensors'}; the model "
        f"({type(plan.inventory.modules[0][1]).__name__}) has {some(names) or 'none'}.{objects}\n"
        "The file is for another model, or in another library's layout. Convert it, or map its "
        "names with rename= or prefix=.",
        report,
    )


def refuse_incomplete(plan: Plan) -> Plan:
    if missing := [choice for choice in plan.choices if choice.origin == MISSING]:
        raise MaterializeError(_explain(plan, missing))
    refuse_stray_scales(plan)
    return plan


def _explain(plan: Plan, missing: list[Choice]) -> str:
    lines = [f"No value for {len(missing)} of the model's {len(plan.choices)} tensors."]
    reasons = dict.fromkeys(choice.problem for choice in missing)
    for reason in sorted(reasons, key=lambda reason: reason in (NO_RECORD, NEVER_WRITTEN)):
        group = [choice for choice in missing if choice.problem == reason]
        names = _gathered([choice.slot for choice in group], plan.inventory.slots)
        if reason in (WRONG_SHAPE, WRONG_KIND):
            shown = [_difference(choice) for choice in group]
        else:
            shown = [_with_members(name, members) for name, members in names.items()]
        if len(shown) > _SHOWN:
            shown[_SHOWN:] = [f"and {len(shown) - _SHOWN} more; see the error's .report.missing"]
        lines += [f"These are {reason}:", *(f"  {line}" for line in shown)]
        is_most = 2 * len(group) > sum(slot.is_saved for slot in plan.inventory.slots)
        lines.append(_cure(reason, list(names), plan.unused, is_most))
    return "\n".join(lines)


def _difference(choice: Choice) -> str:
    slot, entry = choice.slot, choice.sources[0].entry
    shapes, dtypes = (tuple(slot.shape), entry.shape), (slot.dtype, entry.dtype)
    ours, theirs = shapes if choice.problem == WRONG_SHAPE else dtypes
    return f"{slot.name}: {ours} in the model, {theirs} in the checkpoint"


def _with_members(name: str, members: list[str]) -> str:
    return members[0] if len(members) == 1 else f"all of {name}: {some(members)}"


def _gathered(group: list[Slot], slots: Sequence[Slot]) -> dict[str, list[str]]:
    """The group's names, under the outermost modules that have nothing else saved."""

    def outer_names(slot: Slot) -> list[str]:
        return [slot.name[:at] for at, letter in enumerate(slot.name) if letter == "."]

    inside = set(group)
    others = Counter(
        name for slot in slots if slot.is_saved and slot not in inside for name in outer_names(slot)
    )
    gathered: dict[str, list[str]] = {}
    for slot in group:
        whole = (name for name in outer_names(slot) if slot.is_saved and not others[name])
        gathered.setdefault(next(whole, slot.name), []).append(slot.name)
    return gathered


def _cure(reason: str, names: list[str], unused: Sequence[str], is_most: bool) -> str:
    init = f"init={names[0]!r}" if len(names) == 1 else f"init={names!r}"
    if len(names) > 4:
        init = "their names or globs as init="
    if reason == NOT_IN_CHECKPOINT and is_most and unused:
        return (
            f"That is most of the model, and these keys are unused: {some(components(unused))}. "
            "The file is for another model, or has other names. Map them with rename= or convert=."
        )
    if reason == EMPTY:
        return (
            "DeepSpeed's ZeRO-3 leaves such weights where it has not gathered them. Make the "
            "checkpoint with its zero_to_fp32.py, and load it before DeepSpeed shards the model."
        )
    if reason == WRONG_SHAPE and is_most and len(names) > 1:
        return "That is most of the model. Build it with the checkpoint's config."
    if reason == NOT_IN_CHECKPOINT:
        cure = f"Check that the config is the checkpoint's. If they are new, pass {init}."
        if unused:
            cure += (
                " If they are saved under other names, pass rename=; unused keys: "
                f"{some(components(unused))}."
            )
        return cure
    if reason == WRONG_SHAPE:
        return f"Build the model with the checkpoint's sizes or, for a new head, pass {init}."
    if reason == WRONG_KIND:
        return "Integer weights are usually quantised; load them with the library that wrote them."
    if reason == WRAPPED:
        return "Load the original model first, then convert or quantise it."
    if reason == NEVER_WRITTEN:
        return "Initialise them in the constructor, or load them from a checkpoint."
    return (
        "Build the model under shapesafe.deferred_init(), which records that. On a meta model, "
        f"{init} uses a module's reset_parameters(), where that sets the whole tensor."
    )
