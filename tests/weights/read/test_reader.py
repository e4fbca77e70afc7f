import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

import shapesafe
from shapesafe._kernels.convert import reference
from shapesafe._runtime.kernel import launches
from shapesafe._weights.checkpoint.contents import Entry
from shapesafe._weights.errors import MaterializeError
from shapesafe._weights.read import gpu, jobs
from shapesafe._weights.read.jobs import Request
from shapesafe._weights.read.reader import load
from tests.kernels.convert.oracle import name_of, spread
from tests.support.tensors import assert_identical
from tests.weights.read.sources import copying, load_all, randn, save

KINDS = ["safetensors", "pt", "mapping"]
E4M3 = torch.float8_e4m3fn


def mixed():
    return {
        "matrix": randn(67, 45),
        "half": randn(301, seed=1).half(),
        "double": randn(3, 5, seed=2).double(),
        "fp8": randn(33, seed=3).to(torch.float8_e5m2),
        "scalar": torch.tensor(2.5),
        "empty": torch.ones(0, 3),
        "steps": torch.tensor(2**40),
        "mask": randn(7, seed=4) > 0,
    }


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=name_of)
@pytest.mark.parametrize("kind", KINDS)
def test_loads_new_aligned_tensors_that_own_their_memory(backend, tmp_path, kind, dtype):
    tensors = mixed()
    with backend.falls_back() if dtype else copying(backend):  # float64 makes a rare cast.
        loaded = load_all(save(tensors, tmp_path, kind), dtype, device=backend.device)
    assert loaded.keys() == tensors.keys()
    for key, out in loaded.items():
        saved = tensors[key]
        assert_identical(out, saved.to(dtype) if dtype and saved.is_floating_point() else saved)
        assert out.device == backend.device and out.is_contiguous() and out.data_ptr() % 64 == 0
        storage = out.untyped_storage()
        assert storage.nbytes() == out.nbytes and storage.resizable()
        assert out.data_ptr() != saved.data_ptr() or not out.numel()


def test_tensors_that_span_several_batches_and_buffers(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "BATCH_BYTES", 4096)
    monkeypatch.setattr(jobs, "BATCH_JOBS", 7)
    monkeypatch.setattr(reference, "BUFFER_BYTES", 1024)
    monkeypatch.setattr(gpu, "BUFFER_BYTES", 1024)
    weight, grid = randn(50, 101).to(E4M3), randn(4, 7, seed=5)
    tensors = {**mixed(), "a.weight": weight, "a.weight_scale_inv": grid}
    with backend.must_run(), backend.falls_back():  # For float64.
        loaded = load_all(save(tensors, tmp_path), torch.float32, device=backend.device)
    assert_identical(loaded.pop("a.weight"), weight.float() * spread(grid, weight.shape, 16, 16))
    for key, out in loaded.items():
        assert_identical(out, tensors[key].to(out.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=name_of)
@pytest.mark.parametrize("name", ["cpu", "torch"])
def test_threads_share_large_tensors(tmp_path, name, dtype):
    weight, grid = randn(1500, 1031).to(E4M3), randn(12, 9, seed=1)
    tensors = {f"t{i}": randn(n, seed=i) for i, n in enumerate([1_500_001, 70_001, 3, 600_000])}
    path = save({**tensors, "weight": weight, "weight_scale_inv": grid}, tmp_path)
    tensors["weight"] = weight.float() * spread(grid, weight.shape, 128, 128)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with shapesafe.use_backend(name):
            loaded = load_all(path, dtype)
    finally:
        torch.set_num_threads(threads)
    for key, saved in tensors.items():
        assert_identical(loaded[key], saved.to(dtype))


@pytest.mark.parametrize(
    ("key", "shape", "grid_shape", "block"),
    [
        ("weight_scale", (6, 10), (), (6, 10)),
        ("scale_weight", (6, 10), (1,), (6, 10)),
        ("weight_scale", (6, 10), (6,), (1, 10)),
        ("weight_scale", (6, 10), (6, 1), (1, 10)),
        ("weight_scale", (6, 10), (1, 10), (6, 1)),
        ("weight_scale_inv", (192, 130), (2, 2), (128, 128)),
        ("weight_scale_inv", (3, 6, 10), (3, 2, 3), (4, 4)),
        ("weight_scale_inv", (3, 8, 10), (3, 2, 3), (4, 4)),
    ],
    ids=str,
)
def test_scaled_fp8_is_multiplied_out(backend, tmp_path, key, shape, grid_shape, block):
    weight, scale = (randn(*shape) * 100).to(E4M3), (randn(*grid_shape, seed=1) / 999).bfloat16()
    grid = scale.float().view(*shape[:-2], -1, math.ceil(shape[-1] / block[1]))
    path = save({"fc.weight": weight, f"fc.{key}": scale}, tmp_path)
    loaded = load_all(path, torch.bfloat16, device=backend.device)
    assert list(loaded) == ["fc.weight"]
    assert_identical(loaded["fc.weight"], (weight.float() * spread(grid, shape, *block)).bfloat16())


@pytest.mark.parametrize("kind", KINDS)
def test_a_region_equals_that_slice_of_the_whole(backend, tmp_path, kind):
    weight, grid = randn(4, 6, 10).to(E4M3), randn(4, 2, 3, seed=1)
    whole = {
        "dense": randn(4, 6, 10, seed=2),
        "weight": weight.float() * spread(grid, weight.shape, 4, 4),
    }
    source = save({**whole, "weight": weight, "weight_scale_inv": grid}, tmp_path, kind)
    choices = [[(0, 4), (1, 2), (3, 1), (5, 0)], [(0, 6), (3, 2)], [(0, 10), (3, 6)]]
    for region in itertools.product(*choices):
        index = tuple(slice(offset, offset + length) for offset, length in region)
        with copying(backend):
            loaded = load_all(source, torch.float32, region, device=backend.device)
        for key, out in loaded.items():
            assert_identical(out, whole[key][index])


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


@pytest.mark.parametrize("region", [((100, 50), (0, 1000)), ((0, 1000), (500, 50))], ids=str)
@pytest.mark.parametrize("kind", KINDS[:2])
def test_only_a_regions_bytes_are_read(tmp_path, kind, region):
    source = save({"weight": randn(1000, 1000)}, tmp_path, kind)
    load_all(source, region=region)  # A first call imports modules, which reads too.
    try:
        before = bytes_read()
    except OSError:
        pytest.skip("needs Linux's count of bytes read")
    load_all(source, region=region)
    assert 200_000 <= bytes_read() - before < 300_000


@pytest.mark.parametrize("region", [((0, 5),), ((3, 2),), ((-1, 2),), ((0, -1),), ((0, 1), (0, 1))])
def test_a_region_outside_the_tensor_is_refused(region):
    with pytest.raises(ValueError, match=r"region .* 'w'"):
        load_all({"w": torch.ones(4)}, region=region)


@pytest.mark.filterwarnings("ignore:Validating sparse")
@pytest.mark.parametrize("kind", KINDS[1:])
def test_views_load_by_value(backend, tmp_path, kind):
    base = randn(6, 8)
    tensors = {
        "whole": torch.nn.Parameter(base),
        "rows": base[2:5],
        "transposed": base.t(),
        "lone": base[1::7, 3],
        "expanded": base[0].expand(3, 8),
        "channels_last": randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugate": torch.complex(base, base).conj(),
        "negative": torch.complex(base, base).conj().imag,
        "sparse": base.relu().to_sparse(),
    }
    with copying(backend):
        loaded = load_all(save(tensors, tmp_path, kind), device=backend.device)
    for key, out in loaded.items():
        assert type(out) is torch.Tensor and out.is_contiguous() and not out.requires_grad
        assert_identical(out, tensors[key].to_dense())


def test_a_source_over_unaligned_memory_is_cast(backend):
    values = randn(41)
    memory = bytearray(b"x" + values.numpy().tobytes())
    source = {"w": torch.frombuffer(memory, dtype=torch.float32, offset=1)}
    assert_identical(load_all(source, torch.float16, device=backend.device)["w"], values.half())


def test_numpy_arrays_load_as_tensors():
    array = np.arange(6, dtype=">f4")[::-1]
    assert_identical(load_all({"w": array})["w"], torch.arange(6.0).flip(0))


@pytest.mark.parametrize("kind", KINDS)
def test_overflow_names_each_key_and_the_cure(backend, tmp_path, kind):
    tensors = {"a": randn(9), "b": torch.tensor([1, -7e4]), "c": torch.tensor([1e9])}
    with pytest.raises(MaterializeError, match=r"'b' .*float16.*65504.*bfloat16.*range: c\.$"):
        load_all(save(tensors, tmp_path, kind), torch.float16, device=backend.device)


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (torch.tensor(1000.0), "'weight' .* once scaled, is out of the range"),
        (torch.tensor([1, math.nan]), "scale of 'weight' holds NaN"),
        (torch.ones(3), r"'weight' has shape \(2, 5\), and its scale"),
        (torch.ones(2, dtype=torch.uint8), "is not one float"),
    ],
)
def test_a_bad_scale_is_refused(scale, message):
    with pytest.raises(MaterializeError, match=message):
        load_all({"weight": torch.full((2, 5), 448).to(E4M3), "weight_scale": scale}, torch.float16)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(2, device="meta"), "meta tensor"),
        (torch.ones(2, dtype=torch.complex64), "imaginary"),
        (torch.Tensor._make_wrapper_subclass(Wrapper, (2,)), "Wrapper"),
    ],
    ids=["meta", "complex", "subclass"],
)
def test_a_source_with_no_usable_values_is_refused(tensor, message):
    with pytest.raises(MaterializeError, match=f"'w' .*{message}"):
        load([Request("w", Entry.of(tensor), torch.float32)])


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("kept", [0, 64], ids=["freed", "shrunk"])
@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x[5:], torch.t, torch.nn.Parameter, lambda x: x.as_subclass(Tagged)],
    ids=["whole", "offset", "transposed", "parameter", "subclass"],
)
def test_a_view_of_a_freed_storage_is_an_error(view, kept):
    source = {"weight": view(randn(512, 512))}
    source["weight"].untyped_storage().resize_(kept)
    model = torch.nn.Linear(512, len(source["weight"]), bias=False, device="meta")
    for dtype in (None, torch.bfloat16):
        with pytest.raises(MaterializeError, match=r"'weight' has no values: .* freed"):
            shapesafe.materialize(model, source, dtype=dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_job_is_one_launch_of_the_backend_that_does_it(backend, tmp_path, kind):
    dtypes = [torch.float16, torch.float32, torch.float64, torch.bfloat16] * 2
    source = save({f"t{i}": randn(9).to(dtype) for i, dtype in enumerate(dtypes)}, tmp_path, kind)
    before = Counter(launches("convert"))
    with backend.falls_back():
        load_all(source, torch.float16, device=backend.device)
    copies = "torch" if backend.name == "triton" else backend.name
    assert Counter(launches("convert")) - before == Counter([copies, backend.name, "torch"])


def test_results_come_in_the_order_asked_for():
    order = random.Random(0).sample(range(20), 20)
    requests = [Request(str(i), Entry.of(torch.tensor(i)), torch.int64) for i in order]
    assert [out.item() for out in load(requests)] == order
    assert load([]) == []


def test_the_default_device_and_dtype_do_not_matter(backend, tmp_path):
    weight = randn(4, 4).to(E4M3)
    path = save({"weight": weight, "weight_scale": torch.tensor([2.0] * 4)}, tmp_path, "pt")
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"), copying(backend):
            out = load_all(path, torch.float32, device=backend.device)["weight"]
    finally:
        torch.set_default_dtype(torch.float32)
    assert_identical(out, weight.float() * 2)


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))


@pytest.mark.parametrize("kind", KINDS[:2])
def test_overwriting_the_file_changes_no_weight(tmp_path, kind):
    tensors = {"dense": randn(30, 30), "view": randn(30, 30).t() if kind == "pt" else randn(2)}
    path = save(tensors, tmp_path, kind)
    loaded = load_all(path)
    overwrite(path)
    for key, saved in tensors.items():
        assert_identical(loaded[key], saved)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_mmap_maps_what_needs_no_cast_and_never_writes_to_the_file(tmp_path, kind):
    tensors = {"cast": randn(9).half(), "mapped": randn(5000), "written": randn(5000, seed=1)}
    path = save(tensors, tmp_path, kind)
    before = path.read_bytes()
    loaded = load_all(path, torch.float32, mmap=True)
    for key, saved in tensors.items():
        assert_identical(loaded[key], saved.float())
    loaded["written"].add_(1)
    assert path.read_bytes() == before
    overwrite(path)
    assert loaded["mapped"][2500] == 0
    assert_identical(loaded["cast"], tensors["cast"].float())


def test_mmap_does_not_tie_weights_that_share_bytes_in_the_file(tmp_path):
    weight = randn(4, 4)
    loaded = load_all(save({"a": weight, "b": weight}, tmp_path, "pt"), mmap=True)
    loaded["a"].zero_()
    assert_identical(loaded["b"], weight)


@pytest.mark.parametrize("region", [((1, 2), (0, 4)), ((0, 4), (1, 2)), ((4, 0), (0, 4))], ids=str)
def test_mmap_takes_regions(tmp_path, region):
    weight = randn(4, 4)
    out = load_all(save({"w": weight}, tmp_path), region=region, mmap=True)["w"]
    assert_identical(out, weight.narrow(0, *region[0]).narrow(1, *region[1]))
