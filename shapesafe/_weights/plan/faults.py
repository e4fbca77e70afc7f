"""Raises for missing tensors and unused keys, and says what fixes each fault."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from ..._runtime.text import printable, some
from ..checkpoint.contents import NO_SOURCE, Unreadable
from ..checkpoint.quantisation import is_fp8
from ..errors import MaterializeError
from ..model import PARAMETER
from ..names import by_outermost_module, components, grouped, is_named_by, prefixes_of, unwrapped
from .from_pretrained import is_for_inference
from .load_plan import KEPT, LOADED, MISSING, Choice, LoadPlan, Problem, report_of
from .quantised import refuse_stray_scales

_SHOWN = 8

# The fixes that do not depend on the load.
_FIXES = {
    Problem.EMPTY_SHAPE: (
        "DeepSpeed's ZeRO-3 leaves such weights where it has not gathered them. Make the "
        "checkpoint with its zero_to_fp32.py, and load it before DeepSpeed shards the model."
    ),
    Problem.WRONG_KIND: (
        "Integer weights are usually quantised; load them with the library that wrote them."
    ),
    Problem.WRAPPED: "Load the original model first, then convert or quantise it.",
    Problem.NEVER_WRITTEN: "Initialise them in the constructor, or load them from a checkpoint.",
}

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


class UnusedKeys(NamedTuple):
    """Lists the keys that nothing read, less the harmless ones and those that `ignore` names."""

    inside: dict[str, str]  # Those inside the prefix, by the names that the model would give them.
    outside: list[str]
    in_layers: list[str]  # The names of those inside a layer or a numbered block that was loaded.
    has_more_layers: bool

    def adapters(self) -> dict[str, str]:
        return {name: key for name, key in self.all().items() if _ADAPTER.search(key)}

    def all(self) -> dict[str, str]:
        return self.inside | {key: key for key in self.outside}


def refuse_faults(plan: LoadPlan) -> LoadPlan:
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
    signs = [] if strict is False else list(_outside_the_keys(plan))
    if strict is not False and plan.absent_extra_state:
        signs.append(f"This extra state is not in the checkpoint: {some(plan.absent_extra_state)}.")
    if signs:
        lines += [*signs, "To load all the same, pass strict=False."]
    if strict and plan.checkpoint is NO_SOURCE and (kept := _kept_parameters(plan)):
        lines.append(_explain_kept(kept))
    if lines:
        opening = ["With strict=True, nothing was loaded."] if strict else []
        raise MaterializeError("\n".join(opening + lines))
    return plan._replace(warnings=tuple(_warnings(plan, unused))) if strict is False else plan


def _warnings(plan: LoadPlan, unused: UnusedKeys) -> Iterator[str]:
    """Yield the warnings for `strict=False`. A partial file or another component gives none."""
    kept = _kept_parameters(plan)
    names = unused.inside if kept else unused.in_layers
    if keys := {name: unused.inside[name] for name in names} | unused.adapters():
        if kept:
            yield _explain_kept(kept)
        yield explain_unused(plan, unused, keys, kept)
    yield from _outside_the_keys(plan)


def _kept_parameters(plan: LoadPlan) -> list[str]:
    return [
        c.slot.name
        for c in plan.choices
        if c.origin == KEPT and c.slot.kind == PARAMETER and c.slot not in plan.fresh
    ]


def _explain_kept(names: list[str]) -> str:
    return f"These parameters keep their old values: {some(components(names), 6)}."


def _outside_the_keys(plan: LoadPlan) -> Iterator[str]:
    if plan.checkpoint.beside:
        yield (
            f"The folder also holds {some(plan.checkpoint.beside)}, which is not loaded with "
            f"{plan.checkpoint.name}: an adapter, or a second model. Merge an adapter first, or "
            "pass the file that you mean."
        )
    hooks = {p: vars(m)["_hf_hook"] for p, m in plan.inventory.modules if "_hf_hook" in vars(m)}
    offloaded = [
        prefix[:-1] or "the model"
        for prefix, hook in hooks.items()
        if any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))
    ]
    if offloaded:
        yield (
            f"accelerate's offload hooks, on {some(offloaded)}, will replace these weights and put "
            "them back on the meta device in the next forward pass. First call "
            "accelerate.hooks.remove_hook_from_module(model, recurse=True)."
        )


def refuse_no_match(plan: LoadPlan) -> None:
    """Raise because no key names a tensor of the model, unless none was to be expected."""
    names = list(plan.names)
    if plan.checkpoint is NO_SOURCE or plan.extra_state or not (names or plan.checkpoint.entries):
        return
    report = report_of(plan)
    report.missing = [s.name for s in plan.inventory.slots if s.is_saved and s.is_meta]
    unread = [x.name for x in plan.checkpoint.extras.values() if isinstance(x, Unreadable)]
    objects = ""
    if unread and not plan.renamed:
        objects = (
            f" Its objects were not built: {some(unread)}. If the weights are in one of them and "
            "you trust the file, load it yourself and pass its state dict."
        )
    tried = f", with prefix '{printable(plan.prefix.text)}'" if plan.prefix.text else ""
    raise MaterializeError(
        f"Nothing matches: no key of the checkpoint names a tensor of the model{tried}. "
        f"The checkpoint has {some(list(plan.renamed)) or 'no tensors'}; the model "
        f"({type(plan.inventory.modules[0][1]).__name__}) has {some(names) or 'none'}.{objects}\n"
        "The file is for another model, or in another library's layout. Convert it, or map its "
        "names with rename= or prefix=.",
        report,
    )


def absent_names(plan: LoadPlan) -> list[str]:
    """Return the saved tensors that have no key and that `init` does not name, real ones too."""
    return [
        c.slot.name
        for c in plan.choices
        if c.problem is Problem.NOT_IN_CHECKPOINT
        or (c.origin == KEPT and c.slot.is_saved and c.slot not in plan.fresh)
    ]


def has_peft_layers(names: Iterable[str]) -> bool:
    return any(".base_layer." in name for name in names)


def is_most_of_model(plan: LoadPlan, names: list[str]) -> bool:
    return 2 * len(names) > plan.inventory.count_saved()


def explain_missing(plan: LoadPlan) -> list[str]:
    """Return the lines that name the tensors with no value, by cause, each with its fix."""
    missing = [choice for choice in plan.choices if choice.origin == MISSING]
    lines = [f"No value for {len(missing)} of the model's {len(plan.choices)} tensors."]
    missing.sort(key=lambda choice: choice.problem in (Problem.NO_RECORD, Problem.NEVER_WRITTEN))
    for problem, group in grouped(missing, lambda choice: Problem(choice.problem)).items():
        if problem in (Problem.WRONG_SHAPE, Problem.WRONG_KIND):
            shown = [_difference(choice) for choice in group]
        else:
            names = [choice.slot.name for choice in group]
            modules = by_outermost_module(names, _other_names(plan, names)).items()
            shown = [f"all of {name}: {some(x)}" if x[1:] else x[0] for name, x in modules]
        if len(shown) > _SHOWN:
            shown[_SHOWN:] = [f"and {len(shown) - _SHOWN} more; see the error's .report.missing"]
        these = f"These {len(group)}" if len(group) > 4 else "These"
        lines += [f"{these} are {problem.value}:", *(f"  {line}" for line in shown)]
        lines.append(_FIXES.get(problem) or _fix(plan, problem, group))
    return lines


def _difference(choice: Choice) -> str:
    slot, entry = choice.slot, choice.sources[0].entry
    shapes, dtypes = (tuple(slot.shape), entry.shape), (slot.dtype, entry.dtype)
    ours, theirs = shapes if choice.problem is Problem.WRONG_SHAPE else dtypes
    return f"{slot.name}: {ours} in the model, {theirs} in the checkpoint"


def _other_names(plan: LoadPlan, names: list[str]) -> set[str]:
    saved = {p.name for slot in plan.inventory.slots if slot.is_saved for p in slot.places}
    return saved - set(names)


def _init_for(plan: LoadPlan, group: list[Choice]) -> str:
    names = [choice.slot.name for choice in group]
    tied = [place.name for choice in group for place in choice.slot.places]
    return option_for("init", plan.options.init, names, _other_names(plan, tied))


def _fix(plan: LoadPlan, problem: Problem, group: list[Choice]) -> str:
    if problem is Problem.NOT_IN_CHECKPOINT:
        return _fix_absent(plan, group)
    if problem is Problem.WRONG_SHAPE:
        if init := _init_for_new_layers(plan):
            return f"Build the model with the checkpoint's sizes or, for a new head, pass {init}."
        return "Build the model with the checkpoint's config."
    fix = "Build the model under shapesafe.deferred_init(), which records that."
    if group := [choice for choice in group if choice.slot not in plan.fresh]:
        fix += (
            f" On a meta model, {_init_for(plan, group)} uses a module's reset_parameters(), "
            "where that sets the whole tensor."
        )
    return fix


def _init_for_new_layers(plan: LoadPlan) -> str:
    """Return the `init=` that gives a value to all that lack one, or "" if it is poor advice."""
    absent = Problem.NOT_IN_CHECKPOINT
    group = [choice for choice in plan.choices if choice.problem in (absent, Problem.WRONG_SHAPE)]
    lacking = list({*absent_names(plan), *(choice.slot.name for choice in group)})
    has_values = any(choice.problem is absent and not choice.slot.is_meta for choice in group)
    # `init=` would make the pretrained weights inside PEFT's layers random.
    if has_values or is_most_of_model(plan, lacking) or has_peft_layers([*lacking, *plan.unused]):
        return ""
    reminder = ". For inference, then call model.eval()" if is_for_inference(plan) else ""
    return _init_for(plan, group) + reminder


def _fix_absent(plan: LoadPlan, group: list[Choice]) -> str:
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
    own = [x for x in real if not type(x.module).__module__.startswith("torch.")]
    if is_meta_model and any(place.kind == PARAMETER for place in own):
        fix += " But torch.Tensor(n) stays real in a meta model, and holds garbage until it is set."
    return fix


def find_unused(plan: LoadPlan) -> UnusedKeys:
    """Sort the unused keys that may be a fault by where they lie."""
    unused, ignore = set(plan.unused), plan.options.ignore
    if not (unused or plan.options.convert):
        return UnusedKeys({}, [], [], False)
    taken = {id(source.entry) for choice in plan.choices for source in choice.sources}
    inside = {
        name: source.keys[0] if unused.issuperset(source.keys) else name
        for name, source in plan.sources.items()
        if source.keys and id(source.entry) not in taken
    }
    harmless = _harmless(plan, inside)
    inside = {n: k for n, k in inside.items() if not (n in harmless or is_named_by(ignore, n, k))}
    outside = [
        key
        for name, source in plan.renamed.items()
        if plan.prefix.apply(name) is None and not _BOOKKEEPING.search(name)
        for key in source.keys
        if key in unused and not is_named_by(ignore, name, key)
    ]
    return UnusedKeys(inside, outside, *_in_loaded_layers(plan, inside))


def _harmless(plan: LoadPlan, unused: dict[str, str]) -> set[str]:
    """Return the names of the unused keys that are never a fault."""
    # A tensor that `init` names displaces its key, and old versions saved what is now computed.
    held = {unwrapped(place.name) for slot in plan.inventory.slots for place in slot.places}
    fresh = tuple(f"{pattern.removesuffix('.')}." for pattern in plan.options.init)
    found = {n for n in unused if unwrapped(n) in held or n.startswith(fresh)}
    found.update(filter(_BOOKKEEPING.search, unused))
    fp8 = [key for key, entry in plan.checkpoint.entries.items() if is_fp8(entry.dtype)]
    if scaled := {key.rpartition(".")[0] for key in fp8 if not _BOOKKEEPING.search(key)}:
        for name, key in unused.items():
            module, _, leaf = key.rpartition(".")
            owner = module.rpartition(".")[0] if module.endswith("quantizer") else module
            if (owner in scaled and _BESIDE_FP8.search(leaf)) or _OF_FP8_ATTENTION.search(key):
                found.add(name)
    for library in plan.libraries:
        found.update(library.scope + name for name in library.may_be_unused(library.inside(unused)))
    return found


def _in_loaded_layers(plan: LoadPlan, unused: Collection[str]) -> tuple[list[str], bool]:
    """Return the names in a loaded layer or numbered block, and whether one is a further block."""
    if not unused:
        return [], False
    modules = {unwrapped(prefix) for prefix, _ in plan.inventory.modules}
    parents = {prefix[: prefix.rfind(".", 0, -1) + 1] for prefix in modules if prefix}
    loaded = {unwrapped(p.name) for c in plan.choices if c.origin == LOADED for p in c.slot.places}
    loaded = {prefix for name in (*loaded, "") for prefix in prefixes_of(name)}
    names, has_more_layers = [], False
    for name in unused:
        *_, module = takewhile(modules.__contains__, prefixes_of(unwrapped(name)))
        first, dot, _ = unwrapped(name)[len(module) :].partition(".")
        is_layer = module not in parents and bool(module or not dot)
        is_next = first.isdigit() and f"{module}0." in modules
        if module in loaded and (is_layer or is_next or re.search(r"(^|\.)\d+\.", module)):
            names.append(name)
            has_more_layers |= is_next
    return names, has_more_layers


def unused_faults(plan: LoadPlan, unused: UnusedKeys) -> dict[str, str]:
    """Return the unused keys that stop this load, by name."""
    if plan.options.strict is not None:
        return unused.all() if plan.options.strict else {}
    heads: set[str] = set()
    if candidates := unused.inside.keys() - unused.in_layers:
        keys = [name for name in map(plan.prefix.apply, plan.renamed) if name is not None]
        for library in plan.libraries:
            heads |= library.other_tasks(candidates, keys)
    return {n: key for n, key in unused.inside.items() if n not in heads} | unused.adapters()


def explain_unused(
    plan: LoadPlan, unused: UnusedKeys, keys: dict[str, str], absent: list[str]
) -> str:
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


def advise_ignore(plan: LoadPlan, keys: dict[str, str]) -> str:
    """Say how to load without these `keys`, if that is meant."""
    others = plan.sources.keys() - keys.keys()
    if len(keys.keys() & plan.sources.keys()) > len(others):
        return "That is most of the checkpoint. To load only the rest, pass strict=False."
    option = option_for("ignore", plan.options.ignore, list(keys), others)
    return f"If the model is meant to do without them, pass {option}."


def option_for(option: str, given: Sequence[str], names: list[str], others: Collection[str]) -> str:
    """Write the keyword argument that keeps the `given` patterns, and adds `names` but no other."""
    modules = by_outermost_module(names, others)
    alike = grouped(modules, lambda name: re.sub(r"(?<![^.])\d+(?![^.])", "*", name))
    patterns = list(given)
    for glob, group in alike.items():
        is_exact = len(group) > 2 and is_named_by([glob], group[0])
        is_exact = is_exact and not is_named_by([glob], *others)
        patterns += [glob] if is_exact else group
    return f"{option}={patterns[0] if len(patterns) == 1 else patterns!r}"
