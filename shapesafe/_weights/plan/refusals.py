"""Says why a plan has tensors with no value, and what fixes each kind."""

from collections.abc import Iterable

from ..._runtime.text import printable, some
from ..checkpoint.contents import Unreadable
from ..errors import MaterializeError
from ..model.slots import PARAMETER
from .library_settings import is_for_inference
from .patterns import by_outermost_module, option_for
from .plan import KEPT, MISSING, Choice, Plan
from .reporting import report_of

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


def absent_names(plan: Plan) -> list[str]:
    """Return the saved tensors that have no key and that `init` does not name, real ones too."""
    return [
        c.slot.name
        for c in plan.choices
        if c.problem == NOT_IN_CHECKPOINT
        or (c.origin == KEPT and c.slot.is_saved and c.slot not in plan.fresh)
    ]


def has_peft_layers(names: Iterable[str]) -> bool:
    return any(".base_layer." in name for name in names)


def is_most_of_model(plan: Plan, names: list[str]) -> bool:
    return 2 * len(names) > sum(slot.is_saved for slot in plan.inventory.slots)


def explain_missing(plan: Plan) -> list[str]:
    """Return the lines that name the tensors with no value, by cause, each with its fix."""
    missing = [choice for choice in plan.choices if choice.origin == MISSING]
    lines = [f"No value for {len(missing)} of the model's {len(plan.choices)} tensors."]
    reasons = dict.fromkeys(choice.problem for choice in missing)
    for reason in sorted(reasons, key=lambda reason: reason in (NO_RECORD, NEVER_WRITTEN)):
        group = [choice for choice in missing if choice.problem == reason]
        if reason in (WRONG_SHAPE, WRONG_KIND):
            shown = [_difference(choice) for choice in group]
        else:
            names = [choice.slot.name for choice in group]
            gathered = by_outermost_module(names, _other_names(plan, names))
            shown = [_with_members(name, members) for name, members in gathered.items()]
        if len(shown) > _SHOWN:
            shown[_SHOWN:] = [f"and {len(shown) - _SHOWN} more; see the error's .report.missing"]
        lines += [f"These {len(group)} are {reason}:" if group[4:] else f"These are {reason}:"]
        lines += [*(f"  {line}" for line in shown), _fix(plan, reason, group)]
    return lines


def _difference(choice: Choice) -> str:
    slot, entry = choice.slot, choice.sources[0].entry
    shapes, dtypes = (tuple(slot.shape), entry.shape), (slot.dtype, entry.dtype)
    ours, theirs = shapes if choice.problem == WRONG_SHAPE else dtypes
    return f"{slot.name}: {ours} in the model, {theirs} in the checkpoint"


def _with_members(name: str, members: list[str]) -> str:
    return members[0] if len(members) == 1 else f"all of {name}: {some(members)}"


def _other_names(plan: Plan, names: list[str]) -> set[str]:
    return {p.name for slot in plan.inventory.slots if slot.is_saved for p in slot.places} - {
        *names
    }


def _init_for(plan: Plan, group: list[Choice]) -> str:
    names = [choice.slot.name for choice in group]
    tied = [place.name for choice in group for place in choice.slot.places]
    return option_for("init", plan.options.init, names, _other_names(plan, tied))


def _fix(plan: Plan, reason: str, group: list[Choice]) -> str:
    if reason == NOT_IN_CHECKPOINT:
        return _fix_absent(plan, group)
    if reason == WRONG_SHAPE:
        if init := _init_for_new_layers(plan):
            return f"Build the model with the checkpoint's sizes or, for a new head, pass {init}."
        return "Build the model with the checkpoint's config."
    if reason == EMPTY:
        return (
            "DeepSpeed's ZeRO-3 leaves such weights where it has not gathered them. Make the "
            "checkpoint with its zero_to_fp32.py, and load it before DeepSpeed shards the model."
        )
    if reason == WRONG_KIND:
        return "Integer weights are usually quantised; load them with the library that wrote them."
    if reason == WRAPPED:
        return "Load the original model first, then convert or quantise it."
    if reason == NEVER_WRITTEN:
        return "Initialise them in the constructor, or load them from a checkpoint."
    fix = "Build the model under shapesafe.deferred_init(), which records that."
    if group := [choice for choice in group if choice.slot not in plan.fresh]:
        fix += (
            f" On a meta model, {_init_for(plan, group)} uses a module's reset_parameters(), "
            "where that sets the whole tensor."
        )
    return fix


def _init_for_new_layers(plan: Plan) -> str:
    """Return the `init=` that gives a value to all that lack one, or "" if it is poor advice."""
    group = [c for c in plan.choices if c.problem in (NOT_IN_CHECKPOINT, WRONG_SHAPE)]
    lacking = {*absent_names(plan), *(choice.slot.name for choice in group)}
    if is_most_of_model(plan, list(lacking)) or (
        any(choice.problem == NOT_IN_CHECKPOINT and not choice.slot.is_meta for choice in group)
    ):
        return ""
    # `init=` would make the pretrained weights inside them random.
    if has_peft_layers([*lacking, *plan.unused]):
        return ""
    if is_for_inference(plan):
        return f"{_init_for(plan, group)}. For inference, then call model.eval()"
    return _init_for(plan, group)


def _fix_absent(plan: Plan, group: list[Choice]) -> str:
    if not is_most_of_model(plan, absent_names(plan)):
        fix = "Check that the config is the checkpoint's, and that you passed all of its files."
    elif plan.unused:
        fix = (
            "That is most of the model. The file is for another model, or has other names. Map "
            "them with rename= or convert=."
        )
    else:
        fix = "That is most of the model. If the file is one shard, pass its folder or its index."
    if init := _init_for_new_layers(plan):
        return f"{fix} If they are new, pass {init}."
    real = [choice.slot for choice in group if not choice.slot.is_meta]
    if real:
        which = "their present values" if len(real) == len(group) else "those that have values"
        fix += f" To keep {which}, pass strict=False."
    is_meta_model = any(slot.is_meta for slot in plan.inventory.slots)
    own = [
        x.places[0] for x in real if not type(x.places[0].module).__module__.startswith("torch.")
    ]
    if is_meta_model and any(place.kind == PARAMETER for place in own):
        fix += " But torch.Tensor(n) stays real in a meta model, and holds garbage until it is set."
    return fix
