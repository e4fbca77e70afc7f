"""Tensors and modules that a model holds outside its own tables."""

import argparse
import collections
import dataclasses
import functools
import logging

import pytest
import torch
from torch import nn

from shapesafe import MaterializeError, deferred_init, materialize
from tests.support.tensors import assert_identical
from tests.weights.models import built, on_meta, refusal

pytestmark = pytest.mark.usefixtures("poisoned_memory")


class Schedule:
    def __init__(self, betas):
        self.betas, self.itself = betas, self

    def __getattr__(self, name):
        raise AssertionError("An object's own code must not run.")

    def read(self):
        return self.betas


@dataclasses.dataclass(slots=True)
class Slotted:
    betas: torch.Tensor


# How a tensor is hidden, and how it is got back.
HOLDERS = {
    "object": (Schedule, lambda held: held.betas),
    "slots": (Slotted, lambda held: held.betas),
    "method": (lambda x: Schedule(x).read, lambda held: held()),
    "closure": (lambda x: lambda: x, lambda held: held()),
    "default": (lambda x: lambda y=x: y, lambda held: held()),
    "partial": (lambda x: functools.partial(torch.mul, other=x), lambda held: held(torch.ones(4))),
    "namespace": (lambda x: argparse.Namespace(x=[x]), lambda held: held.x[0]),
    "mapping": (lambda x: collections.UserDict(x=x), lambda held: held["x"]),
    "distribution": (
        lambda x: torch.distributions.Normal(x, x + 1, validate_args=False),
        lambda held: held.mean,
    ),
}
STATE = {"weight": torch.ones(2, 2), "bias": torch.zeros(2)}


def holding(make):
    model = nn.Linear(2, 2)
    vars(model)["held"] = make()
    return model


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_held_tensor_is_filled_or_refused(holder):
    hide, find = HOLDERS[holder]
    model = built(deferred_init, holding, lambda: hide(torch.linspace(0, 1, 4)))
    materialize(model, STATE)
    assert_identical(find(model.held), torch.linspace(0, 1, 4))

    model = built(on_meta, holding, lambda: hide(torch.linspace(0, 1, 4)))
    assert refusal(model, STATE).report.missing[0].startswith("held.")


def test_what_belongs_to_others_is_left_alone():
    other, logger = built(deferred_init, nn.Linear, 2, 2), logging.Logger("holdings")
    logger.table = torch.empty(2, device="meta")
    model = built(deferred_init, holding, lambda: [Schedule([other.weight]), logger])
    assert materialize(model, STATE).initialized == []
    assert other.weight.is_meta


@pytest.mark.parametrize("build", [deferred_init, on_meta])
@pytest.mark.parametrize("strict", [None, False])
def test_an_unregistered_module_raises_until_it_is_filled_by_itself(build, strict):
    model = built(build, holding, lambda: [nn.Linear(2, 2)])
    model.held.append(model)
    assert "submodules: held.0." in str(refusal(model, STATE, strict=strict))
    materialize(model.held[0], STATE)
    materialize(model, STATE)
    assert model.held[0](model(torch.ones(2))).tolist() == [4, 4]


def test_a_part_that_points_at_its_parent_can_be_filled_first():
    parent = built(on_meta, lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    parent[0].owner = [parent]
    materialize(parent[0], STATE)
    assert parent[0](torch.ones(2)).tolist() == [2, 2]


def in_a_class(table):
    return type("Shifted", (nn.Linear,), {"table": table})(2, 2), lambda model: model.table


def in_a_global(table):
    scope = {"TABLE": table}
    kind = type("Shifted", (nn.Linear,), {"forward": eval("lambda self: TABLE", scope)})
    return kind(2, 2), lambda model: model()


def in_a_hook(table):
    (model := nn.Linear(2, 2)).register_forward_hook(lambda *args: table)
    return model, lambda model: model(torch.ones(2))


def in_a_helpers_parameter(table):
    return holding(lambda: Schedule(nn.Parameter(table))), lambda model: model.held.betas.data


@pytest.mark.parametrize("make", [in_a_class, in_a_global, in_a_hook, in_a_helpers_parameter])
def test_a_tensor_outside_the_modules_attributes_is_filled_or_refused(make):
    model, find = built(deferred_init, lambda: make(torch.linspace(0, 1, 4)))
    materialize(model, STATE)
    assert_identical(find(model), torch.linspace(0, 1, 4))
    model, _ = built(on_meta, lambda: make(torch.linspace(0, 1, 4)))
    assert len(refusal(model, STATE).report.missing) == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_scripted_module_is_refused_while_it_is_on_meta():
    with pytest.raises(MaterializeError, match=r"before torch\.jit\.script"):
        materialize(torch.jit.script(built(on_meta, nn.Linear, 2, 2)), STATE)
    real = torch.jit.script(nn.Linear(2, 2))
    materialize(real, STATE)
    assert real(torch.ones(2)).tolist() == [2, 2]
