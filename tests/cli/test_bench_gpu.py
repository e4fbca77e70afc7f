"""Every suite runs as it would on a GPU, with its tensors on the CPU and a mock of CUDA's clock."""

import importlib
import sys
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from shapesafe._cli.bench import command, harness, report, stored
from shapesafe._cli.bench.case import Settings
from shapesafe._cli.bench.loads import loaders, probe
from shapesafe._cli.bench.suites import align, masks, models, padding, weights
from shapesafe._cli.main import SUITES
from shapesafe._runtime.kernel import launches

pytestmark = pytest.mark.slow
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
SMALL_BERT = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 1000}


class OnTheCpu(TorchFunctionMode):
    """Puts on the CPU whatever is asked for on the GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def moved(x):
            return CPU if isinstance(x, torch.device) and x.type == "cuda" else x

        named = {key: moved(x) for key, x in (kwargs or {}).items() if key != "pin_memory"}
        return func(*map(moved, args), **named)


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.seconds = time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end.seconds - self.seconds)


class WorkerInThisProcess:
    """Runs a load where the mocks are. Only the loader itself is told of the CPU."""

    def __init__(self, monkeypatch, imports):
        self.monkeypatch = monkeypatch

    def call_in_new_process(self, function, *args):
        before = Counter(launches())
        self.monkeypatch.setattr(probe, "launches", lambda: Counter(launches()) - before)
        if function is probe.expected_digest:
            args = (replace(args[0], device=CPU),)
        if function is probe.probe and args[0] is not loaders.pinned_copy:
            loader = args[0]
            args = (lambda load: loader(replace(load, device=CPU))), *args[1:]
        return function(*args)

    def close(self):
        pass


@pytest.fixture
def mock_gpu(monkeypatch):
    card = SimpleNamespace(L2_cache_size=256)
    for name, mock in {
        "Event": Event,
        "device": nullcontext,
        "synchronize": lambda device=None: None,
        "get_device_name": lambda device: "A mock",
        "get_device_properties": lambda device: card,
        "mem_get_info": lambda device: (80 << 30, 80 << 30),
        "reset_peak_memory_stats": lambda device: None,
        "memory_allocated": lambda device: 0,
        "max_memory_allocated": lambda device: 1,
    }.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    for module in harness, weights:
        monkeypatch.setattr(module, "working_backends", lambda device: ["cpu", "torch"])
    monkeypatch.setattr(probe, "backend_for", lambda kernel, device: None)
    monkeypatch.setattr(weights, "Worker", partial(WorkerInThisProcess, monkeypatch))
    with OnTheCpu():
        yield


@pytest.fixture
def small_and_short(monkeypatch):
    """One round of each case, at sizes that suit a CPU, and with nothing compiled."""
    for module, name, value in [
        (torch, "compile", lambda function, **options: function),
        (command, "_MOST_TRIES", 1),
        (harness, "_MOST_ROUNDS", 1),
        (harness, "_SAMPLE_SECONDS", 1e-9),
        (padding, "_MOST_ROUNDS", 1),
        (padding, "from_config", partial(padding.from_config, **SMALL_BERT)),
        (padding, "lengths_of", lambda *sizes, whole=padding.lengths_of: whole(8, 40)),
        (masks, "_GPU_SIZES", [(2, 40)]),
        (masks, "_flex", lambda *args, whole=masks._flex: whole(*args[:2], 256)),
        (torch, "rand", lambda *sizes, whole=torch.rand, **named: whole(*cut(sizes), **named)),
        (models, "_SEGMENTERS", {"PSPNet": "resnet18"}),
        (weights, "_ROUNDS", 1),
        (weights, "IDLE_SECONDS", 0),
        (weights, "Model", lambda kind, layers, **sizes: tiny_model(kind)),
    ]:
        monkeypatch.setattr(module, name, value)
    for name in "_GPU_JOINS", "_GPU_LINEAR":
        joins = [join._replace(shape=(2, 4, 17, 19)) for join in getattr(align, name)]
        monkeypatch.setattr(align, name, joins)
    for name, model in list(vars(weights).items()):
        if isinstance(model, loaders.Model):
            monkeypatch.setattr(weights, name, tiny_model(model.kind))


def cut(sizes):
    """Return the sizes of a batch of images, with each side under 64 and as odd as it was."""
    return [*sizes[:2], *(32 + n % 32 for n in sizes[2:])] if sizes[1:2] == (3,) else sizes


def tiny_model(kind):
    return loaders.Model(kind, layers=1, width=64, vocabulary=100)


@pytest.mark.skipif(torch.cuda.is_available(), reason="`make bench-gpu` runs the real thing here")
@pytest.mark.skipif(sys.platform != "linux", reason="the suite of weights reads /proc")
@pytest.mark.parametrize("suite", SUITES)
def test_each_headline_and_a_case_of_each_group(suite, small_and_short, mock_gpu, tmp_path, capsys):
    settings = Settings(GPU)
    cases = list(importlib.import_module(f"shapesafe._cli.bench.suites.{suite}").cases(settings))
    firsts = {case.group: case for case in reversed(cases)}
    chosen = [(suite, case) for case in cases if case.headline or firsts[case.group] is case]
    assert any(case.headline for _, case in chosen)
    run = command.measure(chosen, settings, partial(stored.save, path=tmp_path / "card.json"))
    assert {result.name: result.skipped for result in run.results if not result.timings} == {}
    if suite != "weights":  # A load is timed once, until the device has finished.
        assert all(r.timings[0].host for r in run.results if r.group != "packing")
    assert stored.load(tmp_path / "card.json") == run
    report.show(run, every_contender=True)
    assert "A mock" in capsys.readouterr().out
