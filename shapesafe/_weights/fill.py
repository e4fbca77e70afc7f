"""The order of a load: plan, stage, commit."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn

from .._runtime.torch_private.dispatch import no_subclass_function
from .checkpoint import open_checkpoint
from .checkpoint.text import some
from .commit import Commit
from .deferred import own_modes_lifted, steps_of
from .deferred.history import now
from .deferred.recorder import draw_seed
from .errors import MaterializeError
from .finishing import finish
from .inventory import Modules, Slot, named_modules, take_inventory
from .options import Options
from .peers import Peers
from .plan import Plan
from .report import Report
from .sharding import reshard, seeds_of
from .staging import stage
from .ties import join_tied


def fill(model: nn.Module, source: Any, check: Callable[[], Options], *, dry_run: bool) -> Report:
    # The plan is several small objects a tensor, all freed on return. Collections that walked
    # them meanwhile would make a load slower than linear.
    was_collecting = gc.isenabled()
    try:
        gc.disable()
        return _fill(model, source, check, dry_run)
    finally:
        if was_collecting:
            gc.enable()


def _fill(model: nn.Module, source: Any, check: Callable[[], Options], dry_run: bool) -> Report:
    report = Report()
    peers, commit = Peers([]), None
    try:
        with _plain_torch():
            modules = named_modules(model)
            reshard(modules)
            if not dry_run:  # It involves no other rank, so that one rank may make it alone.
                peers = Peers(modules)
            commit = _prepare(modules, source, check(), peers, report, dry_run)
            if commit is not None:
                peers.agree()
                commit.do()
                peers.agree()
        return report
    except BaseException as error:
        if commit is not None:
            commit.undo()
        if isinstance(error, MaterializeError) and error.report is None:
            error.report = report
        # The traceback would keep the staged weights alive, while the caller tries again.
        commit = None
        traceback.clear_frames(error.__traceback__)
        # A peer that has died must not hide this rank's error.
        with suppress(RuntimeError), _plain_torch():
            peers.announce(error)
        raise


def _prepare(
    modules: Modules, source: Any, options: Options, peers: Peers, report: Report, dry_run: bool
) -> Commit | None:
    """All that can be done without touching the model. The files are closed when it returns."""
    with no_subclass_function():
        slots, outsiders = take_inventory(modules)
    if outsiders:
        report._notes.append(
            f"not registered as submodules, so left on meta: {some(outsiders)}; materialize each "
            "by itself"
        )
    slots = join_tied(modules, slots)
    seeds, began = _hook_seeds(), now()
    with nullcontext() if source is None else open_checkpoint(source) as checkpoint:
        plan = Plan(modules, slots, checkpoint, options, seeds, report)
        if dry_run:
            return None
        values = stage(slots, options, peers.agree(seeds_of(slots)))
        unused = None if checkpoint is None else report.unused
        attributes = finish(modules, slots, values, plan.extra_state, unused)
    if _hooks_drew(slots, began):
        draw_seed()
    return Commit(modules, slots, values, plan.attributes + attributes)


def _hook_seeds() -> torch.Generator:
    """Follows `torch.manual_seed`, without moving the global generator for values never used."""
    generator = torch.Generator(device="cpu")
    generator.set_state(torch.default_generator.get_state())
    return generator.manual_seed(draw_seed(generator))


def _hooks_drew(slots: list[Slot], began: int) -> bool:
    refs = [slot.ref for slot in slots if slot.ref is not None]
    return any(
        step.seed is not None and step.time > began for ref in refs for step in steps_of(ref)
    )


@contextmanager
def _plain_torch() -> Iterator[None]:
    """Ordinary tensors, whatever blocks the caller is in."""
    with own_modes_lifted(), torch.inference_mode(False), torch.no_grad():
        yield
