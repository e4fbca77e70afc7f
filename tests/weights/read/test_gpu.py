"""The GPU pipeline: against streams that put off their work, and on a real GPU."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shapesafe._kernels.convert.plan import Job
from shapesafe._weights.checkpoint.sources import open_checkpoint
from shapesafe._weights.errors import MaterializeError
from shapesafe._weights.read import gpu as pipeline
from shapesafe._weights.read.jobs import convert
from shapesafe._weights.read.reader import load
from tests.support.tensors import assert_identical
from tests.weights.read.sources import load_all, randn, requests_for, save
from tests.weights.read.stand_in import install_gpu

WEIGHT = randn(40, 50).to(torch.float8_e4m3fn)
TENSORS = {f"t{i}": randn(n, seed=i) for i, n in enumerate([3000, 1, 255, 700, 13])}
TENSORS |= {"ids": torch.arange(333), "half": randn(999).half(), "double": randn(300).double()}
SCALED = {"weight": WEIGHT, "weight_scale": randn(40, 1)}


def assert_loaded(loaded):
    assert_identical(loaded.pop("weight"), (WEIGHT.float() * randn(40, 1)).half())
    for key, saved in TENSORS.items():
        assert_identical(loaded[key], saved.half() if saved.is_floating_point() else saved)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "BUFFER_BYTES", 1024)
    return save(TENSORS | SCALED, tmp_path)


@pytest.fixture
def stand_in(monkeypatch):
    return functools.partial(install_gpu, monkeypatch)


@pytest.mark.parametrize("prompt", [None, "caller", "copier"])
def test_no_buffer_is_reused_or_read_too_early(backend, path, stand_in, prompt):
    if backend.device.type != "cpu":
        pytest.skip("the stand-in works on host memory")
    stand_in(prompt)
    with backend.must_run(), backend.falls_back():  # For float64.
        assert_loaded(load_all(path, torch.float16))


def test_sources_in_memory_take_the_same_road(path, stand_in):
    stand_in()
    assert_loaded(load_all(TENSORS | SCALED, torch.float16))


def test_reading_runs_ahead_of_the_copies_in_a_fixed_amount_of_memory(path, stand_in):
    gpu = stand_in()
    load_all(save(TENSORS, path.parent))
    assert gpu.most_uploads == pipeline.BUFFERS > 1
    assert gpu.pinned_bytes == pipeline.BUFFERS * pipeline.BUFFER_BYTES


def test_the_range_flag_is_read_after_the_last_kernel(path, stand_in):
    stand_in()
    with pytest.raises(MaterializeError, match="'z' holds a finite value"):
        load_all(save(TENSORS | {"z": torch.tensor([1e6])}, path.parent), torch.float16)


def test_a_failure_leaves_no_work_in_flight(path, stand_in):
    gpu = stand_in()
    with open_checkpoint(path) as checkpoint:
        path.write_bytes(path.read_bytes()[:-3000])
        with pytest.raises(MaterializeError, match="Short read"):
            load([request for request in requests_for(checkpoint) if request.scale is None])
    assert gpu.most_uploads > 1 and not gpu.copier.queue and not gpu.caller.queue


def test_weights_belong_to_a_busy_side_stream(gpu_backend, path):
    with torch.cuda.stream(torch.cuda.Stream(gpu_backend.device)):
        # Queued work on memory that is then freed, and so handed to the load.
        earlier = torch.ones(1 << 26, device=gpu_backend.device)
        for _ in range(50):
            earlier.mul_(1.5)
        del earlier
        with gpu_backend.must_run(), gpu_backend.falls_back():  # For float64.
            assert_loaded(load_all(path, torch.float16, device=gpu_backend.device))


def test_a_second_gpu_as_destination_and_as_source(gpu_backend, path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    with gpu_backend.must_run(), gpu_backend.falls_back():  # For float64.
        loaded = load_all(path, torch.float16, device="cuda:1")
    assert {x.device.index for x in loaded.values()} == {1} and torch.cuda.current_device() == 0
    assert_loaded(loaded)
    source = {key: x.to("cuda:1") for key, x in (TENSORS | SCALED).items()}
    with gpu_backend.must_run(), gpu_backend.falls_back():
        assert_loaded(load_all(source, torch.float16, device="cuda:0"))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_sources_on_a_gpu(path, device):
    source = {key: x.cuda() for key, x in (TENSORS | SCALED).items()}
    assert_loaded(load_all(source, torch.float16, device=device))


@pytest.mark.gpu
def test_threads_load_onto_one_gpu(path):
    with ThreadPoolExecutor(4) as pool:
        for loaded in pool.map(lambda _: load_all(path, torch.float16, device="cuda"), range(8)):
            assert_loaded(loaded)


def test_the_kernel_replays_in_a_graph(gpu_backend):
    device = gpu_backend.device
    source, flags = (
        torch.ones(5000, device=device),
        torch.zeros(1, dtype=torch.int32, device=device),
    )
    jobs = [Job(source, 0, source.dtype, source.half(), 0, 5000, 0)]
    convert(jobs, flags)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        convert(jobs, flags)
    source.copy_(randn(5000))[-1] = 1e6
    graph.replay()
    assert_identical(jobs[0].out, source.half())
    assert flags.item() == 1
