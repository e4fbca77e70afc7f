"""The model's own load hooks, which run on a copy."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from shapesafe import deferred_init, materialize
from tests.support.tensors import assert_identical
from tests.weights.models import (
    assert_holds,
    built,
    each_build,
    fingerprint,
    on_meta,
    random_state,
    refusal,
    saved,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")


class Split(nn.Module):
    """Its older version had one fused matrix, transposed, and no gain."""

    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(3, 2, bias=False), nn.Linear(3, 2, bias=False)
        self.gain, self.shift = nn.Parameter(torch.full((1,), 4.0)), nn.Parameter(torch.ones(1))
        self.was_old = False

    def upgrade(self, state, prefix, *rest):
        self.was_old = f"{prefix}qk" in state
        state[f"{prefix}q.weight"], state[f"{prefix}k.weight"] = state.pop(f"{prefix}qk").T.chunk(2)
        state[f"{prefix}shift"] = state.pop(f"{prefix}offset")
        state.setdefault(f"{prefix}gain", torch.full((1,), 4.0))


class ByMethod(Split):
    def __init__(self):
        super().__init__()
        self._register_load_state_dict_pre_hook(self.upgrade)


class ByFunction(Split):
    def __init__(self):
        super().__init__()
        self.register_load_state_dict_pre_hook(Split.upgrade)


class ByOverride(Split):
    def _load_from_state_dict(self, *args):
        self.upgrade(*args)
        super()._load_from_state_dict(*args)


@each_build
@pytest.mark.parametrize("kind", [ByMethod, ByFunction, ByOverride])
def test_load_hooks_give_what_load_state_dict_gives(build, kind, tmp_path):
    def make():
        return nn.Sequential(nn.Sequential(kind()), nn.Linear(2, 2))

    state = {"0.0.qk": torch.randn(3, 4), "0.0.offset": torch.randn(1)}
    state |= {"1.weight": torch.randn(2, 2), "1.bias": torch.randn(2)}
    eager, model, keys = make(), built(build, make), list(state)
    eager.load_state_dict(state)
    before = fingerprint(model)
    materialize(model, state, dry_run=True)
    assert (fingerprint(model), list(state)) == (before, keys)
    report = materialize(model, saved(tmp_path, state))
    assert_holds(model, eager.state_dict())
    assert (report.unused, report.initialized, model[0][0].was_old) == ([], ["0.0.gain"], True)
    assert model[0][0].q.weight.is_contiguous()


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, strict, missing, unexpected, errors):
        if metadata.get("version", 1) < 2:
            state = {key: value * 2 for key, value in state.items()}
        if state[f"{prefix}bias"].sum().item() > 99:
            errors.append("the bias is absurd")
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)


def test_an_override_sees_the_saved_version_and_the_values(tmp_path):
    def make():
        return nn.Sequential(Versioned(2, 2))

    state, current, old = make().state_dict(), built(on_meta, make), built(on_meta, make)
    torch.save({"model": state}, tmp_path / "new.pt")
    materialize(current, tmp_path / "new.pt")
    assert_holds(current, state)
    assert "absurd" in str(refusal(old, {**state, "0.bias": torch.full((2,), 99.0)}))
    materialize(old, dict(state))
    assert_holds(old, {key: value * 2 for key, value in state.items()})


def test_a_hook_that_defaults_to_the_models_own_value_needs_a_record():
    class Lenient(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            state.setdefault(f"{prefix}bias", self.bias)
            super()._load_from_state_dict(state, prefix, *rest)

    state, model = {"weight": torch.ones(2, 4)}, built(deferred_init, Lenient, 4, 2)
    assert refusal(built(on_meta, Lenient, 4, 2), state).report.missing == ["bias"]
    assert materialize(model, state).initialized == ["bias"]
    assert 0 < model.bias.abs().max() <= 0.5


class Cached(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("total", torch.zeros(()), persistent=False)
        self.steps = 0
        self.register_load_state_dict_post_hook(Cached.refresh)

    def refresh(self, keys):
        self.total.add_(self.weight.sum())

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]


@pytest.mark.parametrize("make", [Cached, lambda: built(deferred_init, Cached)])
def test_post_load_hooks_and_extra_state_see_the_loaded_values(make):
    original, model = Cached(), make()
    original.steps = 12
    materialize(model, original.state_dict())
    assert model.steps == 12
    assert_identical(model.total, original.weight.sum())


@pytest.mark.parametrize("build", [deferred_init, on_meta])
@pytest.mark.parametrize(
    "wrap", [nn.utils.spectral_norm, lambda layer: prune.identity(layer, "weight")]
)
def test_weights_that_are_computed_before_each_pass_need_no_key(build, wrap):
    def make():
        return wrap(nn.Linear(3, 3)).eval()

    original, model, x = make(), built(build, make), torch.randn(2, 3)
    materialize(model, original.state_dict())
    assert_identical(model.weight, original.weight)
    assert_identical(model(x), original(x))


def test_activation_checkpointing_does_not_change_the_keys():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = built(on_meta, lambda: nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2))))
    state = random_state(nn.Sequential(nn.Linear(2, 2)))
    materialize(model, state)
    assert_holds(model, state)


def test_a_tensor_that_a_hook_creates_is_not_dropped_silently():
    def add_gain(module, state, prefix, *rest):
        module.gain = nn.Parameter(state[f"{prefix}gain"])

    model = built(on_meta, nn.Linear, 2, 2)
    model.register_load_state_dict_pre_hook(add_gain)
    state = random_state(nn.Linear(2, 2)) | {"gain": torch.ones(1)}
    assert "creates 'gain'" in str(refusal(model, state))
