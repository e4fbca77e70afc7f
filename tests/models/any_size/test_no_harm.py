"""Given an example, `any_size` leaves alone the calls that are already right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from shapesafe import ShapeError, any_size, size_rule
from tests.align.oracle import rand
from tests.models.any_size.nets import Calls, UNet, pad_to

EXAMPLE, ODD = rand(2, 1, 16, 16), rand(2, 1, 13, 19)


def rounds_up(x):
    return F.group_norm(F.avg_pool2d(x, 7, 4, 3), 1)


def test_a_call_that_is_right_is_left_alone_unless_a_rule_was_given():
    def forward(x):
        return rounds_up(x), x.mean()

    model = any_size(Calls(forward), EXAMPLE)
    with FlopCounterMode(display=False):
        assert_close(model(ODD), forward(ODD), rtol=0, atol=0)
    model = any_size(Calls(rounds_up), size_rule(Calls(rounds_up), EXAMPLE))
    assert torch.equal(model(ODD), rounds_up(pad_to(ODD, 16, 20)))


def test_a_call_with_the_right_shapes_that_drops_its_last_rows_is_padded():
    def forward(x):
        small = F.avg_pool2d(x, 4)
        return F.interpolate(small, [-(-n // 4) for n in x.shape[2:]])

    assert torch.equal(any_size(Calls(forward), EXAMPLE)(ODD), forward(pad_to(ODD, 16, 20)))


def test_each_size_gets_its_own_answer():
    def forward(x):
        half = F.avg_pool2d(x, 3, 2, 1)
        return F.group_norm(half + F.interpolate(F.avg_pool2d(half, 2), scale_factor=2), 1)

    model = any_size(Calls(forward), EXAMPLE)
    for sizes, seen in ((15, 19), (15, 19)), ((13, 19), (16, 20)), ((23, 16), (23, 16)):
        x = rand(2, 1, *sizes)
        assert torch.equal(model(x), forward(pad_to(x, *seen))[:, :, : -(-sizes[0] // 2)])


def test_arguments_that_fit_only_the_unpadded_input_are_no_error():
    def forward(x, residual):
        return rounds_up(x) + residual

    model, residual = any_size(Calls(forward), EXAMPLE, rand(2, 1, 4, 4)), rand(2, 1, 4, 5)
    with pytest.raises(ShapeError, match="follow"):
        model(ODD, residual[..., :3])
    assert torch.equal(model(ODD, residual), forward(ODD, residual))


@pytest.mark.parametrize(("make", "most"), [(UNet, 0), (lambda: Calls(rounds_up), 6)])
def test_new_sizes_cost_few_trials(make, most, monkeypatch):
    model, trials = make().eval(), []
    forward = type(model).forward
    monkeypatch.setattr(
        type(model), "forward", lambda self, x: trials.append(x.is_meta) or forward(self, x)
    )
    any_size(model, EXAMPLE)
    assert trials and all(trials)
    trials.clear()
    for height in range(9, 17):
        for width in range(9, 17):
            model(rand(2, 1, height, width))
    assert trials.count(False) == 64 and trials.count(True) <= 2 * most


def test_another_method_that_is_right_is_left_alone():
    class Backbone(nn.Module):
        def features(self, x):
            return rounds_up(x)

        def forward(self, x):
            return x + F.interpolate(self.features(x), scale_factor=4)

    assert torch.equal(any_size(Backbone(), EXAMPLE).features(ODD), rounds_up(ODD))


@pytest.mark.slow
def test_a_graph_leaves_it_alone_too_and_knows_what_the_check_found():
    torch.compiler.reset()
    model = torch.compile(any_size(Calls(rounds_up), EXAMPLE), fullgraph=True, backend="eager")
    assert torch.equal(model(ODD), rounds_up(ODD))
    model = any_size(Calls(lambda x, other: rounds_up(x) + other), EXAMPLE, rand(2, 1, 4, 4))
    result = torch.compile(model, fullgraph=True, backend="eager")(ODD, torch.ones(2, 1, 4, 5))
    assert torch.equal(result, rounds_up(ODD) + 1)
    flipping = Calls(lambda x: F.avg_pool2d(x, 4).flip(2))
    with pytest.raises(ShapeError, match="flipped"):
        torch.compile(any_size(flipping, size_rule(flipping, EXAMPLE)), backend="eager")(ODD)
