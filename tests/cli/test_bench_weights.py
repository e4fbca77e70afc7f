import os
import sys

import pytest
import torch

from shapesafe._cli.bench.case import Settings, WrongResult
from shapesafe._cli.bench.loads import loaders
from shapesafe._cli.bench.loads.models import Model
from shapesafe._cli.bench.suites import weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the suite reads /proc"),
]


@pytest.fixture(scope="module")
def workshop():
    return weights._Workshop()


@pytest.fixture
def quick_cases(workshop, monkeypatch):
    monkeypatch.setattr(weights, "_Workshop", lambda: workshop)
    monkeypatch.setattr(weights, "_QUICK", Model("decoder", layers=1, width=64, vocabulary=100))
    return lambda: list(weights.cases(Settings(torch.device("cpu"), quick=True)))


def test_mapped_loads_are_listed_apart(quick_cases):
    roles = {timing.name: timing.role for timing in quick_cases()[0].measure()}
    assert roles["cpu"] == "ours" and roles["safetensors, to_empty"] == "peer"
    assert roles["mmap=True (mapped)"] == "aside" and roles["bare read"] == "limit"


def test_a_loader_that_gives_other_weights_is_not_timed(quick_cases, monkeypatch):
    # Building alone, with its random weights, stands in for a broken loader.
    monkeypatch.setattr(loaders, "eager", loaders.Load.build)
    with pytest.raises(WrongResult, match="eager build"):
        quick_cases()[-1].measure()


def test_each_task_has_its_own_process_and_a_crash_is_reported(workshop):
    worker = workshop.worker(weights._QUICK)
    with pytest.raises(RuntimeError, match="ended with status 3"):
        worker.call_in_new_process(os._exit, 3)
    assert len({worker.call_in_new_process(os.getpid) for _ in range(3)}) == 3
