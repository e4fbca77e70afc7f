import os
import re
import runpy
import socket
import subprocess
import sys

import pytest

from tests.weights.sharded_ranks import RUNS_ON_CPU


def test_load_checkpoint_shows_the_crash_and_the_cure(pytestconfig, capsys):
    runpy.run_path(str(pytestconfig.rootpath / "examples/load_checkpoint.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "Cannot copy out of meta tensor" in output
    assert "Same output as the trained model: True" in output
    assert "init='guidance_in'" in output


@pytest.mark.skipif(sys.platform != "linux", reason="the example reads /proc")
@pytest.mark.skipif(not RUNS_ON_CPU, reason="this torch cannot run a sharded model on the CPU")
def test_fsdp_load_runs_under_torchrun(pytestconfig):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    output = subprocess.check_output(
        [sys.executable, "-m", "torch.distributed.run", *options, "examples/fsdp_load.py"],
        cwd=pytestconfig.rootpath,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(pytestconfig.rootpath)},
        text=True,
        timeout=300,
    )
    ranks = re.findall(r"rank \d: read 32 of 64 MiB.* loss (\S+) -> (\S+)", output)
    assert len(ranks) == 2, output
    assert all(float(after) < float(before) for before, after in ranks)
