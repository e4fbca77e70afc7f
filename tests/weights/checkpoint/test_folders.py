import json
import sys

import pytest
import torch

from shapesafe import materialize
from shapesafe._weights.checkpoint.folders import choose_files, others_beside
from tests.weights.models import saved

DIFFUSERS = "diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize(
    ("first", "second", "config"),
    [
        (f"{DIFFUSERS}.index.json", DIFFUSERS, {}),
        ("model.safetensors", "model.safetensors.index.json", {}),
        ("pytorch_model.bin", "model.fp16.safetensors", {}),
        ("pytorch_model.bin", "model.safetensors.index.fp16.json", {}),
        ("pytorch_model.bin", "adapter_model.safetensors", {}),
        ("other.safetensors", "model.safetensors", {"transformers_weights": "other.safetensors"}),
        ("model_best.pth.tar", "notes.tar", {}),
        ("model.pth.tar", "notes.txt", {}),
        ("model.fp16.safetensors", "config.json", {}),
    ],
)
def test_the_file_that_the_library_would_take_is_taken(first, second, config):
    assert choose_files("folder", sorted([first, second]), config) == [first]


def test_the_same_weights_in_torchs_format_are_no_second_model():
    names = ["open_clip_model.safetensors", "open_clip_pytorch_model.bin", "tokenizer.bin"]
    assert others_beside([*names, "best.pt"], names[:1], {}) == ["best.pt"]


@pytest.mark.skipif(sys.platform == "win32", reason="it lowers the limit on descriptors")
@pytest.mark.parametrize("ending", ["safetensors", "bin"])
def test_more_shards_than_descriptors(tmp_path, ending):
    import resource

    names = {f"{n}": f"shard-{n}.{ending}" for n in range(600)}
    for key, name in names.items():
        state = {key: torch.full((3,), float(key))}
        torch.save(state, tmp_path / name) if ending == "bin" else saved(tmp_path, state, name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    model = torch.nn.ParameterList([torch.empty(3, device="meta") for _ in names])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        materialize(model, tmp_path, dtype=torch.float16)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [x[2].item() for x in model] == list(range(600))
