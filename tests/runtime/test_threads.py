"""The kernels use torch's threads, under any compiler, and bring none of their own."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

import shapesafe
from shapesafe._runtime import extension
from shapesafe._runtime.torch_private.threads import thread_entries
from tests.support.host_build import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def page_faults():
    """By thread. A thread that writes fresh memory takes faults."""
    tasks = Path("/proc/self/task").iterdir()
    return {x.name: int((x / "stat").read_text().rpartition(")")[2].split()[7]) for x in tasks}


@pytest.mark.parametrize("entries", ["this torch's", "those of torch 2.6", "none"])
def test_a_large_call_is_shared_among_torchs_threads(entries):
    given = {"this torch's": thread_entries(), "none": [0] * 4}.get(entries)
    count = torch.get_num_threads()
    torch.set_num_threads(2)
    x = torch.ones(4, 1 << 22)
    try:
        extension.module.use_threads(given or [0, *thread_entries()[1:]])
        before = page_faults()
        out = shapesafe.fit(x, (1 << 22) + 1)
        after = page_faults()
    finally:
        extension.module.use_threads(thread_entries())
        torch.set_num_threads(count)
    assert torch.equal(out, torch.nn.functional.pad(x, (0, 1))) and after.keys() <= before.keys()
    busy = [task for task in after if after[task] - before[task] > 8]
    assert len(busy) == (1 if entries == "none" else 2) and str(os.getpid()) in after


@pytest.mark.slow
def test_the_extension_links_no_openmp():
    needed = run(["ldd", extension.module.__file__])
    assert "libc.so" in needed and not re.search("lib[gi]?omp", needed)
