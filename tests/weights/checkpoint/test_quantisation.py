import json

import pytest
import torch
from safetensors.torch import save_file

from shapesafe._weights.checkpoint.contents import Entry
from shapesafe._weights.checkpoint.quantisation import pair_scales, scale_layout, scaled_key
from shapesafe._weights.checkpoint.sources import open_checkpoint
from shapesafe._weights.errors import MaterializeError

E4M3 = torch.float8_e4m3fn


def layout(shape, grid):
    return scale_layout("w", Entry(shape, E4M3), Entry(grid, torch.float32))


@pytest.mark.parametrize("module", ["", "blocks.0.fc."])
@pytest.mark.parametrize("name", ["weight_scale", "scale_weight", "weight_scale_inv"])
def test_each_spelling_pairs_with_an_fp8_weight_only(module, name):
    weight, scale = module + "weight", module + name
    others = {scale: Entry((), torch.float32), module + "input_scale": Entry((), torch.float32)}
    assert pair_scales({weight: Entry((2, 2), E4M3), **others}) == {weight: scale}
    assert pair_scales({weight: Entry((2, 2), torch.int8), **others}) == {}
    assert (scaled_key(scale), scaled_key(module + "input_scale")) == (weight, None)


def test_a_bare_scale_counts_only_as_a_grid():
    weight = {"fc.weight": Entry((256, 256), E4M3)}
    assert pair_scales({**weight, "fc.scale": Entry((2, 2), torch.float32)})
    assert not pair_scales({**weight, "fc.scale": Entry((256,), torch.float32)})


@pytest.mark.parametrize(
    ("shape", "grid", "description"),
    [
        ((576, 7168), (), "per-tensor"),
        ((8, 3, 3, 3), (8, 1, 1, 1), "per-row"),
        ((8, 8), (8,), "per-row"),
        ((576, 7168), (5, 56), "128x128 block"),
        ((192, 256), (2, 2), "128x128 block"),
        ((64, 4096), (64, 128), "1x32 block"),
        ((30, 30), (6, 6), "5x5 block"),
    ],
)
def test_the_block_size_follows_from_the_shapes(shape, grid, description):
    assert layout(shape, grid).describe() == description


@pytest.mark.parametrize("grid", [(3,), (0, 1), (9, 1), (7, 7), (2, 2, 2)])
def test_a_scale_that_fits_no_layout_is_refused(grid):
    with pytest.raises(MaterializeError, match=r"'w' has shape \(8, 8\)"):
        layout((8, 8), grid)


def test_a_config_settles_the_block_size(tmp_path):
    tensors = {"weight": torch.ones(12, 12).to(E4M3), "weight_scale_inv": torch.ones(2, 2)}
    save_file(tensors, tmp_path / "model.safetensors")
    for stated, block in [(None, 8), ([6, 6], 6), ([6.0, 6.0], 6), ("6x6", 6), ("6", 6)]:
        config = {"quantization_config": {"weight_block_size": stated}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        with open_checkpoint(tmp_path) as checkpoint:
            found = scale_layout("w", *(checkpoint.entries[key] for key in tensors))
        assert (found.block_rows, found.block_columns) == (block, block)
