import gc
import os
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shapesafe
from shapesafe._weights.checkpoint.contents import DataFile
from shapesafe._weights.checkpoint.sources import open_checkpoint
from shapesafe._weights.errors import MaterializeError
from shapesafe._weights.read import reader
from shapesafe._weights.read.jobs import run_on_host
from shapesafe._weights.read.reader import load
from tests.support.tensors import assert_identical
from tests.weights.read.sources import load_all, nothing_left_open, randn, requests_for, save


@pytest.fixture
def path(tmp_path):
    with nothing_left_open(tmp_path):
        yield save({"first": randn(1 << 20), "last": randn(1 << 20, seed=1)}, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["copy", "cast"])
def test_a_short_read_names_the_key(backend, path, dtype):
    with open_checkpoint(path) as checkpoint:
        os.truncate(path, path.stat().st_size - 1)
        with pytest.raises(MaterializeError, match=r"Short read: .* inside 'last'"):
            load(requests_for(checkpoint, dtype), device=backend.device)


def test_a_read_error_names_the_key_and_the_cause(backend, path, monkeypatch):
    with open_checkpoint(path) as checkpoint, open(path, "ab") as write_only:
        monkeypatch.setattr(DataFile, "fileno", lambda self: write_only.fileno())
        with pytest.raises(MaterializeError, match=r"Reading 'first' .* Bad file descriptor"):
            load(requests_for(checkpoint)[:1], device=backend.device)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_file_rewritten_after_its_header_was_read_is_refused(path, mmap):
    with open_checkpoint(path) as checkpoint:
        path.write_bytes(path.read_bytes())
        os.utime(path, ns=(0, 0))  # The clock may not have ticked since the first write.
        with pytest.raises(MaterializeError, match="changed while it was being read"):
            load(requests_for(checkpoint), mmap=mmap)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_file_replaced_after_its_header_was_read_gives_its_old_weights(path, mmap):
    with open_checkpoint(path) as checkpoint:
        path.unlink()
        save({"other": torch.zeros(1 << 22)}, path.parent)
        assert_identical(load(requests_for(checkpoint), mmap=mmap)[0], randn(1 << 20))


@pytest.mark.parametrize("name", ["cpu", "torch"])
def test_ctrl_c_stops_the_load_and_frees_its_memory(path, name, monkeypatch):
    outputs, batches = [], []

    def run_until_interrupted(jobs, flags, advance):
        jobs = list(jobs)
        outputs.extend(weakref.ref(job.out) for job in jobs)
        run_on_host(jobs, flags, lambda n: (batches.append(n), signal.raise_signal(signal.SIGINT)))

    monkeypatch.setattr("shapesafe._weights.read.jobs.BATCH_BYTES", 5 << 20)
    monkeypatch.setattr(reader, "run_on_host", run_until_interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with shapesafe.use_backend(name), pytest.raises(KeyboardInterrupt) as kept:
            load_all(path)
    finally:
        signal.signal(signal.SIGINT, previous)
    gc.collect()
    assert batches == [5 << 20] and kept.tb is not None
    assert [output() for output in outputs] == [None, None]


def test_a_reader_thread_that_fails_stops_the_others(path, monkeypatch):
    def fail(self, buffer, offset):
        raise MemoryError

    with open_checkpoint(path) as checkpoint, shapesafe.use_backend("torch"):
        monkeypatch.setattr(DataFile, "read_into", fail)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
        with pytest.raises(MemoryError):
            load(requests_for(checkpoint))


def test_threads_can_load_from_one_checkpoint(path):
    with open_checkpoint(path) as checkpoint, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(load, [requests_for(checkpoint, torch.float16)] * 8))
    for _, last in results:
        assert_identical(last, randn(1 << 20, seed=1).half())
