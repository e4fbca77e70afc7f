"""Explains an error about meta tensors, by the keys that each `load_state_dict` ignored."""

import ast
import re
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._models.wrap import inner_model
from .._runtime.text import printable, some
from .._weights import MaterializeError, Report, materialize
from .crash import Crash, Site, value_of

META_ERROR = re.compile(
    r"meta tensors?\b|device(:| type:?)? '?meta\b|\bmeta (and|device)| and meta"
)


class RecordedLoad(NamedTuple):
    """Describes a `load_state_dict` that left tensors on meta, as `shapesafe run` recorded it."""

    module: "weakref.ref[nn.Module]"
    site: tuple[str, int]
    assign: bool
    layouts: Mapping[str, tuple[Sequence[int], torch.dtype]]  # Of each key's tensor.


class _LoadFinding(NamedTuple):
    lines: list[str]
    cause: str
    fix: str | None


def explain_meta(crash: Crash) -> Iterator[str]:
    """Yield the tensors that are on meta, why each load left them there, and the fix."""
    loads = [RecordedLoad(*fields) for fields in vars(sys).get("shapesafe_loads", ())]
    loads = loads or list(_loads_in_source(crash))
    owners = [frame.f_locals.get("self") for frame, _ in crash.stack]
    owners += [load.module() for load in loads]
    model = next((x for x in owners if isinstance(x, nn.Module) and _on_meta(x)), None)
    if model is None:
        return
    model = inner_model(model)
    empty = _on_meta(model)
    yield (
        f"At {crash.site()}, {len(empty)} of the tensors of this {type(model).__name__} are on the "
        f"meta device, where they have no values: {some(list(empty))}."
    )
    members, left = set(model.modules()), {id(x) for x in empty.values()}
    findings = []
    for load in reversed(loads):
        module = load.module()
        if module is None or module not in members:
            continue
        if own := {id(x) for x in _on_meta(module).values()} & left:
            left -= own
            findings.append(_examine(module, load, _has_other_loads(module, loads, load)))
    for finding in findings[::-1]:
        yield from finding.lines
    causes = [finding.cause for finding in findings[::-1]]
    if left and findings:
        names = [name for name, x in empty.items() if id(x) in left]
        causes.append(f"No load_state_dict was given {some(names)}.")
    if causes:
        yield f"Cause: {' '.join(causes)}"
    fixes = [finding.fix for finding in findings[::-1]]
    if fixes and all(fixes) and not left:
        yield f"Fix: {', and '.join(map(str, fixes))}"


def _on_meta(module: nn.Module) -> dict[str, Tensor]:
    named = (*module.named_parameters(), *module.named_buffers())
    return {name: x for name, x in named if x.is_meta}


def _has_other_loads(module: nn.Module, loads: Sequence[RecordedLoad], last: RecordedLoad) -> bool:
    """Return True if another load went into this module too, as one shard after another does."""
    inside = set(module.modules())
    return any(load is not last and load.module() in inside for load in loads)


def _examine(module: nn.Module, load: RecordedLoad, has_other_loads: bool) -> _LoadFinding:
    """Match one load's keys as `materialize` would, and say what kept them from their tensors."""
    site, empty, saved = Site(*load.site), _on_meta(module), module.state_dict().keys()
    state = {
        key: torch.zeros((), dtype=dtype, device="cpu").expand(shape)
        for key, (shape, dtype) in load.layouts.items()
    }
    ignored = [key for key in state if key not in saved]
    count = f"ignored {len(ignored)} of its {len(state)} keys: {some(ignored)}"
    lines = [f"load_state_dict at {site} {count}."] if ignored else []
    report, fits = _dry_run(module, state)
    unsaved = [name for name in empty if name not in saved]
    absent = [name for name in report.missing if name in saved]
    ignored_inside = [key for key in report.unused if key in ignored]
    if absent and ignored_inside:
        cause = (
            f"the checkpoint that {site} loads has another layout. It has "
            f"{some(ignored_inside, 2)}, and the model has {some(absent, 2)}."
        )
    elif absent:
        cause = f"the checkpoint that {site} loads has no key for {some(absent)}."
    elif report.prefix:
        cause = (
            f"the prefix '{printable(report.prefix)}' keeps the keys that {site} loads from "
            "matching the model's, and strict=False hides that."
        )
    elif not load.assign and len(unsaved) < len(empty):
        cause = f"{site} loads with assign=False, and a copy into a meta tensor does nothing."
    elif len(unsaved) == len(empty):
        cause = f"no checkpoint holds an unsaved buffer, so {site} cannot load {some(unsaved)}."
    else:
        cause = f"the keys that {site} loads have other names or another layout than the model's."
    needs_recording = bool(report.missing) and not absent and not ignored_inside
    if has_other_loads or not (fits or needs_recording):
        return _LoadFinding(lines, cause, None)
    # With assign=True the model took the checkpoint's dtypes.
    dtypes = {x.dtype for x in state.values() if x.is_floating_point()}
    option = ', dtype="checkpoint"' if load.assign and dtypes - {torch.float32} else ""
    fix = _replacement(site, option)
    if fix and needs_recording:
        fix += ", and build the model under `with shapesafe.deferred_init():` instead of on meta"
    return _LoadFinding(lines, cause, fix)


def _dry_run(module: nn.Module, state: Mapping[str, Tensor]) -> tuple[Report, bool]:
    """Return the report of what `materialize` would do, and whether it would succeed."""
    try:
        return materialize(module, state, dry_run=True), True
    except MaterializeError as error:
        return error.report or Report(), False


def _replacement(site: Site, option: str) -> str | None:
    """Return the edit that turns the `load_state_dict` on this line into `materialize`."""
    for statement in site.nodes()[:1]:
        call = statement.value if isinstance(statement, ast.Expr) else None
        for node in site.nodes():
            method = node.func if isinstance(node, ast.Call) else None
            if isinstance(method, ast.Attribute) and method.attr == "load_state_dict" and node.args:
                model, state = site.source_of(method.value), site.source_of(node.args[0])
                new = f"shapesafe.materialize({model}, {state}{option})"
                if node is not call and _reads_result(site, statement):  # It must stay.
                    return f"after the line {site}, add {new}"
                return f"at {site}, replace `{site.source_of(node)}` with `{new}`"
    return None


def _reads_result(site: Site, statement: ast.stmt) -> bool:
    """Return True if the statement unpacks a load's result, or the file asks for its keys."""
    unpacks = any(isinstance(x, ast.Tuple) for x in getattr(statement, "targets", ()))
    fields = {getattr(node, "attr", None) for node in site.nodes_of_file()}
    return unpacks or not fields.isdisjoint({"missing_keys", "unexpected_keys"})


def _loads_in_source(crash: Crash) -> Iterator[RecordedLoad]:
    """Yield the loads that the running code has passed, where variables still hold their parts.

    That serves a notebook, where `shapesafe run` has recorded none.
    """
    for frame, site in crash.users_frames():
        for node in site.calls_above(frame):
            if getattr(node.func, "attr", None) != "load_state_dict" or not node.args:
                continue
            module, state = value_of(node.func.value, frame), value_of(node.args[0], frame)
            if isinstance(module, nn.Module) and isinstance(state, Mapping):
                assign = any(x.arg == "assign" and value_of(x.value, frame) for x in node.keywords)
                layouts = {k: (x.shape, x.dtype) for k, x in state.items() if isinstance(x, Tensor)}
                yield RecordedLoad(weakref.ref(module), (site.file, node.lineno), assign, layouts)
