"""Whole models in half precision and under autocast. A CPU runs them too, to test the tests."""

import copy

import pytest
import torch
import torch.nn.functional as F

from shapesafe import any_size, batch_invariant, skip_padding
from shapesafe._models.skip_padding import forward_pass
from tests.models.any_size.nets import UNet
from tests.models.batch_invariant.nets import Tagger, ids_of
from tests.models.skip_padding.proof import assert_same_step, close, ids_for, real_tokens, work_of
from tests.models.skip_padding.test_zoo import built

pytestmark = pytest.mark.filterwarnings("error:skip_padding")
TOLERANCES = {"float32": 2e-3, "bfloat16": 4e-2, "autocast": 4e-2}  # cuDNN may use TF32.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=TOLERANCES)
def precision(request, device):
    """Gives the weights' dtype, and the tolerance."""
    with torch.autocast(device, torch.bfloat16, enabled=request.param == "autocast"):
        dtype = torch.bfloat16 if request.param == "bfloat16" else torch.float32
        yield dtype, TOLERANCES[request.param]


@pytest.mark.slow
def test_bert_skips_its_padding(device, precision, monkeypatch):
    monkeypatch.setattr(forward_pass, "_HOST_SECONDS_A_MODULE", 0)  # So that a small batch pays.
    (dtype, tolerance), real = precision, real_tokens("right")
    padded = built("TokenClassification", "bert", {}).to(device, dtype)
    ours, ids, real = skip_padding(copy.deepcopy(padded)), ids_for(real).to(device), real.to(device)

    def run(model):
        logits = model(input_ids=ids, attention_mask=real.long()).logits[real]
        return logits, logits.float().square().mean()

    assert_same_step(ours, padded, run, tolerance)
    run(ours)
    assert work_of(lambda: run(ours)) < 0.7 * work_of(lambda: run(padded))


def test_any_size_pads_and_crops(device, precision):
    (dtype, tolerance), plain = precision, UNet().eval()
    plain.to(device, dtype)
    example, x = (torch.rand(2, 1, *size).to(device, dtype) for size in [(16, 16), (13, 19)])
    ours = any_size(copy.deepcopy(plain), example)

    def run(model):
        out = model(x) if model is ours else model(F.pad(x, (0, 1, 0, 3), "reflect"))[..., :13, :19]
        return out, out.float().square().mean()

    assert_same_step(ours, plain, run, tolerance)


def test_batch_invariant_equals_a_loop(device, precision):
    (dtype, tolerance), (ids, real) = precision, (x.to(device) for x in ids_of())
    plain, lengths = Tagger().eval().to(device, dtype), real.sum(1)
    with torch.no_grad():
        found = batch_invariant(copy.deepcopy(plain))(ids, lengths)
        for row, length in enumerate(lengths.tolist()):
            alone = plain(ids[row : row + 1, :length], lengths[row : row + 1])[0]
            close(found[row, :length], alone, tolerance)
            assert not found[row, length:].any()
