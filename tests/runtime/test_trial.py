"""A trial runs a copy, and neither the model nor another thread can tell that it ran."""

import copy
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from shapesafe._runtime.trial import Trial, is_in_trial
from tests.support.interrupts import interrupted_at

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Stateful(nn.Module):
    """Its forward changes each kind of state that a model can have."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.codebook = nn.Parameter(torch.ones(3, 4))
        self.seen, self.calls, self.lock = [], 0, threading.Lock()
        self.generator = torch.Generator().manual_seed(1)
        self.normed = lambda x: self.norm(x)

    def forward(self, x):
        row = self.codebook.data[1]
        with self.lock:
            self.codebook.data.mul_(2)
        row.add_(1)
        self.seen.append(x)
        self.calls += 1
        torch.rand(2, generator=self.generator)
        return self.normed(self.linear(x.mul_(3))) + self.codebook.sum(0) + row


def run(trial, *args):
    args = trial.copy(args)
    return trial.run(lambda: trial.model(*args))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_it_gives_the_models_result_and_leaves_the_model_and_the_arguments(device, mode):
    model, x = Stateful().to(device), torch.rand(5, 4, device=device)
    state, given, drawn = copy.deepcopy(model.state_dict()), x.clone(), model.generator.get_state()
    versions = [p._version for p in model.parameters()]
    with mode():
        trial = Trial(model)
        found = run(trial, x)
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert (model.seen, model.calls) == ([], 0) and torch.equal(x, given)
        assert torch.equal(model.generator.get_state(), drawn)
        assert [p._version for p in model.parameters()] == versions
        torch.testing.assert_close(found, model(x))
        torch.testing.assert_close(trial.model.state_dict(), model.state_dict())


def test_only_the_parameter_that_is_written_is_copied():
    model = Stateful()
    run(trial := Trial(model), torch.rand(5, 4))
    assert trial.model.linear.weight.data_ptr() == model.linear.weight.data_ptr()
    assert trial.model.codebook.data_ptr() != model.codebook.data_ptr()


def test_a_new_tensor_is_never_taken_for_an_argument_that_has_been_freed():
    trial = Trial(nn.Identity())
    for size in range(1, 200):
        trial.copy([torch.rand(3) for _ in range(4)])
        filled = trial.run(lambda size=size: [torch.empty(size).fill_(i) for i in range(4)])
        assert [x.tolist() for x in filled] == [[i] * size for i in range(4)]


def test_on_meta_it_takes_no_memory():
    trial = Trial(nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)), "meta")
    assert all(x.is_meta for x in trial.model.state_dict().values())
    assert run(trial, torch.rand(5, 4)).shape == (5, 2)


def test_the_copy_is_freed_without_the_collector():
    gc.disable()
    try:
        copied = weakref.ref(Trial(nn.Sequential(nn.BatchNorm1d(2))).model[0])
        assert copied() is None
    finally:
        gc.enable()


DRAWS = {
    "dropout": lambda x: F.dropout(x),
    "rand": lambda x: torch.rand(x.shape, device=x.device),
    "randn_like": torch.randn_like,
    "rand_like": torch.rand_like,
    "randint": lambda x: torch.randint(2, 9, x.shape, device=x.device),
    "randint_like": lambda x: torch.randint_like(x, 2, 9),
    "randperm": lambda x: torch.randperm(9, device=x.device),
    "multinomial": lambda x: x[0, 0].multinomial(2),
    "normal": lambda x: torch.normal(x, 1.0),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", DRAWS)
def test_its_draws_repeat_and_leave_the_global_generator(device, name):
    x, trial = torch.rand(2, 2, 8, 8, device=device), Trial(nn.Identity())
    state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    before = state()
    first, second = (trial.run(lambda: DRAWS[name](x)) for _ in range(2))
    assert torch.equal(state(), before) and torch.equal(first, second)
    assert (first.shape, first.dtype) == (DRAWS[name](x).shape, DRAWS[name](x).dtype)


def test_only_the_models_own_hooks_run():
    model, calls = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4))), []
    model[0].register_forward_hook(lambda *_: calls.append("user"))
    x = torch.rand(2, 4)
    with nn.modules.module.register_module_forward_hook(lambda *_: calls.append("global")):
        found = run(Trial(model), x)
        assert not calls
        torch.testing.assert_close(found, model(x))
        assert {*calls} == {"user", "global"}


@pytest.mark.slow
def test_it_compiles_nothing_and_the_model_still_compiles():
    graphs = []

    def compiled(x):
        return torch.compile(x, backend=lambda graph, _: graphs.append(graph) or graph)

    class Decorated(nn.Module):
        @compiled
        def forward(self, x):
            return x.sin()

    model = nn.Sequential(compiled(nn.Linear(4, 4)), Decorated(), nn.Identity())
    model[2].forward = compiled(lambda x: x.cos())
    x = torch.rand(2, 4)
    (trial := Trial(model)).model.eval()
    found = run(trial, x)
    assert not graphs
    torch.testing.assert_close(found, model(x))
    assert len(graphs) == 3


def test_ctrl_c_at_any_line_leaves_no_mode_on():
    class Passing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    def call():
        trial.run(lambda: trial.model(x), torch.no_grad(), Passing())

    trial, x, line = Trial(nn.ReLU()), torch.rand(2), 1
    while interrupted_at(line, call):
        assert torch.is_grad_enabled() and not is_in_trial()
        assert not torch.overrides.has_torch_function((x,))
        line += 1
    assert line > 50
