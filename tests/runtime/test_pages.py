"""When a large output gets huge pages."""

import mmap
import os
import time
from pathlib import Path

import pytest
import torch

from shapesafe._runtime import extension

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(extension.module is None, reason="needs the extension"),
    pytest.mark.skipif(
        not Path("/sys/kernel/mm/transparent_hugepage").exists()
        or os.environ.get("SHAPESAFE_HUGE_PAGES") == "0",
        reason="huge pages are absent or turned off",
    ),
]


def has_asked_for_huge_pages(x):
    """By the flags of the mapping at its middle."""
    middle, inside = x.data_ptr() + x.nbytes // 2, False
    for name, *values in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not name.endswith(":"):
            first, end = (int(address, 16) for address in name.split("-"))
            inside = first <= middle < end
        elif inside and name == "VmFlags:":
            return "hg" in values


def test_mapped_memory_asks_from_the_fifth_call_and_a_pause_starts_the_count_again():
    x = torch.frombuffer(mmap.mmap(-1, 32 << 20, mmap.MAP_PRIVATE), dtype=torch.uint8)
    for calls, asks in (4, False), (4, False), (5, True):
        time.sleep(2.1)
        for _ in range(calls):
            extension.module.prepare_output(x.data_ptr(), x.nbytes, 1)
        assert has_asked_for_huge_pages(x) is asks


@pytest.mark.parametrize("threads", [1, 2])
def test_the_second_output_tries_a_huge_page_and_keeps_what_it_holds(threads):
    memory = mmap.mmap(-1, 32 << 20, mmap.MAP_PRIVATE)
    x = torch.frombuffer(memory, dtype=torch.uint8)
    first_whole_page = x[-x.data_ptr() % (2 << 20) :][: 2 << 20]
    time.sleep(2.1)
    for asks in False, True:
        memory.madvise(mmap.MADV_DONTNEED)
        first_whole_page[5] = 7
        extension.module.prepare_output(x.data_ptr(), x.nbytes, threads)
        assert has_asked_for_huge_pages(first_whole_page) is asks
        assert (first_whole_page[5], x.count_nonzero()) == (7, 1)
