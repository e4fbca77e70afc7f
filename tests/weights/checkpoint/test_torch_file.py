import io
import os
import random
import zipfile

import pytest
import torch

from shapesafe._weights.checkpoint.opening import open_checkpoint
from shapesafe._weights.errors import MaterializeError
from tests.support.tensors import assert_identical
from tests.weights.checkpoint.files import assert_refused, rewrite, shapes_in
from tests.weights.stream.sources import load_all, nothing_left_open, randn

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
    torch.save({"w": MakesFolder(witness)}, path, _use_new_zipfile_serialization=zipped)
    assert_refused(path, "would run os.makedirs")
    assert not witness.exists()


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_other_things_that_torch_saves_are_named(path):
    torch.save(STATE, path, pickle_protocol=4)
    assert_refused(path, "protocol 4")
    torch.save(torch.nn.Linear(1, 1), path)
    assert_refused(path, "would run torch.nn.modules.linear.Linear")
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
