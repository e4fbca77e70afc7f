"""Which scale goes with which fp8 weight."""

import pytest
import torch
from torch import nn

from shapesafe import materialize
from tests.support.tensors import assert_identical
from tests.weights.models import (
    assert_holds,
    built,
    on_meta,
    refusal,
    saved,
    under,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.mark.parametrize(
    ("key", "shape"), [("weight_scale", ()), ("scale_weight", (1,)), ("weight_scale_inv", (2, 2))]
)
@pytest.mark.parametrize("dtype", [None, "checkpoint"])
def test_scaled_fp8_is_multiplied_out(key, shape, dtype, tmp_path):
    # Clamped, since older versions of torch turn what is out of range into NaN.
    weight = (torch.randn(256, 256) * 99).clamp(-448, 448).to(torch.float8_e4m3fn)
    scale = torch.rand(shape) / 999
    model = built(on_meta, nn.Linear, 256, 256, bias=False)
    path = saved(tmp_path, under("model.", {"weight": weight, key: scale}))
    assert materialize(model, path, dtype=dtype).unused == []
    each = torch.kron(scale, torch.ones(128, 128)) if len(shape) == 2 else scale
    assert_identical(model.weight, weight.float() * each)


def test_a_model_with_its_own_scale_gets_both_unchanged():
    state = {"weight": torch.ones(2).to(torch.float8_e4m3fn), "weight_scale": torch.tensor(0.5)}
    model = nn.Module()
    for name, value in state.items():
        model.register_buffer(name, value.to("meta"))
    materialize(model, state)
    assert_holds(model, state)


@pytest.mark.parametrize(
    ("dtype", "key"),
    [
        (torch.float16, "weight_scale"),
        *(
            (torch.float8_e4m3fn, key)
            for key in ("w_scales", "inv_scale", "block_scale", "scaling_factor", "weightScale")
        ),
    ],
)
def test_a_scale_that_nothing_consumed_is_refused(dtype, key):
    state = {"weight": torch.ones(2, 2).to(dtype), key: torch.tensor(0.5)}
    model = built(on_meta, nn.Linear, 2, 2, bias=False)
    assert key in str(refusal(model, state))
    materialize(model, state, rename=lambda name: None if name == key else name)


@pytest.mark.parametrize("key", ["weight_scale_2", "weight_global_scale"])
def test_a_second_factor_beside_a_scaled_weight_is_refused(key):
    fp8, half = torch.ones(2, 2).to(torch.float8_e4m3fn), torch.tensor(0.5)
    state = {"weight": fp8, "weight_scale": half, key: half}
    assert key in str(refusal(built(on_meta, nn.Linear, 2, 2, bias=False), state))


@pytest.mark.parametrize(
    "key", ["scale_input", "act_scale", "k_scale", "input_quantizer._scale", "scaled_fp8"]
)
def test_a_key_that_scales_no_weight_is_only_unused(key):
    state = {"weight": torch.ones(2, 2).to(torch.float8_e4m3fn), key: torch.tensor(0.5)}
    model = built(on_meta, nn.Linear, 2, 2, bias=False)
    assert materialize(model, state).unused == [key]
    assert_identical(model.weight, torch.ones(2, 2))


def test_the_scales_of_activations_and_of_other_components_are_harmless():
    fp8, half = torch.ones(2, 2).to(torch.float8_e4m3fn), torch.tensor(0.5)
    state = {"0.weight": fp8, "0.input_scale": half, "te.weight": fp8, "te.weight_scale": half}
    model = built(on_meta, lambda: nn.Sequential(nn.Linear(2, 2, bias=False)))
    assert len(materialize(model, state, ignore="te").unused) == 3
