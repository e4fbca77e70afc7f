"""Starts a plan, from the model and the options alone."""

import fnmatch
from collections.abc import Sequence

from ..._runtime.text import printable, some
from ..checkpoint.contents import Checkpoint
from ..errors import MaterializeError
from ..libraries import libraries_of
from ..model.slots import Inventory, Slot
from ..options import Options
from .plan import Plan
from .reporting import reported
from .spellings import unwrapped


def first_draft(inventory: Inventory, checkpoint: Checkpoint | None, options: Options) -> Plan:
    plan = Plan(inventory, checkpoint, options, libraries_of(inventory.modules))
    with reported(plan):
        if inventory.outsiders:
            raise MaterializeError(
                "The model holds modules that are on the meta device, but are not registered as "
                f"submodules: {some(inventory.outsiders)}. They would have no values. First call "
                "materialize on each of them, or register them, as nn.ModuleList does."
            )
        plan = plan._replace(fresh=_named_by(options.init, inventory.slots))
    if checkpoint is not None:
        return plan._replace(unused=tuple(checkpoint.entries))
    changes_keys = options.prefix or options.rename or options.convert or options.ignore
    if changes_keys or options.dtype == "checkpoint":
        raise ValueError(
            "ignore, convert, prefix, rename and dtype='checkpoint' need a source; none was given."
        )
    return plan


def _named_by(patterns: tuple[str, ...], slots: Sequence[Slot]) -> frozenset[Slot]:
    if not patterns:
        return frozenset()
    by_name: dict[str, list[Slot]] = {}
    for slot in slots:
        for place in slot.places:
            for name in {place.name, unwrapped(place.name)}:
                while name:  # A module's name stands for all that is under it.
                    by_name.setdefault(name, []).append(slot)
                    name = name.rpartition(".")[0]
    named: set[Slot] = set()
    for pattern in patterns:
        names = [pattern.removesuffix(".")]
        if names[0] not in by_name:
            names = [name for name in by_name if fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise MaterializeError(_explain_unmatched(pattern, list(by_name)))
        for name in names:
            named.update(by_name[name])
    return frozenset(named)


def _explain_unmatched(pattern: str, names: list[str]) -> str:
    import difflib

    near = [name for name in names if name.endswith(f".{pattern}")]
    near = near or difflib.get_close_matches(pattern, names[:2000], 3)
    outermost = [name for name in names if "." not in name]
    hint = f"Did you mean {some(near, 3)}?" if near else f"It has {some(outermost, 8) or 'none'}."
    return f"init='{printable(pattern)}' matches no tensor of the model. {hint}"
