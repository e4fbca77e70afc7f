"""`hf://` sources, with the Hub's client replaced by a folder."""

import http.server
import json
import shutil
import sys
import threading
import time
import types

import pytest
import torch

from shapesafe import MaterializeError, materialize
from tests.weights.models import saved


class RepositoryNotFoundError(Exception):
    response = types.SimpleNamespace(status_code=401)


class RevisionNotFoundError(Exception):
    pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "vae").mkdir()
    for value, name in enumerate(["a", "b", "vae/model", "model.fp16"]):
        keys = {"a": ["weight"], "b": ["bias"]}.get(name, ["weight", "bias"])
        state = {key: torch.full((2,), float(value)) for key in keys}
        saved(tmp_path, state, f"{name}.safetensors")
    index = {"weight_map": {"weight": "a.safetensors", "bias": "b.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    client = types.SimpleNamespace(fetched=[], error=None, is_cached=False)

    def list_repo_files(name, revision):
        if client.error:
            raise client.error
        return [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")]

    def model_info(name, revision, timeout):
        list_repo_files(name, revision)

    def hf_hub_download(name, path, revision):
        client.fetched.append((name, path, revision))
        return tmp_path / path

    def snapshot_download(name, local_files_only, **options):
        if not (client.is_cached and local_files_only):
            raise FileNotFoundError
        return tmp_path

    vars(client).update(
        {f.__name__: f for f in (list_repo_files, model_info, hf_hub_download, snapshot_download)}
    )
    client.try_to_load_from_cache = lambda *args, **kwargs: None
    monkeypatch.setitem(sys.modules, "huggingface_hub", client)
    return client


def values(source):
    materialize(model := torch.nn.LayerNorm(2, device="meta"), source, strict=True)
    return model.weight[0].item(), model.bias[0].item()


def test_fetches_only_what_it_needs(hub):
    assert values("hf://org/name") == (0, 1)
    assert [path for _, path, _ in hub.fetched] == [
        "model.safetensors.index.json",
        "a.safetensors",
        "b.safetensors",
    ]


@pytest.mark.parametrize("revision", ["v1", "refs/pr/3"])
@pytest.mark.parametrize("inside", ["vae", "vae/", "vae/model.safetensors"])
def test_a_revision_and_a_subfolder(hub, revision, inside):
    assert values(f"hf://org/name@{revision}/{inside}") == (2, 2)
    assert hub.fetched == [("org/name", "vae/model.safetensors", revision)]


def test_with_no_network_the_cache_serves(hub):
    hub.error, hub.is_cached = ConnectionError("no route"), True
    assert values("hf://org/name") == (0, 1)


def test_the_block_size_comes_with_the_weights(hub, tmp_path, tmp_path_factory):
    scale = torch.tensor([[1.0, 2], [3, 4]])
    state = {"weight": torch.ones(192, 192).to(torch.float8_e4m3fn), "weight_scale": scale}
    saved(tmp_path / "vae", state)
    (tmp_path / "vae/hf_quant_config.json").write_text('{"quantization": {"block_size": 96}}')
    cache = tmp_path_factory.mktemp("cache")
    hub.hf_hub_download = lambda name, path, revision: shutil.copy(tmp_path / path, cache)
    materialize(model := torch.nn.Linear(192, 192, False, "meta"), "hf://org/name/vae")
    assert torch.equal(model.weight, torch.kron(scale, torch.ones(96, 96)))


@pytest.mark.slow
@pytest.mark.parametrize("status", [503, 401, None])
def test_the_real_client_uses_its_cache_at_once_while_the_hub_fails(status, tmp_path, monkeypatch):
    client, asked = pytest.importorskip("huggingface_hub"), []

    class Failing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(status)

        do_HEAD = do_GET

    repository, commit = tmp_path / "models--org--name", "a" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    saved(snapshot, {"weight": torch.full((2,), 5.0), "bias": torch.ones(2)})
    with http.server.HTTPServer(("127.0.0.1", 0), Failing) as server:
        api = client.HfApi(endpoint=f"http://127.0.0.1:{server.server_port}", token=False)
        for name in "model_info", "list_repo_files", "hf_hub_download", "snapshot_download":
            monkeypatch.setattr(client, name, getattr(api, name))
        monkeypatch.setattr(client.constants, "HF_HUB_CACHE", str(tmp_path))
        if status is None:
            server.server_close()  # Connections are then refused.
        else:
            threading.Thread(target=server.handle_request, daemon=True).start()
        began = time.monotonic()
        assert values("hf://org/name") == (5, 1)
    assert len(asked) == (status is not None) and time.monotonic() - began < 8


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        ("hf://org/name", ConnectionError("no route"), "network.*no route"),
        ("hf://org/nmae", RepositoryNotFoundError(), "not found.*Check its name"),
        ("hf://org/name@v9", RevisionNotFoundError(), "no revision 'v9'"),
        ("hf://org/name/unet", None, "subfolders are vae"),
        ("hf://name", None, "not of the form"),
        ("org/name", None, "does not exist.*hf://org/name"),
    ],
)
def test_an_error_says_which_cause_it_has(hub, source, error, words):
    hub.error = error
    with pytest.raises(MaterializeError, match=words):
        values(source)


def test_without_the_client_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(MaterializeError, match="pip install huggingface_hub"):
        values("hf://org/name")
