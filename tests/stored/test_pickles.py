"""Pickles that version 0.1 wrote. They must load in every later version, so never rewrite one."""

import pickle
from pathlib import Path

import pytest
import torch

import shapesafe
from tests.stored.models import Join, Net

pytestmark = pytest.mark.filterwarnings("ignore:shapesafe mended")


def load(name):
    return pickle.loads(Path(__file__).with_name(f"{name}_0_1.pickle").read_bytes())


@torch.no_grad()
def test_a_patched_model_keeps_its_patch_and_its_options():
    stored = load("patched")
    for model in stored["model"], pickle.loads(pickle.dumps(stored["model"])):
        torch.testing.assert_close(model(stored["input"]), stored["output"])


def test_a_patched_model_can_be_unpatched():
    stored = load("patched")
    model = shapesafe.unpatch(stored["model"])
    assert (type(model), type(model.join)) == (Net, Join)
    assert not [name for m in model.modules() for name in vars(m) if "shapesafe" in name]
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        model(stored["input"])


def test_masks_packings_and_reports():
    stored = load("results")
    for mask, dense in stored["masks"]:
        assert torch.equal(mask.sdpa(), dense)
    packing, packed, unpacked = stored["packing"]
    assert torch.equal(packing.unpack(packed), unpacked)
    assert torch.equal(packing.pack(unpacked), packed)
    report, printed = stored["report"]
    assert repr(report) == printed
