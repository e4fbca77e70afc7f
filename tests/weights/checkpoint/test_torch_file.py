import argparse
import collections
import datetime
import io
import os
import pathlib
import random
import sys
import types
import unittest.mock
import zipfile

import numpy as np
import pytest
import torch

from shapesafe import materialize
from shapesafe._weights.checkpoint.sources import open_checkpoint
from shapesafe._weights.errors import MaterializeError
from tests.support.tensors import assert_identical
from tests.weights.checkpoint.files import assert_refused, rewrite, shapes_in
from tests.weights.read.sources import load_all, nothing_left_open, randn

STATE = {"a": randn(5, 3), "b": randn(7, seed=1), "none": randn(0)}
both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


@pytest.fixture
def path(tmp_path):
    with nothing_left_open(tmp_path):
        yield tmp_path / "model.pt"


def assert_state(source):
    loaded = load_all(source)
    assert loaded.keys() == STATE.keys()
    for key, saved in STATE.items():
        assert_identical(loaded[key], saved)


def repack(path, compression=zipfile.ZIP_STORED, change=lambda name, data: data):
    with (
        zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old,
        zipfile.ZipFile(path, "w", compression) as new,
    ):
        for name in old.namelist():
            new.writestr(name, change(name.partition("/")[2], old.read(name)))


@both_formats
@pytest.mark.parametrize("name", ["model.pt", "misnamed.safetensors", "no ending"])
def test_loads_whatever_its_name(path, name, zipped):
    torch.save(STATE, path.with_name(name), _use_new_zipfile_serialization=zipped)
    assert_state(path.with_name(name))


def test_weights_stay_on_disk_until_they_are_asked_for(path):
    base = randn(6, 4)
    torch.save({"whole": base, "rows": base[2:], "transposed": base.t()}, path)
    with open_checkpoint(path) as checkpoint:
        whole, rows, transposed = checkpoint.entries.values()
        assert whole.tensor is None and rows.offset == whole.offset + 32
        assert transposed.shape == (4, 6)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_that_was_zipped_again_loads(path, compression):
    torch.save(STATE, path)
    repack(path, compression)
    assert_state(path)


def test_a_big_endian_archive_loads(path):
    def swap(name, data):
        if name.startswith("data/"):
            return b"".join(data[i : i + 4][::-1] for i in range(0, len(data), 4))
        return b"big" if name == "byteorder" else data

    torch.save(STATE, path)
    repack(path, change=swap)
    assert_state(path)


def test_a_storage_shorter_than_its_tensor_is_refused(path):
    torch.save(STATE, path)
    repack(path, change=lambda name, data: data[:-8] if name == "data/0" else data)
    assert_refused(path, "damaged torch file")


class Stateful(torch.nn.BatchNorm1d):
    def get_extra_state(self):
        return {"history": torch.ones(3)}


@both_formats
def test_wrappers_become_prefixes_and_the_rest_stays_reachable(path, zipped):
    saved = {"model": Stateful(2).state_dict(), "ema": {"weight": torch.ones(2)}, "epoch": 3}
    torch.save(saved, path, _use_new_zipfile_serialization=zipped)
    with open_checkpoint(path) as checkpoint:
        assert {"model.running_mean", "ema.weight"} <= checkpoint.entries.keys()
        assert checkpoint.metadata == {"model.": {"": {"version": 2}}}
        assert checkpoint.extras["epoch"] == 3
    path.write_bytes(bytes(path.stat().st_size))
    assert_identical(checkpoint.extras["model._extra_state"]["history"], torch.ones(3))


def test_a_list_of_state_dicts_is_numbered(path):
    torch.save([{"w": torch.ones(2)}, 5], path)
    assert shapes_in(path) == {"0.w": (2,)}


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path,)


@both_formats
def test_nothing_is_executed(path, zipped, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    witness = path.with_name("ran")
    torch.save({**STATE, "w": MakesFolder(witness)}, path, _use_new_zipfile_serialization=zipped)
    assert_state(path)
    assert not witness.exists()


def test_other_things_that_torch_saves_are_named(path):
    torch.save(torch.ones(1), path)
    assert_refused(path, "one Tensor, not a state dict")
    for member, message in [("constants.pkl", "TorchScript"), ("w.npy", "not one from torch.save")]:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(f"archive/{member}", b"")
        assert_refused(path, message)


@both_formats
def test_a_file_cut_anywhere_is_refused(path, zipped):
    torch.save(STATE, path, _use_new_zipfile_serialization=zipped)
    content = path.read_bytes()
    for length in range(1, len(content), 23):
        rewrite(path, content[:length])
        assert_refused(path, "truncated")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_a_fuzzed_archive_loads_or_is_refused(path):
    torch.save(STATE, path)
    content, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        fuzzed = bytearray(content)
        fuzzed[rng.randrange(len(fuzzed))] = rng.randrange(256)
        rewrite(path, fuzzed)
        try:
            load_all(path)
        except MaterializeError:
            refused += 1
    assert 20 < refused < 380


class Attributes(dict):
    pass


@both_formats
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_trainers_objects_do_not_stop_a_load(path, zipped, protocol):
    others = {
        "hyper_parameters": argparse.Namespace(root=pathlib.Path("data"), grid={(1, 2): 3}),
        "hparams": [Attributes(rate=1), collections.defaultdict(list, a=[1])],
        "callbacks": {pathlib.Path: [np.float64(1), datetime.date.today(), frozenset([1]), b"x"]},
    }
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save(Attributes(**STATE, **others), path, **options)
    assert_state(path)


@both_formats
@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
def test_a_pickled_module_loads_without_its_class(path, zipped, monkeypatch):
    gone = types.ModuleType("gone")
    gone.Net = type("Net", (torch.nn.Sequential,), {"__module__": "gone"})
    saved = gone.Net(torch.nn.Linear(2, 2, bias=False), torch.nn.BatchNorm1d(2))
    saved.register_buffer("cache", torch.ones(1), persistent=False)
    with monkeypatch.context() as patched:
        patched.setitem(sys.modules, "gone", gone)
        torch.save(saved, path, _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(load_all(path), dict(saved.state_dict()), rtol=0, atol=0)


@both_formats
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_only_torch_can_build_loads_as_torch_would(path, zipped):
    saved = {"sparse": torch.eye(3).to_sparse(), "conjugate": torch.tensor([1 + 2j]).conj()}
    torch.save(saved, path, _use_new_zipfile_serialization=zipped)
    loaded = load_all(path)
    assert torch.equal(loaded["sparse"], torch.eye(3)) and loaded["conjugate"].item() == 1 - 2j


class Remembers(torch.nn.Linear):
    def get_extra_state(self):
        return {"settings": argparse.Namespace(rate=3)}

    def set_extra_state(self, state):
        self.rate = state["settings"].rate


def test_no_stand_in_reaches_the_model_and_the_advice_works(path):
    torch.save(Remembers(1, 1).state_dict(), path)
    model = Remembers(1, 1, device="meta")
    with pytest.raises(MaterializeError, match=r"argparse.Namespace.*add_safe_globals"):
        materialize(model, path)
    with torch.serialization.safe_globals([argparse.Namespace]):
        materialize(model, path)
    assert model.rate == 3


def test_a_file_with_no_checksums_loads(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(STATE, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_state(path)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
@pytest.mark.parametrize("mmap", [False, True])
def test_a_name_that_is_not_utf_8_loads(path, mmap):
    torch.save({"weight": torch.eye(2)}, path)
    named = path.rename(path.with_name(os.fsdecode(b"mod\xe8le.pt")))
    model = torch.nn.Linear(2, 2, bias=False, device="meta")
    materialize(model, named.parent, mmap=mmap)
    assert torch.equal(model.weight, torch.eye(2))


@pytest.mark.parametrize("change", ["cut", "overwritten"])
def test_a_channels_last_tensor_whose_file_changes_is_an_error(path, change):
    saved = torch.nn.Conv2d(64, 64, 3, bias=False).to(memory_format=torch.channels_last)
    torch.save(saved.state_dict(), path)
    model = torch.nn.Conv2d(64, 64, 3, bias=False, device="meta")
    os.utime(path, (0, 0))

    def spoil(key):
        path.write_bytes(bytes(100 if change == "cut" else path.stat().st_size))
        return key

    with pytest.raises(MaterializeError, match="changed while it was being read"):
        materialize(model, path, rename=spoil)
    assert model.weight.is_meta
    torch.save(saved.state_dict(), path)
    materialize(model, path)
    assert torch.equal(model.weight, saved.weight)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("can't allocate memory: you tried")])
def test_a_lack_of_memory_is_not_called_damage(path, error, monkeypatch):
    torch.save(STATE, path)
    monkeypatch.setattr("pickletools.genops", unittest.mock.Mock(side_effect=error))
    with pytest.raises(MemoryError, match="Memory ran out"):
        load_all(path)
