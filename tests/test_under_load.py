"""Many threads, many processes and many calls."""

import gc
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader

import shapesafe
from tests.support.host_build import run

pytestmark = pytest.mark.slow


def use_everything(size, checkpoint):
    """Large enough for the kernels to take threads. True if each result is right."""
    up, skip = torch.rand(2, 16, size + 1, size + 1), torch.rand(2, 16, size, size)
    lengths = torch.tensor([size, 4 * size, 8 * size])
    keys = torch.arange(8 * size)
    with shapesafe.deferred_init():
        layer = torch.nn.Linear(512, 512, bias=False)
    shapesafe.materialize(layer, checkpoint)
    return (
        torch.equal(
            shapesafe.cat([up, skip], 1, like=skip), torch.cat([up[..., :-1, :-1], skip], 1)
        )
        and torch.equal(
            shapesafe.attention_mask(lengths, 8 * size, causal=True).sdpa(),
            (keys < lengths[:, None, None, None]) & (keys <= keys[:, None]),
        )
        and bool((layer.weight == 3).all())
    )


@pytest.fixture
def checkpoint(tmp_path):
    save_file({"weight": torch.full((512, 512), 3.0).half()}, tmp_path / "layer.safetensors")
    return tmp_path / "layer.safetensors"


def test_calls_from_many_threads(checkpoint):
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda size: use_everything(40 + size % 16, checkpoint), range(96)))


@pytest.mark.skipif(sys.platform != "linux", reason="DataLoader forks on Linux alone")
def test_forked_workers_after_the_parent_has_used_threads(checkpoint):
    def collate(sizes):
        torch.set_num_threads(1)  # For torch's own operations, which would hang too.
        return use_everything(sizes[0], checkpoint)

    def collate_with_threads(sizes):
        x = torch.empty(2, 16, 64, 64)
        torch.set_num_threads(2)
        return shapesafe.fit(x, (65, 65)).shape == (2, 16, 65, 65)

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert use_everything(61, checkpoint)
        for function in (collate, collate_with_threads):
            options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
            assert all(DataLoader(range(60, 64), collate_fn=function, **options))
    finally:
        torch.set_num_threads(threads)


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * 4096


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_hundred_thousand_calls_with_changing_shapes_leak_nothing():
    data = torch.rand(1, 2, 200, 200)

    def call(numbers):
        for i in numbers:
            height, width = 2 + i % 97, 2 + i // 97 % 189
            skip = data[..., :height, :width]
            shapesafe.cat([data[..., : height + 1, : width - 1], skip], 1, like=skip)
            shapesafe.length_mask([1, 2], 2 + i % 30_000)
        gc.collect()
        return resident_bytes(), sys.getallocatedblocks()

    memory, blocks = call(range(5_000))
    memory_after, blocks_after = call(range(5_000, 50_000))
    assert memory_after - memory < 8 << 20
    assert blocks_after - blocks < 10_000


def test_two_ranks_train_under_ddp_with_different_sizes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    printed = run(
        [*torchrun, "--master-addr", "127.0.0.1", "--master-port", port, "examples/ddp_train.py"]
    )
    for model in ("UNet", "Tagger"):
        ranks = re.findall(rf"{model}: loss (\S+) to (\S+), weights sum to (\S+)", printed)
        assert len(ranks) == 2 and ranks[0][2] == ranks[1][2]
        assert all(float(last) < float(first) / 2 for first, last, _ in ranks)
