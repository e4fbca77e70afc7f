"""How a backend is chosen, forced, checked and given up."""

import sys
import threading
import types
import warnings
from collections import defaultdict
from contextlib import nullcontext

import pytest
import torch

import shapesafe
from shapesafe import FallbackWarning
from shapesafe._kernels import all_kernels
from shapesafe._runtime import backends, kernel, launch
from tests.support import backends as forcing
from tests.support.host_build import run, tool_environment

GPU = torch.device("cuda", 0)


class Pretended:
    """A kernel whose backends return their own names, or do what `acts` says."""

    def __init__(self, name, names=backends.BACKENDS, tolerance=0):
        self.acts, self.checks = {}, []
        self.kernel = kernel.Kernel(name, "", names, self.sample, None, tolerance)
        for each in names:
            self.kernel.loaded[each] = kernel.Backend(
                each,
                lambda plan, each=each: self.acts.get(each, lambda: each)(),
                lambda plan, each=each: plan != "rare" or each == "torch",
            )

    def sample(self, run, device):
        result = run(None)
        if result != "torch":
            self.checks.append(device)
        return [torch.tensor({"wrong": 2.0, "close": 1.001}.get(result, 1.0))]

    def run(self, plan=None):
        return launch.launch(self.kernel, GPU, plan)


@pytest.fixture
def gpu(monkeypatch):
    state = types.SimpleNamespace(capturing=False, entered=[], current=0)

    def enter(index):
        state.entered.append(index)
        return nullcontext()

    monkeypatch.setattr(kernel, "registry", {})
    monkeypatch.setattr(launch, "_warned", set())
    monkeypatch.setattr(launch, "_chosen", {})
    monkeypatch.setattr(launch, "_verdicts", defaultdict(launch._SelfCheck))
    monkeypatch.setattr(launch, "current_gpu", lambda: state.current)
    monkeypatch.setattr(backends, "why_unavailable", lambda *key: None)
    monkeypatch.setattr(torch.cuda, "device", enter)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)
    return state


@pytest.fixture
def pretend(gpu):
    return Pretended("pretend")


def raises(error):
    def act():
        raise error

    return act


def test_a_gpu_backend_is_checked_once_however_many_threads_arrive(pretend):
    threads = [threading.Thread(target=pretend.run) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert pretend.run() == "cuda"
    assert pretend.checks == [GPU]


@pytest.mark.parametrize("act", [lambda: "wrong", raises(RuntimeError("no kernel image"))])
def test_a_failed_self_check_warns_once_and_takes_the_next_backend(pretend, act):
    pretend.acts["cuda"] = act
    with pytest.warns(FallbackWarning, match="triton backend.*Not cuda") as caught:
        assert [pretend.run() for _ in range(3)] == ["triton"] * 3
    assert len(caught) == 1
    with shapesafe.use_backend("cuda"), pytest.raises(RuntimeError, match="was forced"):
        pretend.run()


def test_a_failure_is_remembered_for_that_kernel_alone(pretend):
    pretend.acts["cuda"] = lambda: "wrong"
    with pytest.warns(FallbackWarning, match="its pretend kernel gave a wrong result"):
        assert pretend.run() == "triton"
    assert Pretended("other").run() == "cuda"
    pretend.acts.clear()
    assert pretend.run() == "triton"


def test_a_card_that_the_build_does_not_serve_gets_the_fix_and_few_tries(pretend):
    tries = []
    pretend.acts["cuda"] = lambda: (tries.append(1), raises(RuntimeError("no kernel image"))())
    with pytest.warns(FallbackWarning, match="no kernel image.*Update the driver.*CUDAARCHS"):
        assert {pretend.run() for _ in range(20)} == {"triton"}
    assert len(tries) == 3


def test_a_backend_that_raised_once_is_tried_again(pretend):
    pretend.acts["cuda"] = raises(RuntimeError("busy"))
    with pytest.warns(FallbackWarning):
        assert pretend.run() == "triton"
    pretend.acts.clear()
    assert pretend.run() == "cuda"


def test_a_self_check_that_may_not_wait_for_the_gpu_is_put_off(pretend, monkeypatch):
    with monkeypatch.context() as forbidden:
        error = RuntimeError("called a synchronizing CUDA operation")
        forbidden.setattr(torch.Tensor, "cpu", lambda x: raises(error)())
        assert {pretend.run() for _ in range(20)} == {"torch"}
    assert pretend.run() == "cuda"


@pytest.mark.parametrize(("tolerance", "best"), [(0, "triton"), (0.01, "close")])
@pytest.mark.filterwarnings("ignore::shapesafe.FallbackWarning")
def test_a_self_check_allows_the_kernels_tolerance(gpu, tolerance, best):
    rounding = Pretended("rounding", tolerance=tolerance)
    rounding.acts["cuda"] = lambda: "close"
    assert rounding.run() == best


def test_a_kernel_uses_the_backends_that_it_has(gpu):
    partial = Pretended("partial", ("triton", "torch"))
    assert partial.run() == "triton"
    with shapesafe.use_backend("cuda"):
        assert partial.run() == "torch"


def test_what_really_ran_is_counted(pretend):
    with shapesafe.use_backend("triton"):
        assert [pretend.run("rare"), pretend.run("rare"), pretend.run()] == ["torch"] * 2 + [
            "triton"
        ]
    assert kernel.launches("pretend") == {"cpu": 0, "cuda": 0, "triton": 1, "torch": 2}


@pytest.mark.slow
def test_a_plan_that_triton_hands_to_the_reference_is_no_triton_launch():
    with forcing.force("triton-interpreted") as backend, backend.falls_back():
        before = kernel.launches()
        shapesafe.fit(torch.ones(2, dtype=torch.complex128), 3)
        assert kernel.launches() == {**before, "torch": before["torch"] + 1}


def test_a_test_fails_if_another_backend_ran_unexpectedly():
    with pytest.raises(AssertionError, match="ran in place of cpu"), forcing.force("cpu"):
        shapesafe.fit(torch.ones([2] * 8), [3] * 8)


def test_out_of_memory_is_no_reason_to_fall_back(pretend):
    pretend.acts["cuda"] = raises(torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(torch.OutOfMemoryError):
        pretend.run()
    pretend.acts.clear()
    assert pretend.run() == "cuda"


def test_during_capture_only_a_checked_backend_runs(gpu, pretend):
    gpu.capturing = True
    assert (pretend.run(), pretend.checks) == ("torch", [])
    gpu.capturing = False
    pretend.run()
    gpu.capturing = True
    assert pretend.run() == "cuda"


def test_a_check_under_a_forced_backend_counts_during_capture(gpu, pretend):
    with shapesafe.use_backend("triton"):
        pretend.run()
    gpu.capturing = True
    assert pretend.run() == "triton"
    with shapesafe.use_backend("cuda"):
        assert pretend.run() == "torch"


def test_each_call_enters_the_tensors_device(gpu, pretend):
    pretend.run()
    gpu.current, gpu.entered = 1, []
    pretend.run()
    assert gpu.entered == [0]


def test_the_real_self_checks_pass_and_leave_the_generator_alone(backend):
    state = torch.get_rng_state()
    with warnings.catch_warnings(), torch.device("meta"):
        warnings.simplefilter("error", UserWarning)
        assert all(each.passes_self_check(backend.name, backend.device) for each in all_kernels())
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


def test_triton_without_a_c_compiler_is_unavailable(monkeypatch):
    pytest.importorskip("triton", minversion="3.6")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in "TRITON_INTERPRET", "CC":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", "")
    assert "needs a C compiler" in backends.why_unavailable("triton", GPU)


@pytest.mark.slow
def test_the_environment_forces_a_backend():
    code = (
        "import torch, shapesafe; from shapesafe._runtime.kernel import launches; "
        "shapesafe.fit(torch.ones(3), 4); print(launches())"
    )
    env = tool_environment(SHAPESAFE_BACKEND="torch")
    assert "{'cpu': 0, 'cuda': 0, 'triton': 0, 'torch': 1}" in run(
        [sys.executable, "-c", code], env=env
    )


def test_as_an_error_the_warning_is_raised_by_every_call(pretend):
    pretend.acts["cuda"] = lambda: "wrong"
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        for _ in range(2):
            with pytest.raises(FallbackWarning):
                pretend.run()
