"""The private attributes of torch's objects that loading relies on still mean what they did."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import prune

from shapesafe._runtime.torch_private import dispatch, modules, tensor_objects
from shapesafe._runtime.torch_private.tracing import version_of


def test_a_modules_tables_and_hooks():
    module = nn.BatchNorm1d(2)
    module.child = nn.Linear(1, 1)
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    module.register_load_state_dict_pre_hook(print)
    module.register_load_state_dict_post_hook(repr)
    parameters, buffers, children = modules.tables_of(module)
    assert ("weight" in parameters, "unsaved" in buffers, "child" in children) == (True,) * 3
    assert modules.unsaved_buffers(module) == {"unsaved"}
    (hook,) = modules.pre_load_hooks(module).values()
    assert (hook.hook, hook.with_module, hook.module()) == (print, True, module)
    assert list(modules.post_load_hooks(module).values()) == [repr]
    (pruner,) = modules.pre_forward_hooks(prune.identity(module.child, "bias")).values()
    assert modules.pruned_name(pruner) == "bias"


def test_which_modules_load_in_their_own_way():
    kinds = (nn.Linear, nn.BatchNorm2d, nn.InstanceNorm1d)
    assert [modules.overrides_loading(kind) for kind in kinds] == [False, False, True]
    assert modules.is_counter(nn.SyncBatchNorm(1), "num_batches_tracked")
    state = {"a.weight": torch.ones(3)}
    assert "size mismatch" in modules.load_own_state(nn.PReLU(), state, "a.", {})[0]
    assert modules.load_result(["key"]).unexpected_keys == ["key"]
    assert modules.RNN_CACHES.issubset(vars(nn.GRU(1, 1)))


def test_a_tensors_flag_identity_and_version():
    a, b = torch.zeros(1), torch.ones(2)
    setattr(a, tensor_objects.PARAMETER_FLAG, True)
    assert isinstance(a, nn.Parameter)
    identity = tensor_objects.identity_of(b)
    tensor_objects.swap_impl(a, b)
    assert (tensor_objects.identity_of(a), a.shape) == (identity, (2,))
    assert tensor_objects.storage_identity(a[1:]) == tensor_objects.storage_identity(a)
    assert tensor_objects.storage_identity(b) != tensor_objects.storage_identity(a)
    assert version_of(a.add_(1)) == 1


def test_an_operators_schema():
    aten = torch.ops.aten
    assert dispatch.schema_of(aten.mul_.Tensor).arguments[0].alias_info.is_write
    assert dispatch.is_composite(aten.reshape.default)
    assert not dispatch.is_composite(aten.view.default)


def test_what_is_overridden_or_read_only_where_it_exists():
    assert torch.__version__ < "2.14" or dispatch.DispatchMode._should_skip_dynamo()
    assert nn.BatchNorm1d(1).state_dict()._metadata[""] == {"version": 2}
    assert FakeTensorMode()._mode_key is not None


WITHOUT_SOME_NAMES = """
import pytest, torch, torch.utils._python_dispatch
del torch.utils._python_dispatch.TorchDispatchMode, torch._C._swap_tensor_impl
import shapesafe

state, real = {"weight": torch.ones(1)}, torch.nn.PReLU()
shapesafe.materialize(real, state)
assert real.weight == 1
with pytest.raises(RuntimeError, match=r"needs torch.utils._python_dispatch.TorchDispatchMode"):
    shapesafe.deferred_init().__enter__()
empty = torch.nn.PReLU(device="meta")
with pytest.raises(RuntimeError, match=r"needs torch._C._swap_tensor_impl"):
    shapesafe.materialize(empty, state)
assert empty.weight.is_meta
"""


@pytest.mark.slow
def test_a_lost_name_is_a_clear_error_in_the_feature_that_needs_it(pytestconfig):
    subprocess.run(
        [sys.executable, "-c", WITHOUT_SOME_NAMES], cwd=pytestconfig.rootpath, check=True
    )
