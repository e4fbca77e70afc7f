import pytest
import torch

from benchmarks.zoo import ZOO
from shapesafe import materialize
from tests.weights.models import built, on_meta

pytestmark = pytest.mark.slow


@pytest.fixture
def make():
    pytest.importorskip("diffusers")
    return ZOO["diffusers VAE"].build


@pytest.mark.parametrize("prefix", ["", "first_stage."])
def test_old_attention_names_load(make, prefix):
    old = state = make().state_dict()
    for new, name in {
        "to_q": "query",
        "to_k": "key",
        "to_v": "value",
        "to_out.0": "proj_attn",
    }.items():
        old = {key.replace(new, name): x for key, x in old.items()}
    assert old.keys() != state.keys()
    materialize(model := built(on_meta, make), {prefix + k: x for k, x in old.items()}, strict=True)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_modules_that_the_model_keeps_in_float32_stay_so(make):
    model = built(on_meta, make)
    model._keep_in_fp32_modules = ["conv_in"]
    materialize(model, make().state_dict(), dtype=torch.bfloat16)
    wide = {name for name, x in model.named_parameters() if x.dtype == torch.float32}
    assert wide == {f"{x}coder.conv_in.{y}" for x in ("en", "de") for y in ("weight", "bias")}
