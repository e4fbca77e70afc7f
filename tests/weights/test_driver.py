"""A load as a whole: a failure at any stage changes nothing, and the caller's state is safe."""

import gc
import os
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

from shapesafe import MaterializeError, deferred_init, materialize
from shapesafe._weights import commit, driver, staging
from tests.test_structure import MODULES, imported_modules
from tests.weights.models import (
    Flux,
    assert_holds,
    built,
    mixed_model,
    mixed_state,
    on_meta,
    raising,
    random_state,
    refusal,
    saved,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def open_resources():
    files = set(os.listdir("/proc/self/fd")) if sys.platform == "linux" else None
    return (
        files,
        set(threading.enumerate()),
        gc.isenabled(),
        gc.get_threshold(),
        torch.is_grad_enabled(),
    )


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (driver, "choose_origins"),
        (staging, "_agreed_value"),
        (staging, "load"),
        (driver, "run_post_load_hooks"),
        (commit, "changes_for"),
    ],
)
def test_a_failure_at_any_stage_leaves_the_model_as_it_was(
    owner, name, error, tmp_path, monkeypatch
):
    model, state = mixed_model(), mixed_state()
    path, before = saved(tmp_path, state), open_resources()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, raising(error))
        refusal(model, path, error=error)
    assert open_resources() == before
    materialize(model, path)
    assert_holds(model, state)


def test_a_file_cut_short_after_planning_leaves_the_model_as_it_was(tmp_path):
    model, path = mixed_model(), saved(tmp_path, mixed_state())
    before = open_resources()

    def cut_short(key):
        os.truncate(path, size - 8)
        return key

    size = path.stat().st_size
    assert refusal(model, path, rename=cut_short).report.loaded
    assert open_resources() == before


def test_running_out_of_memory_while_initialising_leaves_the_model_as_it_was():
    model = mixed_model()
    with deferred_init():
        model.vast = torch.zeros(1 << 58)
    assert "vast" in str(refusal(model, mixed_state()))


@pytest.mark.parametrize("stage", ["tie_weights", "pre", "init", "post"])
def test_a_hook_that_meddles_and_raises_leaves_the_model_as_it_was(stage, tmp_path):
    def meddle(module, *args):
        module.weight.data.zero_()
        module.bias, module.in_features, module.added = None, 99, 1
        raise KeyError("injected")

    methods = {"tie_weights": "tie_weights", "init": "init_non_persistent_buffers"}
    layer = type("Layer", (nn.Linear,), {methods.get(stage, "unused"): meddle})(2, 2)
    if stage == "init":
        layer.table = torch.empty(2, device="meta")
    elif stage == "pre":
        layer.register_load_state_dict_pre_hook(meddle)
    elif stage == "post":
        layer.register_load_state_dict_post_hook(meddle)
    model, path = mixed_model().append(layer), saved(tmp_path, mixed_state())
    before = open_resources()
    error = refusal(model, path, strict=False)
    assert isinstance(error.__cause__, KeyError) and "'4' (Layer)" in str(error)
    assert open_resources() == before


def test_an_error_does_not_keep_the_staged_weights_alive(monkeypatch):
    staged = []

    def fail(plan, values):
        staged.extend(weakref.ref(value) for value in values.values())
        raise MaterializeError("injected")

    monkeypatch.setattr(driver, "run_post_load_hooks", fail)
    error = refusal(built(on_meta, Flux), Flux().state_dict())
    assert error.__traceback__ and staged and all(ref() is None for ref in staged)


def test_threads_load_their_own_models_at_once(tmp_path):
    state = random_state(Flux())
    path, models = saved(tmp_path, state), []

    def load():
        for _ in range(5):
            model = built(deferred_init, Flux)
            materialize(model, path)
            models.append(model)

    threads = [threading.Thread(target=load) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(models) == 20 and gc.isenabled()
    for model in models:
        assert_holds(model, state)


@pytest.mark.parametrize("block", [on_meta, deferred_init, torch.inference_mode])
def test_the_callers_block_does_not_leak_into_the_weights(block, tmp_path):
    path, model = saved(tmp_path, random_state(Flux())), built(deferred_init, Flux)
    with block():
        materialize(model, path, init="classifier")
    model(torch.ones(2, 4)).sum().backward()
    assert all(p.grad.isfinite().all() and not p.is_inference() for p in model.parameters())


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.slow
def test_work_grows_linearly_with_the_number_of_tensors(prefix):
    import cProfile
    import pstats

    def calls(layers):
        model = built(on_meta, lambda: nn.ModuleList(nn.BatchNorm1d(1) for _ in range(layers)))
        for module in (model, *model):
            module._register_load_state_dict_pre_hook(lambda *args: None)
        state = {
            prefix + k: torch.ones(v.shape, dtype=v.dtype) for k, v in model.state_dict().items()
        }
        with cProfile.Profile() as profile:
            materialize(model, state)
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(200) <= 10.5 * calls(20)


@pytest.mark.slow
def test_a_stage_imports_only_from_those_before_it():
    stages = ["checkpoint", "deferred", "model", "libraries", "read", "distributed", "plan"]
    stages += ["staging", "commit", "driver"]

    def stage_of(module):
        parts = [*module.split("."), "", ""]
        return parts[2] if parts[1] == "_weights" and parts[2] in stages else None

    uses = {(stage_of(m), stage_of(other)) for m in MODULES for other in imported_modules(m)}
    uses = {pair for pair in uses if None not in pair}
    assert {user for user, _ in uses} == set(stages)
    assert [pair for pair in uses if stages.index(pair[0]) < stages.index(pair[1])] == []


FIRST_LOAD = """
import sys, torch, shapesafe
print(*sys.modules)
shapesafe.materialize(torch.nn.PReLU(device="meta"), sys.argv[1])
print(*sys.modules)
"""


@pytest.mark.slow
def test_machinery_is_imported_only_where_it_is_needed(tmp_path, pytestconfig):
    command = [sys.executable, "-c", FIRST_LOAD, saved(tmp_path, {"weight": torch.ones(1)})]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    at_import, after_load = ({*line.split()} for line in output.splitlines())
    for name in "_weights.driver", "_runtime.torch_private.dtensor":
        assert f"shapesafe.{name}" in after_load - at_import
    rare = ("gguf", "torch_file", "nested", "converting", "pipeline", "prune", "sympy", "rich")
    assert not [name for name in after_load - at_import if name.endswith(rare)]
