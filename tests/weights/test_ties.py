"""Which names are one tensor."""

import pytest
import torch
from torch import nn

from shapesafe import materialize
from tests.support.tensors import assert_identical
from tests.weights.models import (
    Tied,
    assert_holds,
    built,
    each_build,
    on_meta,
    random_state,
    refusal,
    saved,
    under,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@each_build
@pytest.mark.parametrize("names", [["embed"], ["head"], ["embed", "head"]])
def test_a_tied_head_is_one_parameter_whichever_name_was_saved(build, names, tmp_path):
    weight, model = torch.randn(7, 4), built(build, Tied)
    state = under("body.", random_state(nn.Linear(4, 4))) | {f"{n}.weight": weight for n in names}
    report = materialize(model, saved(tmp_path, state))
    assert model.head.weight is model.embed.weight
    assert_identical(model.head.weight, weight)
    assert (len(report.loaded), len(report.tied), report.unused) == (3, 1, [])


@each_build
def test_tied_names_with_different_values_are_refused(build):
    assert "different values" in str(refusal(built(build, Tied), random_state(Tied())))


def test_a_tie_that_assign_broke_is_restored_from_the_real_side():
    for name in ("embed.weight", "head.weight"):
        model, weight = built(on_meta, Tied), torch.randn(7, 4)
        model.load_state_dict({name: weight}, strict=False, assign=True)
        materialize(model, under("body.", random_state(nn.Linear(4, 4))), strict=False)
        assert model.head.weight is model.embed.weight
        assert_identical(model.embed.weight, weight)


def test_real_tensors_untied_on_purpose_stay_apart():
    model = Tied()
    model.head.weight = nn.Parameter(torch.ones(7, 4))
    state = random_state(model)
    materialize(model, state)
    assert_holds(model, state)


def test_a_module_used_twice_loads_under_either_name():
    layer, state = built(on_meta, nn.Linear, 2, 2), random_state(nn.Linear(2, 2))
    report = materialize(nn.Sequential(layer, layer), under("1.", state))
    assert (report.loaded, report.tied) == (["1.weight", "1.bias"], ["0.weight", "0.bias"])
    assert_holds(layer, state)


def test_a_tie_holds_when_tie_weights_then_replaces_the_data():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias, self.decoder = nn.Parameter(torch.zeros(3)), nn.Linear(2, 3)

        def tie_weights(self):
            self.decoder.bias = self.bias
            self.decoder.bias.data = nn.functional.pad(self.decoder.bias.data, (0, 0))

    model, state = built(on_meta, Head), {"bias": torch.rand(3), "decoder.weight": torch.rand(3, 2)}
    materialize(model, state)
    assert model.decoder.bias is model.bias
    assert_identical(model.bias, state["bias"])
