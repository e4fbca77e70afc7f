import json
import os
import pickle

import pytest
import torch
from safetensors.torch import save_file

from shapesafe._weights.checkpoint.sources import open_checkpoint
from shapesafe._weights.errors import MaterializeError
from tests.weights.checkpoint.files import assert_refused, gguf_bytes, shapes_in
from tests.weights.read.sources import nothing_left_open

SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
BOTH = {"a": (1,), "b": (1,)}


@pytest.fixture(autouse=True)
def every_file_is_closed(tmp_path):
    with nothing_left_open(tmp_path):
        yield


def write(path, *keys):
    path.parent.mkdir(parents=True, exist_ok=True)
    save = save_file if path.suffix == ".safetensors" else torch.save
    save({key: torch.ones(1) for key in keys}, path)
    return path


def write_index(folder, weight_map=SHARDS, encoding="utf-8"):
    path = folder / "model.safetensors.index.json"
    text = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2)
    path.write_text(text, encoding, newline="\r\n")
    return path


@pytest.fixture
def folder(tmp_path):
    for key, name in SHARDS.items():
        write(tmp_path / "model" / name, key)
    return tmp_path / "model"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows_loads(folder, encoding):
    write(folder / "sub" / "c.bin", "c")
    index = write_index(folder, {**SHARDS, "c": ".\\sub\\c.bin"}, encoding)
    assert shapes_in(index) == shapes_in(str(folder)) == {**BOTH, "c": (1,)}


def test_an_index_loads_by_a_bare_relative_name(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert shapes_in(write_index(folder).name) == BOTH


def test_a_list_joins_files_folders_and_mappings(folder):
    source = [folder, write(folder.parent / "c.pt", "c"), {"d": {"e": torch.ones(2)}}]
    assert shapes_in(source) == {**BOTH, "c": (1,), "d.e": (2,)}


def test_a_key_in_two_files_is_refused(folder):
    assert_refused(
        [folder, write(folder.parent / "c.pt", "b")], r"Both .*00002.* and .*c.pt hold b"
    )


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard_is_named(folder, indexed):
    if indexed:
        write_index(folder)
    (folder / SHARDS["b"]).unlink()
    assert_refused(folder, f"missing a shard: {SHARDS['b']}")


def test_a_shard_that_lacks_what_the_index_promises_is_refused(folder):
    assert_refused(write_index(folder, {**SHARDS, "c": SHARDS["a"]}), "holds c, and it does not")


@pytest.mark.parametrize(
    "name",
    ["../x.pt", "..\\x.pt", "sub/../../x.pt", "{}/x.pt", "C:x.pt", "link.pt", "up/x.pt", "\0"],
)
def test_an_index_that_points_outside_its_folder_is_refused(folder, name):
    (folder / "link.pt").symlink_to(write(folder.parent / "x.pt", "x"))
    (folder / "up").symlink_to(folder.parent)
    assert_refused(write_index(folder, {"x": name.format(folder.parent)}), "outside its folder")


@pytest.mark.parametrize("index_is_link", [True, False])
def test_the_links_of_a_hugging_face_cache_are_followed(folder, index_is_link):
    write_index(folder)
    blobs, snapshot = (
        folder.parent / "models--a--b" / part for part in ("blobs", "snapshots/f0/unet")
    )
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    for i, path in enumerate(list(folder.iterdir())):
        if path.suffix == ".json" and not index_is_link:
            path.rename(snapshot / path.name)
        else:
            path.rename(blobs / str(i))
            (snapshot / path.name).symlink_to(f"../../../blobs/{i}")
    assert shapes_in(snapshot) == BOTH


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"weight_map": {"a": "model-0', "not a readable index"),
        ('{"hidden_size": 8}', "no weight_map"),
        ('{"weight_map": {"a": 1}}', "no file name for 'a'"),
        ('{"weight_map": {"a": "i.json"}}', "listed as a shard, but is JSON"),
        ('{"a":' + "[" * 50_000, "nests too deeply"),
        ('{"a":[' + "[]," * 200_000, "too many items"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_index_is_refused(tmp_path, text, message):
    (tmp_path / "i.json").write_text(text)
    assert_refused(tmp_path / "i.json", message)


@pytest.mark.parametrize(
    "names",
    [
        ["model.safetensors", "pytorch_model.bin", "model.fp16.safetensors"],
        ["diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.fp16.safetensors"],
        ["flux.safetensors", "pytorch_model.bin", "._flux.safetensors"],
        ["pytorch_model.bin", "other.bin"],
        ["epoch3.ckpt", "optimizer.pt", "training_args.bin", "rng_state_0.pth"],
    ],
    ids=lambda names: names[0],
)
def test_a_folder_gives_its_one_set_of_weights(tmp_path, names):
    for name in names:
        write(tmp_path / name, name)
    assert list(shapes_in(tmp_path)) == names[:1]


def test_a_folder_with_no_weights_says_what_it_has(tmp_path):
    assert_refused(tmp_path, "It is empty")
    (tmp_path / "config.json").write_text("{}")
    assert_refused(tmp_path, "It holds config.json")
    write(tmp_path / "unet" / "model.safetensors", "a")
    assert_refused(tmp_path, "its subfolders do: unet")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\x40\0\0", "truncated"),
        (bytes(4096), "all zeros"),
        (gguf_bytes(), "is a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\xef\xbb\xbfversion https://git-lfs.github.com/spec/v1\r\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><title>Sign in</title>", "HTML page"),
        (b"\xef\xbb\xbf\r\n <html lang=en>", "HTML page"),
        (b"Entry not found\n", "text, not weights. It starts 'Entry not found"),
        (b'```json\n{"weight_map": {}}', "text, not weights"),
        (b'{"error": "Invalid credentials"}', "JSON with no weight_map"),
        (b"\x89HDF\r\n\x1a\n" + bytes(9), "HDF5"),
        (b"\x1f\x8b\x08" + bytes(20), "gzip"),
        (pickle.dumps({"a": 1}, 2), "pickle of something else"),
        (bytes(range(200, 256)), "not a safetensors file, a torch file or an index"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_holds_no_weights_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    assert_refused(tmp_path, f"model.safetensors .*{message}")


def test_a_path_that_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to(tmp_path / "gone")
    assert_refused(tmp_path / "gone", "does not exist")
    assert_refused(tmp_path / "pipe", "not a regular file")
    assert_refused(tmp_path / "link", "link to a file that does not exist")
    assert_refused("", "empty string")
    assert_refused([], "empty list")


@pytest.mark.parametrize("source", [3, b"bytes", torch.ones(1), torch.nn.ReLU(), [None]], ids=repr)
def test_a_source_of_another_type_is_a_type_error(source):
    with pytest.raises(TypeError, match="source must be a path"):
        shapes_in(source)


def test_a_mapping_that_cannot_be_flattened_is_refused():
    cycle = {}
    cycle["self"] = cycle
    assert_refused(cycle, "may contain itself")
    assert_refused({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "'a.b' twice")
    assert_refused(torch.nn.LazyLinear(2).state_dict(), "lazy tensor")


@pytest.mark.parametrize(
    ("keys", "scheme"),
    [
        (["fc.weight", "fc.weight.quant_state.bitsandbytes__nf4"], r"bitsandbytes 4-bit \(nf4\)"),
        (["fc.weight", "fc.weight.absmax", "fc.weight.quant_map"], "bitsandbytes 4-bit"),
        (["weight", "SCB"], "bitsandbytes 8-bit"),
        (["fc.weight._data", "fc.weight._scale"], "quanto"),
        (["fc.weight._data._data", "fc.weight._scale"], "quanto"),
    ],
)
def test_quantised_formats_are_refused_by_name(tmp_path, keys, scheme):
    assert_refused(write(tmp_path / "m.safetensors", *keys), f"is a {scheme} checkpoint")


def test_names_that_only_resemble_a_quantisers_are_ordinary(tmp_path):
    keys = ["observer.absmax", "cache._data", "fc.raw_data", "fc._scale"]
    assert sorted(shapes_in(write(tmp_path / "m.safetensors", *keys))) == sorted(keys)


def test_the_files_close_when_the_block_raises(folder):
    with pytest.raises(KeyboardInterrupt), open_checkpoint(folder) as checkpoint:
        raise KeyboardInterrupt
    assert [file.stream.closed for file in checkpoint.files] == [True, True]


def test_the_error_pickles_with_its_report():
    error = pickle.loads(pickle.dumps(MaterializeError("why", report=["a"])))
    assert isinstance(error, RuntimeError) and (str(error), error.report) == ("why", ["a"])
