"""Folders of `torch.distributed.checkpoint`. sharded_ranks.py has one that two ranks save."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from shapesafe import MaterializeError, materialize
from shapesafe._weights.checkpoint.chunked import _tiles

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]


def net(device="cpu"):
    with torch.device(device):
        return nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))


@pytest.fixture
def saved(tmp_path):
    model = net().to(memory_format=torch.channels_last)
    dcp.save({"app": {"model": model.state_dict(), "step": 3}}, checkpoint_id=tmp_path)
    return model


def test_loads_under_its_prefix(tmp_path, saved):
    model = net("meta")
    assert materialize(model, tmp_path).prefix == "app.model."
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / ".metadata").unlink(), "missing a shard: .metadata"),
        (lambda folder: (folder / "__0_0.distcp").write_bytes(b"x"), "truncated"),
    ],
)
def test_an_incomplete_folder_is_refused(tmp_path, saved, damage, words):
    damage(tmp_path)
    with pytest.raises(MaterializeError, match=words):
        materialize(net("meta"), tmp_path)


def test_metadata_may_not_point_outside_its_folder(tmp_path, saved):
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    next(iter(metadata.storage_data.values())).relative_path = "../other.distcp"
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(MaterializeError, match="points outside"):
        materialize(net("meta"), tmp_path)


@pytest.mark.parametrize(
    ("boxes", "tiles"),
    [
        ([((0, 0), (2, 4)), ((2, 0), (2, 1)), ((2, 1), (2, 3))], True),
        ([((0, 0), (2, 4)), ((1, 0), (2, 4))], False),
        ([((0, 0), (2, 4)), ((0, 0), (2, 4))], False),
        ([((0, 0), (2, 4)), ((3, 0), (2, 4))], False),
        ([((0, 0), (4, 4))] * 2, False),
        ([], False),
    ],
)
def test_chunks_must_tile_their_tensor(boxes, tiles):
    assert _tiles((4, 4), boxes) == tiles
