"""The plan is immutable data, making it changes nothing, and the report follows from it."""

from types import MappingProxyType

import pytest
import torch
from torch import nn

from shapesafe import Report, deferred_init, materialize
from shapesafe._weights.checkpoint.contents import DataFile
from shapesafe._weights.checkpoint.sources import open_checkpoint
from shapesafe._weights.deferred.history import Ref, record_of
from shapesafe._weights.driver import make_plan
from shapesafe._weights.hooks import join_tied
from shapesafe._weights.model import named_modules, take_inventory
from shapesafe._weights.options import LoadOptions, check_options
from shapesafe._weights.plan.load_plan import report_of
from tests.weights.models import (
    Rotary,
    built,
    fingerprint,
    mixed_model,
    mixed_state,
    on_meta,
    random_state,
    refusal,
    saved,
    under,
)

OPTIONS = {"dtype": torch.float16, "init": "1", "rename": {"old": "new"}}


def upgrade(module, state, prefix, *rest):
    module.was_upgraded = True
    state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2


@pytest.fixture
def model():
    """Has a tensor of nearly every origin, a view, a lost tie and a load hook."""
    model = mixed_model().append(built(deferred_init, Rotary))
    model[2].register_load_state_dict_pre_hook(upgrade)
    model[2].row = model[2].bias.data[1:]
    model.constant = torch.ones(2)
    return model


@pytest.fixture
def path(tmp_path):
    state = mixed_state() | under("4.", random_state(Rotary()))
    return saved(tmp_path, under("old.", state) | {"spare": torch.ones(1)})


@pytest.fixture
def plan_for(path):
    options = check_options(LoadOptions("cpu", prefix=None, mmap=False, progress=None, **OPTIONS))
    with open_checkpoint(path) as checkpoint:
        yield lambda inventory: make_plan(inventory, checkpoint, options, torch.Generator())


def inventory_of(model):
    return join_tied(take_inventory(named_modules(model)))


def leaves(value):
    """All that lies in immutable containers."""
    if isinstance(value, MappingProxyType):
        value = tuple(value.items())
    if isinstance(value, (tuple, frozenset)):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def test_a_plan_has_no_mutable_part_of_its_own(model, plan_for):
    plan = plan_for(inventory_of(model))
    origins = {choice.origin for choice in plan.choices}
    assert origins == {"loaded", "kept", "initialized", "view"}
    assert plan.attributes and plan.notes and plan.unused and plan.inventory.ties
    constants = (str, int, type(None), torch.dtype, torch.device)
    handles = (nn.Module, torch.Tensor, Ref, DataFile, type(plan.options.rename))
    assert [leaf for leaf in leaves(plan) if not isinstance(leaf, constants + handles)] == []
    for part, field in [
        (plan, "unused"),
        (plan.choices[0], "dtype"),
        (plan.choices[0].slot, "name"),
    ]:
        with pytest.raises(AttributeError):
            setattr(part, field, None)


def test_planning_changes_nothing_and_reads_no_weight(model, plan_for, monkeypatch):
    def state():
        writes = [len(record_of(slot.tensor).writes) for slot in inventory.slots[:4]]
        parts = list(map(id, leaves(inventory.slots)))
        return fingerprint(model), writes, parts, torch.get_rng_state().tolist()

    monkeypatch.setattr("shapesafe._weights.read.reader._stream", None)
    inventory = inventory_of(model)
    before = state()
    first, second = plan_for(inventory), plan_for(inventory)
    assert state() == before and first.inventory is inventory
    assert [choice[:3] for choice in first.choices] == [choice[:3] for choice in second.choices]


def test_the_report_is_derived_from_the_plan(model, plan_for, path):
    plan = plan_for(inventory_of(model))
    edited = report_of(plan)
    for names in (edited.loaded, edited.unused, edited._notes):
        names.clear()
    assert report_of(plan) == materialize(model, path, **OPTIONS) != edited


def test_an_error_reports_as_far_as_planning_got():
    def expected(**fields):
        report = Report()
        vars(report).update(fields)
        return report

    model, state = built(on_meta, nn.Linear, 2, 2), under("a.", random_state(nn.Linear(2, 2)))
    keys, names = list(state), ["weight", "bias"]
    assert refusal(model, "absent.safetensors").report == expected()
    assert refusal(model, state, init="absent").report == expected()
    assert refusal(model, state, rename=lambda key: "same").report == expected(unused=keys)
    assert refusal(model, state, prefix="").report == expected(unused=keys, missing=names)
    vast = {**state, "a.bias": torch.full((2,), 1e9)}
    assert refusal(model, vast, dtype=torch.half).report == expected(loaded=names, prefix="a.")
    model.register_load_state_dict_pre_hook(lambda *args: 1 / 0)
    assert refusal(model, state).report == expected(unused=keys, prefix="a.")
