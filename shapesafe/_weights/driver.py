"""Runs a load's stages in order, and restores the model when one fails."""

import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

import torch
from torch import nn

from .checkpoint.contents import NO_SOURCE, Checkpoint
from .checkpoint.sources import open_checkpoint
from .commit import Transaction
from .deferred.session import own_modes_lifted
from .distributed import Ranks, reshard
from .errors import LoadWarning, MaterializeError
from .hooks import join_tied, run_post_load_hooks, trace_load_hooks
from .model import Inventory, Modules, named_modules, take_inventory
from .options import LoadOptions, check_options
from .plan.conversion import (
    apply_prefix_or_rules,
    trace_library_conversions,
    trace_users_conversion,
)
from .plan.faults import refuse_faults
from .plan.from_pretrained import ask_libraries, untie_as_libraries_do
from .plan.keys import find_extra_state, rename_keys
from .plan.load_plan import LoadPlan, report_of
from .plan.origins import choose_dtypes, choose_origins, first_draft
from .plan.quantised import refuse_other_formats
from .report import Report
from .staging import HookSeeds, shard_seeds, stage


def load_model(model: nn.Module, source: object, options: LoadOptions, dry_run: bool) -> Report:
    """Fill the model on every rank, or on none."""
    ranks, transaction = Ranks(), Transaction()
    try:
        with _outside_callers_blocks(), _reporting(Report):
            modules = named_modules(model)
            reshard(modules)
            if not dry_run:  # It involves no other rank, so that one rank may make it alone.
                ranks.join(modules)
            options = check_options(options)  # Only now, so that one rank's mistake fails them all.
            return _run_stages(modules, source, options, dry_run, ranks, transaction)
    except BaseException as error:
        transaction.undo()
        # The traceback would keep the staged weights alive, while the caller tries again.
        traceback.clear_frames(error.__traceback__)
        # A rank that has died must not hide this one's error.
        with suppress(RuntimeError), _outside_callers_blocks():
            ranks.announce(error)
        raise


def _run_stages(
    modules: Modules,
    source: object,
    options: LoadOptions,
    dry_run: bool,
    ranks: Ranks,
    transaction: Transaction,
) -> Report:
    """List the model's tensors, open the checkpoint, plan, stage the values, and commit them."""
    inventory = join_tied(take_inventory(modules))
    seeds = HookSeeds()
    with nullcontext(NO_SOURCE) if source is None else open_checkpoint(source) as checkpoint:
        plan = make_plan(inventory, checkpoint, options, seeds.generator)
        if plan.libraries and not dry_run:
            with _reporting(lambda: report_of(plan)):
                plan = untie_as_libraries_do(plan)
        report = report_of(plan)
        if plan.warnings:  # Before anything changes, since a filter may make it an error.
            warnings.warn("\n".join(plan.warnings), LoadWarning, stacklevel=4)
        if dry_run:
            return report
        with _reporting(lambda: report):
            values = stage(plan, ranks.agree(shard_seeds(plan)))
            attributes = run_post_load_hooks(plan, values)
    with _reporting(lambda: report):
        seeds.move_on_if_used(plan)
        transaction.prepare(plan, values, attributes)
        ranks.agree()
        transaction.do()
        ranks.agree()
    return report


def make_plan(
    inventory: Inventory, checkpoint: Checkpoint, options: LoadOptions, seeds: torch.Generator
) -> LoadPlan:
    """Decide where each value comes from. The model's hooks run on copies, so nothing changes."""
    plan = first_draft(inventory, checkpoint, options)
    with _reporting(lambda: report_of(plan)):
        if checkpoint is not NO_SOURCE:
            plan = rename_keys(plan)
            plan = trace_users_conversion(plan, seeds)
            plan = apply_prefix_or_rules(plan)
            plan = trace_library_conversions(plan, seeds)
            plan = trace_load_hooks(plan, seeds)
            plan = find_extra_state(plan)
            refuse_other_formats(plan)
        plan = choose_origins(plan, seeds)
        plan = choose_dtypes(plan)
        plan = refuse_faults(plan)
        return ask_libraries(plan)


@contextmanager
def _reporting(report: Callable[[], Report]) -> Iterator[None]:
    """Give an error the report of as much as has been planned when it is raised."""
    try:
        yield
    except MaterializeError as error:
        error.report = error.report or report()
        raise


@contextmanager
def _outside_callers_blocks() -> Iterator[None]:
    """Make ordinary tensors, even under `deferred_init`, a default device or inference mode."""
    with own_modes_lifted(), torch.inference_mode(False), torch.no_grad():
        yield
