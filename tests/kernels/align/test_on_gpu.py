"""What only a real GPU can show."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shapesafe
from tests.align.oracle import rand
from tests.support.tensors import assert_identical


def operands(device, size=31):
    return rand(2, 8, size + 1, size + 1, device=device), rand(2, 4, size, size, device=device)


def by_hand(up, skip):
    return torch.cat([up[..., :-1, :-1], skip], 1)


def test_runs_in_order_on_a_side_stream(gpu_backend):
    up, skip = operands(gpu_backend.device)
    shapesafe.cat([up, skip], 1)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), gpu_backend.must_run():
        torch.cuda._sleep(100_000_000)
        up.add_(1)
        result = shapesafe.cat([up, skip], 1)
    side.synchronize()
    assert_identical(result, by_hand(up, skip))


def test_a_captured_graph_replays_on_new_data(gpu_backend):
    shapesafe.cat(operands(gpu_backend.device), 1)
    up, skip = operands(gpu_backend.device, 45)  # A size that is new, in a kernel that is not.
    graph = torch.cuda.CUDAGraph()
    with gpu_backend.must_run(), torch.cuda.graph(graph):
        result = shapesafe.cat([up, skip], 1)
    up.mul_(3)
    graph.replay()
    assert_identical(result, by_hand(up, skip))


def test_runs_on_a_device_that_is_not_the_current_one(gpu_backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    up, skip = operands("cuda:1")
    with gpu_backend.must_run():
        assert_identical(shapesafe.cat([up, skip], 1), by_hand(up, skip))
    assert torch.cuda.current_device() == 0


def test_runs_from_many_threads(gpu_backend):
    def work(size):
        with shapesafe.use_backend(gpu_backend.name), torch.cuda.stream(torch.cuda.Stream()):
            up, skip = operands(gpu_backend.device, size)
            return torch.equal(shapesafe.cat([up, skip], 1), by_hand(up, skip))

    with ThreadPoolExecutor(8) as pool, gpu_backend.must_run():
        assert all(pool.map(work, range(3, 131, 2)))


def test_writes_an_output_past_two_to_the_31(gpu_backend):
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GB of free GPU memory")
    row = rand(1, 1, 1, 2**15, dtype=torch.uint8, device=gpu_backend.device)
    with gpu_backend.must_run():
        result = shapesafe.fit(row, (2**16 + 1, 2**15), fill="replicate")
    assert torch.equal(result, row.expand_as(result))
