import io
import random
import re
import struct
import sys

import pytest
import torch
from safetensors.torch import save_file

from shapesafe._cli.inspect import run
from shapesafe._weights.errors import MaterializeError
from tests.weights.checkpoint.files import gguf_bytes, rewrite, safetensors_bytes


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def rows(capsys):
    def inspect(path):
        assert run(str(path)) == 0
        return [re.sub(r"\s+", " ", line) for line in capsys.readouterr().out.splitlines()]

    return inspect


def test_shows_format_components_dtypes_sizes_and_quantisation(path, rows):
    tensors = {"vae.decoder.weight": torch.ones(10), "vae.encoder.weight": torch.ones(15)}
    for i in range(3):
        block = f"model.diffusion_model.blocks.{i}"
        tensors[f"{block}.weight"] = torch.ones(20, 50).to(torch.float8_e4m3fn)
        tensors[f"{block}.scale_weight"] = torch.tensor(0.5)
    tensors["model.diffusion_model.img_in.weight"] = torch.ones(4, 2, dtype=torch.bfloat16)
    save_file(tensors, path, {"format": "pt"})
    assert {
        "format safetensors",
        "tensors 9",
        "parameters 3,036",
        "size 3.1 kB",
        "prefix none",
        "quantisation fp8 with per-tensor scales (3 tensors)",
        "metadata format = pt",
        "float8_e4m3fn 3 3,000 3.0 kB",
        "bfloat16 1 8 16 bytes",
        "model.diffusion_model. 7 3,011 3.0 kB float32, float8_e4m3fn, bfloat16 diffusion model",
        " model.diffusion_model.img_in.weight 1 8 16 bytes bfloat16 shape (4, 2)",
        "vae. 2 25 100 bytes float32 VAE",
    } <= set(rows(path))


def test_shows_a_wrapper_as_the_prefix(tmp_path, rows):
    state = {f"module.{i}.w": torch.ones(1) for i in range(30)}
    torch.save({"state_dict": state, "epoch": 2}, tmp_path / "last.ckpt")
    expected = {"format torch", "prefix state_dict.module.", "not tensors epoch"}
    assert expected | {"and 6 more 6 6 24 bytes"} <= set(rows(tmp_path))


def test_reads_no_weight(path, rows):
    size = 2 * 10**11
    header = {"w": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [0, size]}}
    with open(path, "wb") as file:  # Sparse, so it takes no room on disk.
        file.truncate(file.write(safetensors_bytes(header)) + size)
    try:
        assert "size 200.0 GB" in rows(path)
    finally:
        path.unlink()


def test_describes_what_cannot_be_loaded(path, rows):
    path.write_bytes(gguf_bytes())
    assert {
        "format GGUF version 3",
        "quantisation Q8_0 (1 tensor)",
        "metadata general.architecture = flux",
        "Q8_0 1 256 272 bytes",
        "float32 1 8 32 bytes",
    } <= set(rows(path))
    for keys, scheme in [
        (
            ["w.absmax", "w.quant_map", "w.quant_state.bitsandbytes__nf4"],
            "bitsandbytes 4-bit (nf4)",
        ),
        (["w._data", "w._scale"], "quanto"),
        (["fc.qweight", "fc.scales"], "GPTQ or AWQ"),
    ]:
        save_file({key: torch.ones(1) for key in keys}, path)
        assert f"quantisation {scheme}" in rows(path)


@pytest.mark.slow
def test_a_fuzzed_gguf_header_is_described_or_refused(path, rows):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        content = bytearray(gguf_bytes())
        content[rng.randrange(4, 250)] = rng.choice([0, 1, 9, 255])
        rewrite(path, content)
        try:
            rows(path)
        except MaterializeError as error:
            refused += "GGUF" in str(error)
    assert 50 < refused < 290


def test_names_print_as_plain_text(path, rows):
    names = ["[bold red]a[/]", "[/oops]", ":smile:", "\x1b]0;title\x07", "a\nb\u202e\x9b"]
    save_file({name: torch.ones(1) for name in names}, path, {"\x1b[2J": "[link=x]\r"})
    text = " ".join(rows(path))
    assert text.isprintable()
    for shown in [*names[:3], r"\x1b]0;title\x07", r"a\nb\u202e\x9b", r"\x1b[2J = [link=x]\r"]:
        assert shown in text


def test_odd_keys_and_an_ascii_terminal(path, monkeypatch):
    save_file({key: torch.ones(1) for key in ["", ".", "a", "a.b", "a.b.c", "\u6743"]}, path)
    out = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", out)
    assert run(str(path)) == 0
    assert rb"\u6743" in out.buffer.getvalue()


@pytest.mark.parametrize("name", ["fc", "0"])
def test_a_key_that_is_a_prefix_of_others_has_one_row(path, rows, name):
    sizes = {name: 1, f"{name}.lora.down": 2, f"{name}.lora.up": 3, f"{name}.lora": 20}
    save_file({key: torch.ones(size) for key, size in sizes.items()}, path)
    assert rows(path)[-4:] == [
        f"{name}. 3 25 100 bytes float32",
        f" {name}.lora 1 20 80 bytes float32 shape (20,)",
        f" {name}.lora. 2 5 20 bytes float32",
        f"{name} 1 1 4 bytes float32 shape (1,)",
    ]


def test_a_checkpoint_with_no_tensor(path, rows):
    path.write_bytes(safetensors_bytes({}))
    assert "tensors 0" in rows(path)


def test_bad_input_raises_before_anything_is_printed(path, capsys):
    path.write_text("<html>")
    with pytest.raises(MaterializeError, match="HTML"):
        run(str(path))
    assert capsys.readouterr().out == ""


def gguf_with(number, values, nbytes, note=b""):
    def text(word):
        return struct.pack("<Q", len(word)) + word

    header = b"GGUF" + struct.pack("<IQQ", 3, 1, bool(note)) + (note and text(b"note") + note)
    header += text(b"w") + struct.pack("<IQIQ", 1, values, number, 0)
    return header + bytes(-len(header) % 32 + nbytes)


@pytest.mark.parametrize(
    ("number", "name", "nbytes"),
    [
        (34, "TQ1_0", 54),
        (35, "TQ2_0", 66),
        (39, "MXFP4", 136),
        (40, "NVFP4", 144),
        (41, "Q1_0", 36),
    ],
)
def test_a_gguf_type_is_named_and_a_cut_in_its_last_tensor_is_seen(
    path, rows, number, name, nbytes
):
    path.write_bytes(gguf_with(number, 256, nbytes))
    assert f"{name} 1 256 {nbytes} bytes" in rows(path)
    path.write_bytes(gguf_with(number, 256, nbytes - 1))
    with pytest.raises(MaterializeError, match="ends before its tensors do"):
        rows(path)


def test_nested_arrays_in_gguf_are_read(path, rows):
    inner = struct.pack("<IQ", 4, 2) + bytes(8)
    path.write_bytes(gguf_with(0, 2, 8, note=struct.pack("<IIQ", 9, 9, 2) + 2 * inner))
    assert "float32 1 2 8 bytes" in rows(path)
