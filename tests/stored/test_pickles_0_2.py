"""Every layer and public object as 0.2 pickled it, with its outputs. Never rewrite these files."""

import pickle

import pytest
import torch

import shapesafe
from tests.stored.test_pickles import load

pytestmark = pytest.mark.filterwarnings("ignore:shapesafe mended")

LAYERS = list(load("layers_0_2"))


def generations(name):
    """As 0.2 stored it, as format 1 was first written, and as this version stores it again."""
    stored = load(name)
    return stored, load("format_1")[name], pickle.loads(pickle.dumps(stored))


def call(stored):
    return getattr(stored["model"], stored["method"])(*stored["args"], **stored["kwargs"])


@pytest.mark.parametrize("name", [name for name in LAYERS if "skip_padding" not in name])
@torch.no_grad()
def test_a_layer_keeps_its_fill_and_its_tolerance(name):
    for layers in generations("layers_0_2"):
        torch.testing.assert_close(call(layers[name]), layers[name]["output"])


@pytest.mark.parametrize("name", [name for name in LAYERS if "skip_padding" in name])
@torch.no_grad()
def test_a_model_that_skipped_its_padding_still_does(name):
    for layers in generations("layers_0_2"):
        stored = layers[name]
        found, real = call(stored), stored["args"][0] != 0
        torch.testing.assert_close(found[real], stored["output"][real])
        with torch.profiler.profile(with_flops=True) as skipping:
            call(stored)
        shapesafe.unpatch(stored["model"]).train()  # Its fast path hides the products.
        with torch.profiler.profile(with_flops=True) as padded:
            call(stored)
        work, whole = (sum(event.flops for event in x.events()) for x in (skipping, padded))
        assert 0 < work < 0.6 * whole


def test_rules_and_paddings():
    for stored in generations("objects_0_2"):
        for rule, printed, valid in stored["written rule"], stored["probed rule"]:
            assert (str(rule), rule.next((10, 10))) == (printed, valid)
        for padding, padded, cropped, mask in stored["paddings"]:
            torch.testing.assert_close((padding.crop(padded), padding.mask()), (cropped, mask))


def test_masks_and_packings():
    for stored in generations("objects_0_2"):
        for mask, seen, bias in stored["masks"]:
            has_key = seen.any(-1)
            assert torch.equal(mask.sdpa()[has_key], seen[has_key])
            assert torch.equal(mask.additive(torch.float32), bias)
        for packing, padded, packed, labels, bias, lengths in stored["packings"]:
            assert torch.equal(packing.pack(padded), packed)
            assert torch.equal(packing.pack_labels(padded), labels)
            assert torch.equal(packing.mask.additive(torch.float32), bias)
            torch.testing.assert_close(packing.doc_lengths, lengths)


def test_reports_errors_and_public_names():
    for stored in generations("objects_0_2"):
        report, printed = stored["report"]
        assert repr(report) == printed
        assert all(str(error) == text for error, text in stored["errors"])
        assert stored["errors"][0][0].report.missing == ["bias"]
        assert all(x is getattr(shapesafe, name) for name, x in stored["functions"].items())


@torch.no_grad()
def test_what_format_1_was_the_first_to_hold():
    stored = load("format_1")
    model, ids, output = stored["batch_invariant"]
    torch.testing.assert_close(model(ids), output)
    padding, batch, samples = stored["collated"]
    torch.testing.assert_close(list(zip(*padding.crop(batch), strict=True)), samples)
