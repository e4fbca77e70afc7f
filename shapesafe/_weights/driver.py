"""The order of a load's stages, and what happens when one fails."""

import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from .checkpoint.contents import Checkpoint
from .checkpoint.opening import open_checkpoint
from .commit.staging import stage
from .commit.transaction import Transaction
from .commit.untying import untie_as_libraries_do
from .deferred.session import own_modes_lifted
from .distributed.ranks import Ranks
from .distributed.sharding import reshard
from .errors import LoadWarning
from .hooks.initialising import trace_init_hooks
from .hooks.post_load import run_post_load_hooks
from .hooks.pre_load import trace_load_hooks
from .model.inventory import named_modules, take_inventory
from .model.slots import Inventory, Modules
from .model.ties import join_tied
from .options import Options
from .plan.draft import first_draft
from .plan.dtypes import choose_dtypes
from .plan.faults import refuse_faults
from .plan.keys import apply_prefix, count_filled, find_extra_state, rename_keys
from .plan.library_settings import ask_libraries
from .plan.origins import choose_origins
from .plan.plan import Plan
from .plan.reporting import report_of, reported
from .plan.seeds import HookSeeds, shard_seeds
from .report import Report
from .stream.loading import load_one
from .stream.request import Request


def load_model(
    model: nn.Module, source: Any, check: Callable[[], Options], dry_run: bool
) -> Report:
    """All or nothing, on every rank. `check` runs here so that a bad option reaches them all."""
    ranks, transaction = Ranks(), Transaction()
    try:
        with _outside_callers_blocks(), reported(None):
            modules = named_modules(model)
            reshard(modules)
            if not dry_run:  # It involves no other rank, so that one rank may make it alone.
                ranks.join(modules)
            return _run_stages(modules, source, check(), dry_run, ranks, transaction)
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
    source: Any,
    options: Options,
    dry_run: bool,
    ranks: Ranks,
    transaction: Transaction,
) -> Report:
    inventory = join_tied(take_inventory(modules))
    seeds = HookSeeds()
    with nullcontext() if source is None else open_checkpoint(source) as checkpoint:
        plan = make_plan(inventory, checkpoint, options, seeds.generator)
        if plan.libraries and not dry_run:
            with reported(plan):
                plan = untie_as_libraries_do(plan)
        report = report_of(plan)
        if plan.warnings:  # Before anything changes, since a filter may make it an error.
            warnings.warn("\n".join(plan.warnings), LoadWarning, stacklevel=4)
        if dry_run:
            return report
        with reported(plan):
            values = stage(plan, ranks.agree(shard_seeds(plan)))
            attributes = run_post_load_hooks(plan, values)
    with reported(plan):
        seeds.move_on_if_used(plan)
        transaction.prepare(plan, values, attributes)
        ranks.agree()
        transaction.do()
        ranks.agree()
    return report


def make_plan(
    inventory: Inventory, checkpoint: Checkpoint | None, options: Options, seeds: torch.Generator
) -> Plan:
    """Changes nothing: the model's hooks are only traced, on copies that have no values."""
    steps: list[Callable[[Plan], Plan]] = []
    if checkpoint is not None:
        steps += rename_keys, partial(_convert_for_user, seeds), _apply_prefix
        steps += partial(_convert_for_libraries, seeds), partial(trace_load_hooks, seeds)
        steps += find_extra_state, _check_format
    ask_hooks = partial(trace_init_hooks, inventory.modules, seeds)
    steps += partial(choose_origins, ask_hooks), choose_dtypes, refuse_faults, ask_libraries
    plan = first_draft(inventory, checkpoint, options)
    for step in steps:
        with reported(plan):
            plan = step(plan)
    return plan


# Most loads need none of these, and their imports would add a tenth to the time of planning.


def _convert_for_user(seeds: torch.Generator, plan: Plan) -> Plan:
    if plan.options.convert is None:
        return plan
    from .hooks.converting import trace_users_conversion

    return trace_users_conversion(seeds, plan, plan.options.convert)


def _apply_prefix(plan: Plan) -> Plan:
    if not plan.libraries:
        return apply_prefix(plan)
    from .plan.routing import apply_prefix_or_rules

    return apply_prefix_or_rules(plan)


def _convert_for_libraries(seeds: torch.Generator, plan: Plan) -> Plan:
    if not plan.libraries:
        return plan
    filled = count_filled(plan)
    if filled == sum(slot.is_saved for slot in plan.inventory.slots):
        return plan
    from .hooks.converting import trace_library_conversions

    return trace_library_conversions(seeds, plan, filled)


def _check_format(plan: Plan) -> Plan:
    assert plan.checkpoint is not None
    has_spare_keys = not plan.sources.keys() <= plan.inventory.saved_names().keys()
    if not (has_spare_keys or plan.checkpoint.scales):
        return plan
    from .plan.other_formats import refuse_other_formats

    return refuse_other_formats(lambda key, x: load_one(Request(key, x, torch.float64)), plan)


@contextmanager
def _outside_callers_blocks() -> Iterator[None]:
    """Make ordinary tensors, even under `deferred_init`, a default device or inference mode."""
    with own_modes_lifted(), torch.inference_mode(False), torch.no_grad():
        yield
