"""Pickles that releases wrote. They must load in every later version, so never rewrite one."""

import pickle
from pathlib import Path

import pytest
import torch

import shapesafe
from tests.stored.models import Join, Net

pytestmark = pytest.mark.filterwarnings("ignore:shapesafe mended")


PATCHED = ["patched_0_1", "patched_fast_resize"]


def load(name):
    return pickle.loads(Path(__file__).with_name(f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", PATCHED)
@torch.no_grad()
def test_a_patched_model_keeps_its_patch_and_its_options(name):
    stored = load(name)
    for model in stored["model"], pickle.loads(pickle.dumps(stored["model"])):
        torch.testing.assert_close(model(stored["input"]), stored["output"])


@pytest.mark.parametrize("name", PATCHED)
def test_a_patched_model_can_be_unpatched(name):
    stored = load(name)
    model = shapesafe.unpatch(stored["model"])
    assert (type(model), type(model.join)) == (Net, Join)
    assert not [name for m in model.modules() for name in vars(m) if "shapesafe" in name]
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        model(stored["input"])


@torch.no_grad()
def test_models_that_take_any_size_or_skip_their_padding():
    stored = load("whole_models")
    torch.testing.assert_close(stored["sized"](stored["image"]), stored["sized output"])
    assert stored["rule"].next((13, 19)) == (16, 24)
    tokens, padding = stored["tokens"], stored["padding"]
    found = stored["skipping"](tokens, src_key_padding_mask=padding)
    torch.testing.assert_close(found[~padding], stored["skipping output"][~padding])
    # Each row has its own stand-in, which the stored output did not have.
    rows = found.tolist()
    assert rows[1][-1] == rows[1][-2] != rows[2][-1]
    with pytest.raises(RuntimeError, match="depends on the padding"):
        found.mean(1)


def test_masks_packings_and_reports():
    stored = load("results_0_1")
    for mask, dense in stored["masks"]:
        has_key = dense.any(-1)  # Any other query now sees its own position.
        assert torch.equal(mask.sdpa()[has_key], dense[has_key])
    packing, packed, unpacked = stored["packing"]
    assert torch.equal(packing.unpack(packed), unpacked)
    assert torch.equal(packing.pack(unpacked), packed)
    report, printed = stored["report"]
    assert repr(report) == printed


def test_the_public_names_of_0_1():
    stored = load("names_0_1")
    assert all(value is getattr(shapesafe, name) for name, value in stored["names"].items())
    model = stored["partial"](Join())
    assert model(torch.ones(1, 1, 2, 3))[0, 0].tolist() == [[1, 1, 0.5]] * 2
