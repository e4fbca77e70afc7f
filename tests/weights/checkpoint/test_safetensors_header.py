import json
import random
import struct
import tracemalloc

import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save, save_file

from shapesafe._weights.checkpoint import safetensors_header
from shapesafe._weights.checkpoint.sources import open_checkpoint
from shapesafe._weights.errors import MaterializeError
from tests.support.tensors import as_bytes, assert_identical
from tests.weights.checkpoint.files import assert_refused, rewrite, safetensors_bytes, shapes_in
from tests.weights.read.sources import load_all, randn

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float8_e4m3fn, torch.float8_e5m2, torch.half, torch.bfloat16, torch.double]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def record(shape=(1,), offsets=(0, 4), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def compact(header):
    return json.dumps(header, separators=(",", ":")).encode()


@settings(max_examples=60)
@pytest.mark.slow
@given(
    layouts=st.dictionaries(
        st.text(max_size=8),
        st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=3)),
        min_size=1,
        max_size=5,
    ),
    notes=st.dictionaries(st.text(max_size=5), st.text(max_size=9), min_size=1, max_size=3),
)
def test_reads_whatever_the_library_writes(tmp_path, layouts, notes):
    tensors = {key: randn(*shape).abs().to(dtype) for key, (dtype, shape) in layouts.items()}
    rewrite(tmp_path / "m.safetensors", save(tensors, notes))
    with open_checkpoint(tmp_path) as checkpoint:
        assert checkpoint.notes == notes
    loaded = load_all(tmp_path)
    assert loaded.keys() == tensors.keys()
    for key, saved in tensors.items():
        assert_identical(loaded[key], saved)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("padding", range(4))
def test_data_at_any_offset_loads_into_aligned_memory(path, padding, mmap):
    weight = randn(50)
    header = compact({"w": record([50], [0, 200])}) + b" " * padding
    path.write_bytes(safetensors_bytes(header, weight.numpy().tobytes()))
    for dtype in (torch.float32, torch.bfloat16):
        out = load_all(path, dtype, mmap=mmap)["w"]
        assert_identical(out, weight.to(dtype))
        assert out.data_ptr() % (out.itemsize if mmap else 64) == 0


def test_any_spelling_of_the_json_is_read(path):
    header = {
        'b\u00e9"\\': {"data_offsets": [4, 12], "extra": [1], "shape": [2], "dtype": "F32"},
        "__metadata__": None,
        "a": record([]),
    }
    path.write_bytes(safetensors_bytes(json.dumps(header, indent="\t").encode(), bytes(12)))
    assert shapes_in(path) == {'b\u00e9"\\': (2,), "a": ()}
    path.write_bytes(safetensors_bytes({}))
    assert shapes_in(path) == {}


def test_tensors_and_notes_may_be_named_like_the_fields_of_a_record(path):
    names = "dtype", "shape", "data_offsets"
    save_file({name: torch.ones(2) for name in names}, path, dict.fromkeys(names, "[0, 4]"))
    assert shapes_in(path) == dict.fromkeys(names, (2,))


@pytest.mark.parametrize("length", [0x7B, 0x280, 0x3C, 0x88B1F])
def test_a_header_length_that_spells_another_format_is_still_safetensors(path, length):
    path.write_bytes(safetensors_bytes(compact({"w": record()}).ljust(length), bytes(4)))
    assert shapes_in(path) == {"w": (1,)}


@pytest.mark.parametrize("spell", [compact, dict], ids=["usual", "spaced"])
@pytest.mark.parametrize(
    ("first", "message"),
    [
        (record(dtype="F31"), "unknown dtype F31"),
        (record(dtype=[1]), "unknown dtype"),
        (record([2]), "needs 8 bytes and is given 4"),
        (record([-1]), "shape"),
        (record([1.0]), "shape"),
        (record([True]), "shape"),
        (record([[1]]), "shape"),
        (record(offsets=[False, 4]), "data_offsets"),
        (record([1] * 65), "shape"),
        (record([0, 2**40, 2**40], [0, 0]), "too large"),
        (record(offsets=[4, 0]), "is given -4"),
        (record(offsets=[0]), "data_offsets"),
        (record(offsets=[2, 6]), "follows a gap"),
        (record([2], [0, 8]), "overlaps"),
        (record([3], [0, 2], "F4"), "does not end on a byte"),
        ({"dtype": "F32", "shape": [1]}, "data_offsets"),
        (7, "not a JSON object"),
    ],
)
def test_a_bad_record_is_refused(path, spell, first, message):
    path.write_bytes(safetensors_bytes(spell({"a": first, "z": record(offsets=[4, 8])}), bytes(8)))
    assert_refused(path, message)


ONE = compact({"a": record()})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (safetensors_bytes(ONE, bytes(3)), "truncated: it has 65 bytes, and its header needs 66"),
        (safetensors_bytes(ONE, bytes(4))[:30], "truncated"),
        (safetensors_bytes(ONE, bytes(9)), "5 bytes at the end"),
        (safetensors_bytes(ONE[:-1] + b"," + ONE[1:], bytes(4)), "'a' is listed twice"),
        (safetensors_bytes(ONE[:-2] + b',"shape":[1]}}', bytes(4)), "'shape' is listed twice"),
        (safetensors_bytes(record(), bytes(4)), "not a JSON object of tensors"),
        (safetensors_bytes(ONE[:-1] + b",}", bytes(4)), "not JSON"),
        (safetensors_bytes(ONE + b"x", bytes(4)), "Extra data"),
        (safetensors_bytes(ONE.replace(b'"a"', b'"\xff"'), bytes(4)), "UTF-8"),
        (safetensors_bytes({"__metadata__": {"a": 1}}), "object of strings"),
        (safetensors_bytes({"x" * 5000: record()}, bytes(4)), "too long"),
        (struct.pack("<Q", 2**63) + ONE, "over the format's limit"),
        (safetensors_bytes({"w": record([2], [0, 1], "F4")}, b"x"), "packed F4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(path, content, message):
    path.write_bytes(content)
    assert_refused(path, message)


def test_too_many_tensors_are_refused(path, monkeypatch):
    monkeypatch.setattr(safetensors_header, "MAX_TENSORS", 5)
    save_file({str(i): torch.ones(1) for i in range(6)}, path)
    assert_refused(path, "more than 5 tensors")


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        (b'{"a":', b"["),
        (b'{"a":{"shape":[', b"[],"),
        (b'{"a":{"dtype":"F32","shape":[', b"1,"),
        (b'{"a":{"dtype":"F32","shape":[', b"9"),
        (b'{"', b"\\n"),
        (b'{"__metadata__":{"a":"\xf0\x9f\x98\x80', b"\\n"),
        (b'{"__metadata__":{"a":', b'{"a":'),
        (b"{", b" "),
    ],
)
@pytest.mark.slow
def test_an_oversized_header_costs_only_a_few_times_its_text(path, start, unit):
    size = 24 << 20  # As a tree of Python objects, some of these take thirty times as much.
    path.write_bytes(safetensors_bytes(start + unit * (size // len(unit))))
    tracemalloc.start()
    try:
        assert_refused(path, "bad safetensors header")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * size


TOKENS = [bytes([c]) for c in b'{}[],:"\\ 0129-.e\0\xff'] + [b"null", b"9" * 25, b"\\u0041", b"F16"]


def mutate(header, rng):
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(1, len(header) + 1)
        other = rng.randrange(len(header))
        piece = rng.choice([b"", rng.choice(TOKENS), header[other : other + rng.randrange(60)]])
        header = header[:at] + piece + header[at + rng.choice([0, 1, 1, 3]) :]
    return header


@pytest.mark.slow
def test_a_fuzzed_header_is_refused_or_read_as_the_library_reads_it(path):
    tensors = {"a.w": randn(2, 3), "b": randn(4).half(), "c": torch.tensor(1), "d": randn(0, 2)}
    content = save(tensors, {"format": "pt"})
    end = 8 + struct.unpack("<Q", content[:8])[0]
    rng, accepted = random.Random(0), 0
    for _ in range(6000):
        fuzzed = safetensors_bytes(mutate(content[8:end], rng), content[end:])
        rewrite(path, fuzzed)
        try:
            loaded = load_all(path)
        except MaterializeError as error:
            assert str(error).isprintable()
            continue
        accepted += 1
        ours = {k: (list(x.shape), bytes(as_bytes(x).tolist())) for k, x in loaded.items()}
        theirs = safetensors.deserialize(fuzzed)
        assert ours == {key: (x["shape"], bytes(x["data"])) for key, x in theirs}
    assert 100 < accepted < 3000
