"""How a backend is chosen, forced, checked and given up."""

import sys
import threading
import types
import warnings
from contextlib import nullcontext

import pytest
import torch

import shapesafe
from shapesafe._runtime import backends, kernel
from shapesafe._runtime.errors import FallbackWarning
from tests.support.host_build import run, tool_environment

GPU = torch.device("cuda", 0)


@pytest.fixture
def pretend(monkeypatch):
    """A kernel on a pretended GPU. Each backend returns its own name, or does what `acts` says."""
    state = types.SimpleNamespace(acts={}, checks=[], capturing=False, entered=[], current=0)

    def load(self, backend):
        return lambda: state.acts.get(backend, lambda: backend)()

    def self_check(run, reference, device):
        state.checks.append(device)
        return run() != "wrong"

    def enter(index):
        state.entered.append(index)
        return nullcontext()

    monkeypatch.setattr(kernel.Kernel, "_load", load)
    monkeypatch.setattr(kernel, "_warned", set())
    monkeypatch.setattr(backends, "failures", {})
    monkeypatch.setattr(backends, "why_unavailable", lambda *key: backends.failures.get(key))
    monkeypatch.setattr(torch.cuda, "device", enter)
    monkeypatch.setattr(kernel, "current_gpu", lambda: state.current)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)
    state.kernel = kernel.Kernel("pretend", "", self_check)
    return state


def raises(error):
    def act():
        raise error

    return act


def test_a_gpu_backend_is_checked_once_however_many_threads_arrive(pretend):
    threads = [threading.Thread(target=pretend.kernel.run, args=[GPU]) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert pretend.kernel.run(GPU) == "cuda"
    assert pretend.checks == [GPU]


@pytest.mark.parametrize("act", [lambda: "wrong", raises(RuntimeError("no kernel image"))])
def test_a_failed_self_check_warns_once_and_takes_the_next_backend(pretend, act):
    pretend.acts["cuda"] = act
    with pytest.warns(FallbackWarning, match="triton backend.*Not cuda") as caught:
        assert [pretend.kernel.run(GPU) for _ in range(3)] == ["triton"] * 3
    assert len(caught) == 1
    assert "cuda" not in shapesafe.available_backends(GPU)
    with shapesafe.use_backend("cuda"), pytest.raises(RuntimeError, match="was forced"):
        pretend.kernel.run(GPU)


def test_out_of_memory_is_no_reason_to_fall_back(pretend):
    pretend.acts["cuda"] = raises(torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(torch.OutOfMemoryError):
        pretend.kernel.run(GPU)
    pretend.acts.clear()
    assert pretend.kernel.run(GPU) == "cuda"


def test_during_capture_only_a_checked_backend_runs(pretend):
    pretend.capturing = True
    assert (pretend.kernel.run(GPU), pretend.checks) == ("torch", [])
    pretend.capturing = False
    pretend.kernel.run(GPU)
    pretend.capturing = True
    assert pretend.kernel.run(GPU) == "cuda"


def test_a_check_under_a_forced_backend_counts_during_capture(pretend):
    with shapesafe.use_backend("triton"):
        pretend.kernel.run(GPU)
    pretend.capturing = True
    assert pretend.kernel.run(GPU) == "triton"
    with shapesafe.use_backend("cuda"):
        assert pretend.kernel.run(GPU) == "torch"


def test_each_call_enters_the_tensors_device(pretend):
    pretend.kernel.run(GPU)
    pretend.current, pretend.entered = 1, []
    pretend.kernel.run(GPU)
    assert pretend.entered == [0]


def test_the_real_self_checks_pass_and_leave_the_generator_alone(backend):
    from shapesafe._cli.doctor import KERNELS

    state = torch.get_rng_state()
    with warnings.catch_warnings(), torch.device("meta"):
        warnings.simplefilter("error", UserWarning)
        assert all(each.passes_self_check(backend.name, backend.device) for each in KERNELS)
    assert torch.equal(torch.get_rng_state(), state)


def test_forcing_is_scoped_and_checked():
    assert shapesafe.available_backends("cpu")[:2] == ["cpu", "torch"]
    with shapesafe.use_backend("torch"):
        with pytest.raises(KeyError), shapesafe.use_backend("cpu"):
            raise KeyError
        assert backends.forced_backend.get() == "torch"
    with pytest.raises(ValueError, match="cpu, cuda, triton, torch"), shapesafe.use_backend("gpu"):
        pass
    with pytest.raises(RuntimeError, match="cuda backend"), shapesafe.use_backend("cuda"):
        shapesafe.fit(torch.ones(3), 4)


def test_forcing_a_backend_does_not_initialise_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", raises(AssertionError("initialised")))
    with shapesafe.use_backend("cpu"):
        assert shapesafe.fit(torch.ones(1), 2).tolist() == [1, 0]


def test_an_old_triton_is_unavailable(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(backends, "_triton_version", lambda: "3.2.0")
    assert "Upgrade" in backends.why_unavailable("triton", GPU)


def test_the_environment_forces_a_backend():
    code = (
        "import torch, shapesafe; from shapesafe._runtime.kernel import launches; "
        "shapesafe.fit(torch.ones(3), 4); print(dict(launches))"
    )
    env = tool_environment(SHAPESAFE_BACKEND="torch")
    assert "{'cpu': 0, 'cuda': 0, 'triton': 0, 'torch': 1}" in run(
        [sys.executable, "-c", code], env=env
    )


def test_with_no_extension_it_says_so_once_and_still_works():
    code = (
        "import sys, warnings; sys.modules['shapesafe._C'] = sys.modules['triton'] = None; "
        "import torch, shapesafe; warnings.simplefilter('always'); "
        "print(shapesafe.fit(torch.ones(1), 2), shapesafe.length_mask([1], 2))"
    )
    printed = run([sys.executable, "-c", code], env=tool_environment(TRITON_INTERPRET="0"))
    assert "tensor([1., 0.]) tensor([[ True, False]])" in printed
    assert printed.count("runs on its torch backend") == 1 and "C++ compiler" in printed
