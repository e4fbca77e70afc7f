"""Small models, and the checks that the tests of filling share."""

import contextlib

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from shapesafe import MaterializeError, deferred_init, materialize
from tests.support.tensors import as_bytes, assert_identical


def on_meta():
    return torch.device("meta")


def with_accelerate():
    import accelerate

    return accelerate.init_empty_weights()


EMPTY = [deferred_init, on_meta, with_accelerate]
WITH_ACCELERATE = pytest.param(with_accelerate, marks=pytest.mark.slow)
each_empty_build = pytest.mark.parametrize("build", [deferred_init, on_meta, WITH_ACCELERATE])
each_build = pytest.mark.parametrize(
    "build", [deferred_init, on_meta, WITH_ACCELERATE, contextlib.nullcontext]
)


def built(build, make, *args, **kwargs):
    with build():
        return make(*args, **kwargs)


class Embedder(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.in_layer, self.out_layer = nn.Linear(4, width), nn.Linear(width, width)

    def forward(self, x):
        return self.out_layer(self.in_layer(x).relu())


class Flux(nn.Module):
    def __init__(self, labels=5):
        super().__init__()
        self.time_in, self.guidance_in = Embedder(), Embedder()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8, bias=False)) for _ in range(3)
        )
        self.classifier = nn.Linear(8, labels)

    def forward(self, x):
        x = self.time_in(x) + self.guidance_in(x)
        for block in self.blocks:
            x = x + block(x)
        return self.classifier(x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4)
        self.body = nn.Linear(4, 4)
        self.head = nn.Linear(4, 7, bias=False)
        self.tie_weights()

    def tie_weights(self):
        self.head.weight = self.embed.weight


class Rotary(nn.Module):
    """Holds tensors in each way that a state dict does not."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        inv_freq = 1 / 10000 ** (torch.arange(0, 8, 2) / 8)
        self.register_buffer("inv_freq", inv_freq, persistent=False)
        self.register_buffer("position_ids", torch.arange(6).expand(1, -1), persistent=False)
        self.table = torch.outer(torch.arange(6.0), inv_freq).cos()
        self.levels = [torch.full((2,), 3.0), {"deep": torch.eye(2)}]


def random_state(model):
    """A state dict for `model` that no constructor would give."""
    return {
        name: torch.randn(t.shape).to(t.dtype) if t.is_floating_point() else torch.full_like(t, 3)
        for name, t in model.state_dict().items()
    }


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def saved(folder, state, name="model.safetensors"):
    save_file({key: value.clone().contiguous() for key, value in state.items()}, folder / name)
    return folder / name


def assert_holds(model, state):
    actual = model.state_dict()
    assert actual.keys() == state.keys()
    for name, value in state.items():
        assert_identical(actual[name], value)


def fingerprint(model):
    """All that a failed load must leave as it was."""
    found = []
    for name, module in model.named_modules(remove_duplicate=False):
        found.append((name, type(module), list(vars(module))))
        for leaf, value in {**vars(module), **module._parameters, **module._buffers}.items():
            if isinstance(value, torch.Tensor):
                data = None if value.is_meta else (value.data_ptr(), as_bytes(value).tolist())
                traits = (type(value), value.dtype, value.device, value.requires_grad)
                found.append((leaf, id(value), traits, dict(vars(value)), data))
            elif isinstance(value, (int, float, str)):
                found.append((leaf, value))
    return found


def refusal(model, *args, error=MaterializeError, **kwargs):
    """The error that a load raises, once the model is seen to be unchanged."""
    before = fingerprint(model)
    with pytest.raises(error) as caught:
        materialize(model, *args, **kwargs)
    assert fingerprint(model) == before
    return caught.value


def mixed_model():
    """Has deferred, meta, real and wrongly untied tensors."""
    parts = [built(deferred_init, nn.BatchNorm1d, 2), built(on_meta, nn.GRUCell, 1, 1, bias=False)]
    untied = built(on_meta, Tied)
    untied.head.weight = nn.Parameter(torch.empty(7, 4, device="meta"))  # As accelerate leaves it.
    return nn.ModuleList([*parts, nn.Linear(2, 2), untied])


def mixed_state():
    state = random_state(
        nn.ModuleList([nn.BatchNorm1d(2), nn.GRUCell(1, 1, False), nn.Linear(2, 2), Tied()])
    )
    return state | {"3.head.weight": state["3.embed.weight"]}


def raising(error):
    def fail(*args, **kwargs):
        raise error("injected")

    return fail
