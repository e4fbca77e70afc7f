"""FSDP2, on two gloo processes. They start once; sharded_ranks.py holds what they do."""

import json
import os
import subprocess
import sys

import pytest
import torch

from shapesafe import materialize
from tests.weights import sharded_ranks
from tests.weights.models import saved

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="measures each rank through /proc"),
]

# With a fixed threshold, malloc gives large blocks back at once, so the peak is what was in use.
SETTINGS = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "1048576"}
LAYER_BYTES = 4 * sharded_ranks.LARGE_WIDTH**2
SHARD_BYTES = sharded_ranks.LARGE_LAYERS * LAYER_BYTES // 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


def run_ranks(count, root, *arguments):
    command = [sys.executable, "-m", sharded_ranks.__name__, *arguments]
    processes = [
        subprocess.Popen(command, cwd=root, env={**os.environ, **SETTINGS, "RANK": str(rank)})
        for rank in range(count)
    ]
    try:
        return [process.wait(300) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def ranks(folder, pytestconfig):
    state = sharded_ranks.Net().state_dict()
    torch.save(state, folder / "net.pt")
    saved(folder, state, "net.safetensors")
    layer = torch.ones(sharded_ranks.LARGE_WIDTH, sharded_ranks.LARGE_WIDTH)
    names = [f"{index}.weight" for index in range(sharded_ranks.LARGE_LAYERS)]
    large = saved(folder, dict.fromkeys(names, layer), "large.safetensors")
    try:
        run_ranks(2, pytestconfig.rootpath, folder)
    finally:
        large.unlink()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("name", [function.__name__ for function in sharded_ranks.SCENARIOS])
def test_on_both_ranks(ranks, name):
    for results in ranks:
        if not sharded_ranks.RUNS_ON_CPU and "no attribute 'record_event'" in results[name].get(
            "error", ""
        ):
            pytest.skip("this torch cannot run a sharded model's forward pass on the CPU")
        assert "error" not in results[name], results[name]["error"]


@pytest.mark.parametrize("build", ["meta", "deferred"])
def test_each_rank_reads_and_holds_its_own_shard_alone(ranks, build):
    for results in ranks:
        read, peak = results["measures"]["value"][build]
        assert SHARD_BYTES <= read < 1.02 * SHARD_BYTES
        assert peak < 1.2 * SHARD_BYTES


def test_initialising_holds_one_whole_tensor_at_a_time(ranks):
    for results in ranks:
        _, peak = results["measures"]["value"]["init"]
        assert peak < SHARD_BYTES + 2 * LAYER_BYTES


def test_chunks_that_two_ranks_saved_load_into_one_process_and_into_three(
    ranks, folder, pytestconfig
):
    model, whole = sharded_ranks.Net(), sharded_ranks.reference(folder)
    materialize(model, folder / "chunks")
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert run_ranks(3, pytestconfig.rootpath, folder, "three") == [0, 0, 0]
