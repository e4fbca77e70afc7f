"""Says why a plan has tensors with no value, and what cures each kind."""

from __future__ import annotations

from collections import Counter

from .checkpoint.text import printable, some
from .inventory import Slot
from .report import Report, components

NOT_IN_CHECKPOINT = "not in the checkpoint"
WRONG_SHAPE = "of another shape in the checkpoint"
WRONG_KIND = "of another kind of number in the checkpoint"
WRAPPED = "held by a tensor subclass that only its own library can fill"
NO_RECORD = "on the meta device with no record of how they were made, and no hook sets them"
NEVER_WRITTEN = "left wholly or partly uninitialised by their constructor, and no hook sets them"

_SHOWN = 8


def explain(problems: dict[Slot, str], slots: list[Slot], report: Report) -> str:
    lines = [f"No value for {len(problems)} of the model's {len(slots)} tensors."]
    for reason in dict.fromkeys(problems.values()):
        group = [slot for slot, each in problems.items() if each == reason]
        names = _gathered(group, slots)
        if reason in (WRONG_SHAPE, WRONG_KIND):
            shown = [_difference(slot, reason) for slot in group[:_SHOWN]]
        else:
            shown = [_with_members(name, members) for name, members in names.items()][:_SHOWN]
        listed = len(group) if reason in (WRONG_SHAPE, WRONG_KIND) else len(names)
        if listed > _SHOWN:
            shown.append(f"and {listed - _SHOWN} more; see the error's .report.missing")
        lines += [f"These are {reason}:", *(f"  {line}" for line in shown)]
        lines.append(_cure(reason, list(names), report))
    return "\n".join(lines)


def _difference(slot: Slot, reason: str) -> str:
    entry = slot.sources[0].entry
    ours, theirs = (
        (tuple(slot.shape), entry.shape) if reason == WRONG_SHAPE else (slot.dtype, entry.dtype)
    )
    return f"{slot.name}: {ours} in the model, {theirs} in the checkpoint"


def _with_members(name: str, members: list[str]) -> str:
    return members[0] if len(members) == 1 else f"all of {name}: {some(members)}"


def _gathered(group: list[Slot], slots: list[Slot]) -> dict[str, list[str]]:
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


def _cure(reason: str, names: list[str], report: Report) -> str:
    init = f"init={names[0]!r}" if len(names) == 1 else f"init={names!r}"
    if len(names) > 4:
        init = "their names or globs as init="
    if reason == NOT_IN_CHECKPOINT:
        cure = f"Check that the config is the checkpoint's. If they are new, pass {init}."
        if report.unused:
            cure += (
                " If they are saved under other names, pass rename=; unused keys: "
                f"{some(components(report.unused))}."
            )
        return cure
    if reason == WRONG_SHAPE:
        return f"Build the model with the checkpoint's sizes or, for a new head, pass {init}."
    if reason == WRONG_KIND:
        return "Integer weights are usually quantised; load them with the library that wrote them."
    if reason == WRAPPED:
        return "Load the plain model first, then convert or quantise it."
    if reason == NEVER_WRITTEN:
        return "Initialise them in the constructor, or load them from a checkpoint."
    return (
        "Build the model under shapesafe.deferred_init(), which records that. On a meta model, "
        f"{init} uses a module's reset_parameters(), where that sets the whole tensor."
    )


def unmatched_pattern(pattern: str, names: list[str]) -> str:
    import difflib

    near = [name for name in names if name.endswith(f".{pattern}")]
    near = near or difflib.get_close_matches(pattern, names[:2000], 3)
    outermost = [name for name in names if "." not in name]
    hint = f"Did you mean {some(near, 3)}?" if near else f"It has {some(outermost, 8) or 'none'}."
    return f"init='{printable(pattern)}' matches no tensor of the model. {hint}"
